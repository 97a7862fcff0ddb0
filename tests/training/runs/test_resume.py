import errno
import os
import shutil
import signal
import subprocess
import time
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from envs import Faulty, Masked
from helpers import (
    EVERYTHING,
    FIXTURES,
    QUICK,
    TESTS,
    TRAIN,
    assert_same_run,
    flags,
    in_legs,
    metrics,
    summary,
    with_dropout,
)

from relive.agents import DQN
from relive.configs import ConfigError
from relive.memory import ReplayMemory
from relive.training import files, train
from relive.training.envs import player
from relive.training.errors import RunError
from relive.training.studies import scores


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {"num_envs": 1}),
        ("CartPole-v1", {"num_envs": 4, "capacity": 70, "dueling": False, "layer_norm": False}),
        ("CartPole-v1", {"distribution": "quantile", "optimizer": "rmsprop"}),
        ("CartPole-v1", {"network": with_dropout}),
        ("FrozenLake-v1", {"num_envs": 3}),
        (Masked, EVERYTHING),
        (partial(Masked, "obs"), EVERYTHING),
    ],
)
def test_a_run_in_legs_equals_one_that_never_stopped(env, settings):
    result = in_legs(env, QUICK | settings, [36, 132, 400])
    assert result.summary["resumed_from_step"] == 132
    assert_same_run("legs", train(env, **QUICK | settings).folder)


@pytest.mark.parametrize("num_envs", [1, 2])
def test_atari_with_sticky_actions_resumes_exactly(num_envs, monkeypatch):
    monkeypatch.setattr(player, "ATARI_STEPS_PER_SEED", 100)  # Seeded and unseeded resets both.
    settings = QUICK | {
        "num_envs": num_envs,
        "max_episode_steps": 45,
        "prioritized": True,
        "threads": 1,
    }
    settings |= {"eval_episodes": 0, "validate_every": 0, "score": "last", "update_every": 20}
    resumed = in_legs("ALE/Breakout-v5", settings, [110, 300, 400])
    straight = train("ALE/Breakout-v5", **settings)
    assert_same_run("legs", straight.folder)
    np.testing.assert_array_equal(
        resumed.memory.transitions().next_obs, straight.memory.transitions().next_obs
    )


def test_a_solved_run_stops_until_it_is_asked_to_go_further():
    best = QUICK | {"score": "best", "validate_every": 100, "stop_early": True, "steps": 400}
    assert train(**best, stop_return=501).summary["steps"] == 400
    for _ in range(2):
        result = train(**best, stop_return=5, out="run", resume=True)
        assert (result.summary["steps"], result.summary["stopped_early"]) == (100, True)
    assert [row.status for row in scores.of_run(result.folder)] == ["finished"]
    assert train(out="run", resume=True, steps=200, quiet=True).summary["steps"] == 200
    assert (result.folder / "model-100.safetensors").exists()


def test_validations_wait_for_the_training_return_across_resumes():
    settings = QUICK | {
        "num_envs": 1,
        "validate_every": 100,
        "validate_above": 24,
        "epsilon_hold": 1,
    }
    settings["epsilon_end"] = 1
    lines = files.read_metrics(in_legs("CartPole-v1", settings, range(150, 901, 150)).folder)
    returns, wanted, last = [], [], 0
    ends = {line["step"]: line["episode_return"] for line in lines if "episode_return" in line}
    for step in range(1, 901):
        returns += [ends[step]] if step in ends else []
        if step // 100 > last // 100 and np.mean(returns[-10:] or [0]) >= 24:
            wanted.append(last := step)
    assert [line["step"] for line in lines if "validation_return" in line] == wanted
    assert 0 < len(wanted) < 9


def test_validations_wait_for_their_first_step():
    run = train(**QUICK | {"validate_every": 100, "validation_starts": 300}).folder
    steps = [line["step"] for line in files.read_metrics(run) if "validation_return" in line]
    assert steps == [300, 400]


def test_the_target_period_survives_five_resumes():
    settings = QUICK | {
        "num_envs": 4,
        "target_every": 1000,
        "update_every": 100,
        "validate_every": 10**4,
    }
    assert in_legs("CartPole-v1", settings, range(700, 4201, 700)).summary["target_updates"] == 4


@pytest.mark.parametrize("env", [partial(Faulty, "seed"), partial(Masked, seeded=False)])
def test_an_env_that_ignores_its_seed_resumes_with_no_spliced_episode(env):
    with pytest.warns(UserWarning, match="did not repeat itself"):
        result = in_legs(env, QUICK | {"gamma": 0.5, "n_step": 3}, [10, 40])
    assert result.memory.transitions(8, 10).discount.tolist() == [0.5, 0.5]


def start(*arguments):
    return subprocess.Popen(
        [*TRAIN, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, process.stderr.read()
        time.sleep(0.001)


def has_logged(size):
    return lambda: (
        Path("run/metrics.jsonl").exists() and Path("run/metrics.jsonl").stat().st_size > size
    )


def test_real_kills_and_signals():
    settings = QUICK | {
        "steps": 6_000,
        "checkpoint_every": 200,
        "prioritized": True,
        "validate_every": 3000,
    }
    straight = train(**settings | {"checkpoint_every": 0}).folder
    size = (straight / "metrics.jsonl").stat().st_size
    points = np.sort(np.random.default_rng(0).uniform(0.05, 0.7, 4)) * size
    arguments = [*flags(settings), "--out=run"]
    for point, number in zip(
        points, (signal.SIGKILL, signal.SIGINT, signal.SIGKILL, signal.SIGTERM), strict=True
    ):
        with start(*arguments) as process:
            wait_until(has_logged(point), process)
            if point == points[2]:  # In the middle of a save.
                wait_until(lambda: any(Path("run").glob(".checkpoint*")), process)
            process.send_signal(number)
            said = process.communicate()[1]
        if number != signal.SIGKILL:
            assert process.returncode == 128 + number and "--resume run" in said
        arguments = ["--resume", "run"]
    train(out="run", resume=True)
    assert_same_run("run", straight)
    assert summary("run")["resumed_from_step"] > 0 and not any(Path("run").glob(".*.partial"))


def test_a_run_killed_before_its_first_checkpoint_starts_again():
    train(**QUICK, out="run")
    shutil.copytree(
        "run", "killed", ignore=shutil.ignore_patterns("*.zip", "*.json", "*.safetensors")
    )
    assert_same_run("run", train(out="killed", resume=True).folder)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise", r"ZeroDivisionError: the simulator broke \(.*envs.py, line"),
        ("nan", "obs holds NaN"),
        ("reward", "reward must be finite"),
    ],
)
def test_a_failure_names_its_cause_and_keeps_the_checkpoint(fault, cause):
    settings = QUICK | {"checkpoint_every": 100, "out": "run"}
    with pytest.raises(RunError, match=f"(?s){cause}.*checkpoint of step 200 is kept"):
        train(partial(Faulty, fault, after=110), **settings)
    assert_same_run(
        train(lambda: Faulty(), **settings, resume=True).folder, train(Faulty, **QUICK).folder
    )


def test_a_full_disk_keeps_the_last_checkpoint(monkeypatch):
    def fail(self, target):
        raise OSError(errno.ENOSPC, "No space left on device")

    train(**QUICK | {"steps": 200}, out="run")
    with (
        monkeypatch.context() as patch,
        pytest.raises(RunError, match="(?s)No space left.*step 200 is kept"),
    ):
        patch.setattr(ReplayMemory, "save", fail)
        train(out="run", resume=True, steps=400)
    assert_same_run(train(out="run", resume=True).folder, train(**QUICK).folder)


def test_refusals_lose_nothing():
    train(**QUICK, out="run")
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    with files.locked(Path("run")), pytest.raises(RunError, match="another process"):
        train(out="run", resume=True)
    with pytest.raises(ConfigError, match="gamma is 0.99"):
        train(out="run", resume=True, gamma=0.5)
    with pytest.raises(RunError, match="already at step 400"):
        train(out="run", resume=True, steps=100)
    assert all(path.read_bytes() == data for path, data in before.items() if path.name != ".lock")


def test_a_damaged_or_newer_checkpoint_is_named():
    path = train(**QUICK, out="run").folder / "checkpoint.zip"
    data = path.read_bytes()
    for content in (
        b"",
        data[:-30],
        data[:5000] + b"12345" + data[5005:],
        data[:-900] + b"12345" + data[-895:],
    ):
        path.write_bytes(content)
        with pytest.raises(RunError, match="damaged"):
            train(out="run", resume=True)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("state.json", '{"version": 99}')
    with pytest.raises(RunError, match="newer"):
        train(out="run", resume=True)


@pytest.mark.filterwarnings("ignore:The env did not repeat")  # Another machine may round otherwise.
def test_a_run_of_version_1_still_opens_and_goes_on():
    shutil.copytree(FIXTURES / "run-v1", "run")
    agent, saved, before = DQN.load("run"), summary("run"), metrics("run")
    assert agent.act(np.zeros((2, 4))) in (0, 1)
    same = train(out="run", resume=True)
    assert same.summary["mean_max_q"] == pytest.approx(saved["mean_max_q"], rel=1e-4)
    torch.testing.assert_close(same.agent.online.state_dict(), agent.online.state_dict())
    assert len(train(out="run", resume=True, steps=300).memory) == 300
    assert metrics("run")[: len(before)] == before


def test_a_folder_with_someones_own_config_is_left_alone():
    Path("config.toml").write_text("steps = 9  # mine")
    with pytest.raises(RunError, match="not a run's folder"):
        train(out=".", resume=True)
    assert Path("config.toml").read_text() == "steps = 9  # mine"


def test_going_further_follows_a_moved_env_and_keeps_the_finished_model():
    Path("old").mkdir()
    shutil.copy(TESTS / "envs.py", "old")
    model = (
        train("old/envs.py:Masked", **QUICK, out="run").folder / "model.safetensors"
    ).read_bytes()
    Path("old").rename("new")
    assert train("new/envs.py:Masked", out="run", resume=True, steps=500).summary["steps"] == 500
    assert Path("run/model-400.safetensors").read_bytes() == model


def test_sigterm_to_the_whole_group_saves_a_run_with_env_workers():
    command = [
        *TRAIN,
        *flags(QUICK | {"steps": 10**7, "async_envs": True, "validate_every": 10**6}),
        "--out=run",
    ]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        wait_until(has_logged(0), process)
        os.killpg(process.pid, signal.SIGTERM)
        assert process.communicate()[1].startswith("Stopped and saved")
