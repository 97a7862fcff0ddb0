"""No default destroys a user's file, a run or its data."""

import os
import shutil
import signal
import time
import tracemalloc
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from envs import Count
from helpers import QUICK, metrics, relive
from pieces import At, CountEpisodes

from relive.agents import DQN
from relive.memory import ReplayMemory
from relive.training import system, train
from relive.training.errors import RunError, Stopped

pytestmark = pytest.mark.filterwarnings("ignore")
SHORT = QUICK | {"steps": 60, "quiet": True}


@pytest.mark.parametrize("name", ["report.md", "report.html", "report-incomplete.csv"])
def test_a_report_leaves_the_users_files_and_replaces_its_own(capsys, name):
    train(**SHORT, out="runs/a")
    Path("runs", name).write_text("mine")
    for _ in range(2):
        assert "report-2.html" in relive(capsys, "report", "runs")[1]
    assert Path("runs", name).read_text() == "mine" and not list(Path("runs").glob("report-3*"))
    with Path("runs/report-2.md").open("a") as file:
        file.write("my conclusions")
    assert "report-3.html" in relive(capsys, "report", "runs")[1]
    relive(capsys, "report", "runs", "--out", "runs/report-2.html")
    assert Path("runs/report-2.md").read_text().endswith("my conclusions")


@pytest.mark.draws
def test_a_plot_leaves_the_users_picture_unless_it_is_named(capsys):
    train(**SHORT, out="a")
    Path("comparison.png").write_text("mine")
    assert [relive(capsys, "plot", "a")[1] for _ in range(2)] == ["Wrote comparison-2.png\n"] * 2
    assert Path("comparison.png").read_text() == "mine"
    relive(capsys, "plot", "a", "--out", "comparison.png")
    assert Path("comparison.png").read_bytes().startswith(b"\x89PNG")


def test_a_sweep_leaves_the_users_list_of_runs(capsys, workers_in_this_process):
    Path("runs.csv").write_text("my,own\n")
    relive(capsys, "sweep", "--seeds=0", "--steps=8", "--eval-episodes=1", "--out=.")
    assert Path("runs.csv").read_text() == "my,own\n" and Path("runs-2.csv").exists()


def memory_of(value, rows=10):
    memory = ReplayMemory(5_000, directory="frames")
    obs = np.full((rows + 1, 3), value)
    memory.add_batch(obs[:-1], None, 0.0, obs[1:], rows="consecutive")
    memory.checkpoint()
    return memory


@pytest.mark.parametrize("take_away", [shutil.rmtree, lambda path: os.rename(path, "moved")])
def test_a_memory_does_not_write_in_a_directory_that_took_its_name(take_away):
    old = memory_of(1)
    take_away("frames")
    memory_of(2).close()
    old.add(np.ones(3, int), None, 0.0, np.ones(3, int))
    with pytest.raises(PermissionError, match="removed, moved or replaced"):
        old.checkpoint()
    assert (ReplayMemory.load("frames").transitions().obs == 2).all()
    old.save("rescued")
    assert len(ReplayMemory.load("rescued")) == 11


def test_a_checkpoint_that_could_not_be_opened_is_not_reported():
    memory = memory_of(1)
    next(Path("frames").glob("*.frames")).unlink()
    with pytest.raises(PermissionError, match="removed"):
        memory.checkpoint()


@pytest.mark.parametrize("take_away", [shutil.rmtree, lambda path: os.rename(path, "moved")])
def test_a_run_does_not_write_in_a_folder_that_took_its_name(take_away):
    theirs = {}

    def replace(run):
        take_away("run")
        train(**SHORT, out="run", seed=1)
        theirs.update({path: path.read_bytes() for path in Path("run").iterdir()})

    with pytest.raises(RunError, match="removed, moved or replaced"):
        train(**QUICK, out="run", callbacks=[At(100, replace)])
    assert theirs == {path: path.read_bytes() for path in Path("run").iterdir()}


def test_a_run_keeps_its_folder_when_the_working_directory_changes():
    Path("elsewhere").mkdir()
    here = Path.cwd()
    train(**SHORT, out="run", callbacks=[At(10, lambda run: os.chdir("elsewhere"))])
    assert (here / "run/summary.json").exists()


@pytest.mark.parametrize(
    "resaved",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\n\n").strip(),
        lambda data: data.replace(b": ", b":"),
    ],
)
def test_metrics_that_an_editor_has_saved_lose_no_line(resaved):
    train(**QUICK | {"steps": 200}, out="run")
    before, file = metrics("run"), Path("run/metrics.jsonl")
    file.write_bytes(resaved(file.read_bytes()) + b'\n{"step": 202, "loss": 1}')
    train(out="run", resume=True, steps=400)
    assert metrics("run")[: len(before)] == before
    assert metrics("run") == metrics(train(**QUICK).folder)


@pytest.mark.parametrize("damage", ['{"steps": 6', "{}", None])
def test_a_damaged_summary_does_not_cost_the_model(damage):
    train(**SHORT, out="run")
    model = Path("run/model.safetensors").read_bytes()
    Path("run/summary.json").unlink()
    if damage:
        Path("run/summary.json").write_text(damage)
    train(out="run", resume=True, steps=100)
    assert Path("run/model-60.safetensors").read_bytes() == model


def test_one_entry_that_cannot_be_saved_costs_nothing_else():
    class Grows(CountEpisodes):
        def state_dict(self):
            return {"count": self.count, "handle": object() if self.count > 2 else None}

    first, second = Grows(), Grows()
    with pytest.raises(RunError, match=r"Grows\['handle'\]"):
        train(**QUICK, out="run", callbacks=[first])
    assert DQN.load("run")
    with pytest.warns(UserWarning, match="'handle'"), pytest.raises(RunError):
        train(out="run", resume=True, callbacks=[second])
    assert second.count == first.count > 2


@pytest.mark.parametrize("pattern", ["memory.relive", "*.frames"])
def test_a_cut_file_in_the_directory_is_named(pattern):
    train(**SHORT, out="run", memory_directory="frames")
    file = next(Path("frames").glob(pattern))
    file.write_bytes(file.read_bytes()[:20])
    with pytest.raises(RunError, match=file.name) as error:
        train(out="run", resume=True, steps=80)
    assert "checkpoint.zip" not in str(error.value)
    if "remove it" in str(error.value):
        file.unlink()
        assert len(train(out="run", resume=True, steps=80).memory) == 80


@pytest.mark.parametrize("pause", [0, 0.15])
def test_a_second_sigterm_ends_a_run_that_hangs(monkeypatch, pause):
    def hang(run):
        for _ in range(2):
            signal.raise_signal(signal.SIGTERM)
            time.sleep(pause)
        time.sleep(30)
        Path("woke").touch()

    monkeypatch.setattr(system, "ECHO_SECONDS", 0.1)
    with pytest.raises(Stopped) as stop:
        train(**QUICK, callbacks=[At(10, hang)])
    assert stop.value.signal_number == signal.SIGTERM and not Path("woke").exists()


def test_an_echo_of_sigterm_still_leaves_a_checkpoint():
    twice = At(10, lambda run: [signal.raise_signal(signal.SIGTERM) for _ in range(2)])
    with pytest.raises(Stopped, match="saved at step 10"):
        train(**QUICK, callbacks=[twice])


def log(rows, shape, episode):
    memory = ReplayMemory(rows)
    for row in range(rows):
        obs = np.full(shape, row, np.int64)
        memory.add(obs, 0, 1.0, obs + 1, (row + 1) % episode == 0)
    memory.save("log.relive")


def test_all_preloaded_rows_are_kept_unless_a_capacity_is_given():
    obs = np.zeros((20_001, 4), np.float32)
    memory = ReplayMemory(20_000)
    memory.add_batch(obs[:-1], np.zeros(20_000, int), 1.0, obs[1:], rows="consecutive")
    memory.save("log.relive")
    for steps in (60, 80):
        settings = SHORT | {"steps": steps, "preload": "log.relive", "out": "run"}
        assert len(train(preset="cartpole", resume=True, **settings).memory) == 20_000 + steps
    assert len(train(**SHORT, preload="log.relive", capacity=500).memory) == 500


def test_one_long_episode_is_preloaded_in_parts_with_true_stacks():
    def peak(episode):
        log(1_500, (2_000,), episode)
        tracemalloc.start()
        env = lambda: gym.wrappers.TimeLimit(Count(5, shape=(2_000,)), 5)  # noqa: E731
        result = train(env, **SHORT | {"steps": 2}, preload="log.relive", frame_stack=3)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most, result.memory.transitions(0, 1_500, n_step=1).obs[:, :, 0]

    short, _ = peak(100)
    long, stacks = peak(1_500)
    assert long < 1.5 * short
    assert (stacks == (np.arange(1_500)[:, None] + [-2, -1, 0]).clip(0)).all()
