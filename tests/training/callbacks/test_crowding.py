"""A run gives way to other programs, and learns the same as on an idle machine."""

import itertools
import threading
from collections import namedtuple

import psutil
import pytest
import torch
from helpers import QUICK, assert_same_run
from pieces import At

from relive.agents import DQN, devices
from relive.training import system, train
from relive.training.system import FreeCores

pytestmark = pytest.mark.skipif(not devices.OPENMP, reason="this torch has no GNU-style OpenMP")
GAME = {"overlap": False, "layer_norm": False, "max_episode_steps": 20, "eval_envs": 1}
SETTINGS = QUICK | {"convolutions": [(16, 8, 8)], "steps": 120, "validate_every": 120, "threads": 2}


def run_with_free_cores(monkeypatch, counts, env="ALE/Pong-v5", **settings):
    """The run, and the numbers of threads that its updates had."""
    counts = itertools.cycle(counts)
    learn = DQN.learn
    seen = []

    def noting(agent, *arguments):
        seen.append((agent, torch.get_num_threads()))
        return learn(agent, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(FreeCores, "count", lambda cores: next(counts))
        patch.setattr(DQN, "learn", noting)
        result = train(env, **SETTINGS | GAME | {"eval_episodes": 0} | settings)
    return result, {count for agent, count in seen if agent is result.agent}


def test_a_busy_machine_changes_no_result(monkeypatch):
    before = threading.active_count()
    idle, _ = run_with_free_cores(monkeypatch, [2])
    busy, used = run_with_free_cores(monkeypatch, [1] * 7 + [2] * 6)
    assert used == {2} and threading.active_count() <= before
    assert_same_run(idle.folder, busy.folder)


def test_threads_sleep_for_as_long_as_cores_are_short(monkeypatch):
    counts = {}
    compiled = []

    def count_threads(run):
        counts[run.step] = threading.active_count()
        compiled.append(devices.compiled_threads())

    notes = [At(step, count_threads) for step in (30, 50, 90)]
    run_with_free_cores(monkeypatch, [2] * 20 + [1] * 20, callbacks=notes)
    assert counts[30] == counts[50] - 1 == counts[90]
    assert compiled == [2, 1, 2]


@pytest.mark.parametrize(
    ("others", "stolen", "expected"),
    [
        ([0] * 8, 0, 4),
        ([0.2] * 8, 0, 4),
        ([0.7] * 8, 0, 3),
        ([1] * 8, 1, 2),
        ([9] * 8, 0, 1),
        ([0, 0, 0, 0, 0, 3, 3, 3], 0, 4),  # Not for long enough.
        ([3, 0] * 4, 0, 4),  # As when the run itself is paused in turns.
        ([3] * 6 + [0, 0], 0, 4),
    ],
)
def test_counting_free_cores(others, stolen, expected, monkeypatch):
    Times = namedtuple("Times", "user steal idle")
    clock = {"wall": 0.0, "ours": 0.0, "others": 0.0}

    def cpu_times(percpu):
        user = (clock["ours"] + clock["others"]) / 4
        return [Times(user, stolen * clock["wall"] / 4, 99)] * 4 + [Times(clock["wall"], 0, 0)]

    monkeypatch.setattr(psutil, "cpu_times", cpu_times)
    monkeypatch.setattr(system.os, "sched_getaffinity", lambda _: {0, 1, 2, 3}, raising=False)
    monkeypatch.setattr(system.time, "monotonic", lambda: clock["wall"])
    monkeypatch.setattr(system.time, "process_time", lambda: clock["ours"])
    cores = FreeCores()
    for load in others:
        for name, rate in {"wall": 1, "ours": 1.5, "others": load}.items():
            clock[name] += rate / 8
        found = cores.count()
    assert found == expected
