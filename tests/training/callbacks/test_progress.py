"""The line that says how far a run has come."""

from types import SimpleNamespace

from helpers import QUICK

from relive.training import display, train
from relive.training.loop import Loop


def test_a_slow_start_does_not_count_in_the_speed(monkeypatch, capsys):
    clock = [0.0]
    take_step = Loop.take_step

    def timed_step(loop):
        clock[0] += 0.01 if loop.run.step else 1_000
        return take_step(loop)

    monkeypatch.setattr(display, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(Loop, "take_step", timed_step)
    train(**QUICK)
    [line] = [line for line in capsys.readouterr().out.splitlines() if "/s" in line]
    assert "  200/s  " in line
