"""A run gives way to other programs, and learns the same as on an idle machine."""

import itertools
import threading
from collections import namedtuple
from functools import partial

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from envs import Drift
from helpers import QUICK, assert_same_run
from pieces import At, Cautious

from relive.agents import DQN, threads
from relive.agents.trial import rounds_alike
from relive.training import Callback, free_cores, train
from relive.training.callbacks import crowding
from relive.training.free_cores import FreeCores

pytestmark = pytest.mark.skipif(not threads.OPENMP, reason="this torch has no GNU-style OpenMP")
PICTURES = partial(Drift, gym.spaces.Box(0, 255, (2, 36, 36), np.uint8), 9)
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


def test_steps_use_only_the_free_cores_and_callbacks_use_all(monkeypatch):
    class Noting(Callback):
        def on_episode(self, run, episode):
            in_callbacks.add(torch.get_num_threads())

        def on_step(self, run):
            in_callbacks.add(torch.get_num_threads())

    def noted_trial(*arguments):
        verdicts.append(rounds_alike(*arguments))  # It depends on the processor.
        return verdicts[-1]

    verdicts = []
    monkeypatch.setattr(crowding, "rounds_alike", noted_trial)
    in_callbacks = set()
    before = threading.active_count()
    idle, used_when_idle = run_with_free_cores(monkeypatch, [2])
    busy, used = run_with_free_cores(monkeypatch, [1] * 7 + [2] * 6, callbacks=[Noting()])
    assert used_when_idle == in_callbacks == {2}
    assert used == ({1, 2} if verdicts == [True] else {2}) and len(verdicts) == 1
    assert_same_run(idle.folder, busy.folder)
    assert threading.active_count() <= before and threads.parts_of_a_batch() == 1


@pytest.mark.parametrize("reason", ["rounding", "rule", "hook", "env"])
def test_all_threads_stay_unless_fewer_are_known_to_give_the_same(reason, monkeypatch):
    def add_hook(run):
        run.agent.online.register_forward_hook(lambda *_: None)

    if reason == "rounding":
        linear = torch.nn.functional.linear
        monkeypatch.setattr(
            torch.nn.functional, "linear", lambda *a: linear(*a) + 1e-7 * torch.get_num_threads()
        )
    settings = {"rule": {"rule": Cautious()}, "hook": {"callbacks": [At(2, add_hook)]}}
    settings["env"] = {"env": PICTURES}
    assert run_with_free_cores(monkeypatch, [1], **settings.get(reason, {}))[1] == {2}


def test_threads_sleep_for_as_long_as_cores_are_short(monkeypatch):
    counts = {}
    compiled = []

    def count_threads(run):
        counts[run.step] = threading.active_count()
        compiled.append(threads.compiled_threads())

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
    monkeypatch.setattr(free_cores.os, "sched_getaffinity", lambda _: {0, 1, 2, 3}, raising=False)
    monkeypatch.setattr(free_cores.time, "monotonic", lambda: clock["wall"])
    monkeypatch.setattr(free_cores.time, "process_time", lambda: clock["ours"])
    cores = FreeCores()
    for load in others:
        for name, rate in {"wall": 1, "ours": 1.5, "others": load}.items():
            clock[name] += rate / 8
        found = cores.count()
    assert found == expected
