"""The lines that say how far a run has come, and how long it will take."""

from types import SimpleNamespace

import pytest
from helpers import QUICK
from pieces import At

from relive.training import display, train
from relive.training.callbacks import reporting
from relive.training.loop import Loop


def test_a_slow_start_does_not_count_in_the_speed(monkeypatch, capsys):
    clock = [0.0]
    take_step = Loop.take_step

    def timed_step(loop):
        clock[0] += 0.01 if loop.counters.step else 1_000
        return take_step(loop)

    monkeypatch.setattr(display, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(Loop, "take_step", timed_step)
    train(**QUICK)
    [line] = [line for line in capsys.readouterr().out.splitlines() if "/s" in line]
    assert "  200/s  " in line


@pytest.mark.parametrize(
    ("settings", "length"),
    [
        ({"steps": 6_200}, "about 10 minutes"),
        ({"steps": 108_000}, "about 3 hours"),
        ({"steps": 3_456_000, "stop_early": True, "stop_return": 500}, "at most about 4 days"),
        ({"steps": 900}, None),
    ],
)
def test_a_long_run_says_once_how_long_it_will_take(settings, length, monkeypatch, capsys):
    """A step takes 0.1 s, but next to none in the warm-up, and the first update compiles."""
    clock = [0.0]
    take_step = Loop.take_step

    def timed_step(loop):
        step = loop.counters.step
        episodes = take_step(loop)
        seconds = 0.1 if loop.counters.updates else 0.001
        clock[0] += (loop.counters.step - step) * seconds + 1_000 * (
            step == QUICK["learning_starts"]
        )
        return episodes

    monkeypatch.setattr(reporting, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(Loop, "take_step", timed_step)
    train(**QUICK | settings, callbacks=[At(300, lambda run: run.stop())])
    said = [line for line in capsys.readouterr().out.splitlines() if "will take" in line]
    expected = f"Training will take {length}, not counting evaluations."
    assert said == ([expected] if length else [])
