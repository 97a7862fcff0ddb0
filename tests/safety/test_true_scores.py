"""No default stores a false row or reports a false score."""

import os
import random
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import QUICK, filled, metrics, relive
from pieces import At

from relive.agents import DQN
from relive.configs import AgentConfig
from relive.training import Callback, evaluate, train
from relive.training.errors import RunError
from relive.training.studies import scores, tables

pytestmark = pytest.mark.filterwarnings("ignore")
WORLD = {}


class Steady(gym.Env):
    """Shows its step, and pays `pay` at each and `prize` at the last."""

    observation_space, action_space = spaces.Box(0, 1e6, (1,)), spaces.Discrete(2)

    def __init__(self, length=20, pay=1.0, prize=0.0, state=None):
        self.length, self.pay, self.prize = length, pay, prize
        self.is_global = state == "global"

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_to(0)
        return np.zeros(1, np.float32), {}

    def step_to(self, k):
        (WORLD if self.is_global else vars(self))["k"] = k

    def step(self, action):
        k = (WORLD if self.is_global else vars(self))["k"] + 1
        self.step_to(k)
        is_over = k >= self.length
        return np.float32([k]), self.pay + self.prize * is_over, is_over, False, {}


def test_state_in_a_global_is_refused_for_several_copies():
    with pytest.raises(RunError, match="global variable"):
        train(lambda: Steady(state="global"), **QUICK)


@pytest.mark.parametrize("other", [{}, {"eval_env_kwargs": {"length": 7}}])
def test_state_in_a_global_gives_true_rows_and_scores_with_one_copy(other):
    settings = QUICK | {"num_envs": 1, "validate_every": 90} | other
    result = train(Steady, env_kwargs={"state": "global"}, **settings)
    rows = result.memory.transitions(n_step=1)
    assert (rows.next_obs == rows.obs + 1).all()
    assert result.summary["score"] == (7 if other else 20)
    assert evaluate(result.agent, lambda: Steady(state="global"), 5) == [20] * 5


def test_copies_may_share_a_global_generator():
    class Dice(Steady):
        def reset(self, *, seed=None, options=None):
            random.seed(seed)
            return super().reset(seed=seed)

        def step(self, action):
            return np.float32([random.random() + np.random.rand()]), *super().step(action)[1:]

    assert train(Dice, **QUICK).summary["score"] == 20


NO_CUT = {key: value for key, value in QUICK.items() if key != "eval_max_steps"}


def test_an_episode_that_ends_beyond_the_cut_is_scored_whole():
    result = train(lambda: Steady(10_500, 0.0, 100.0), **NO_CUT | {"validate_every": 1_000})
    assert result.summary["score"] == 100 and not result.summary["eval_cut_episodes"]


def test_validation_cuts_far_beyond_the_episodes_seen(monkeypatch):
    monkeypatch.setattr("relive.training.evaluation.ENDLESS", 10)
    result = train(lambda: Steady(30, 0.0, 100.0), **NO_CUT)
    assert {line.get("validation_return") for line in metrics(result.folder)} == {None, 100}


def test_a_cut_episode_is_marked_wherever_its_score_goes():
    result = train(lambda: Steady(10**9), **QUICK)
    assert "cut" in repr(result) and "cut" in result.summary["score_meaning"]
    assert "0: 40 (cut)" in str(tables.results(scores.of_run(result.folder)).lines)


@pytest.mark.parametrize(("pay", "given"), [(3.0, {}), (-300.0, {}), (3.0, {"value_max": 20})])
def test_the_atoms_span_the_returns_unless_the_user_sets_them(pay, given):
    env = gym.wrappers.TimeLimit(Steady(10**9, pay), 1)
    env = gym.wrappers.TransformObservation(env, np.zeros_like, env.observation_space)
    memory = filled(env, 50, gamma=0.9)
    config = AgentConfig(distribution="categorical", hidden=[16], learning_rate=0.05, **given)
    agent = DQN(env.observation_space, spaces.Discrete(1), config, seed=0)
    for _ in range(300):
        agent.learn(memory.sample(8))
        agent.update_target()
    agent.save("model")
    value = DQN.load("model").values(np.zeros(1, np.float32)).max()
    assert value == pytest.approx(given.get("value_max", pay * 10), rel=0.05)


@pytest.mark.parametrize("edited", ["paying.py", "helper_of_paying.py", "prices.txt"])
def test_a_sweep_gives_no_score_from_before_an_edit(
    capsys, workers_in_this_process, edited, monkeypatch
):
    monkeypatch.delitem(os.sys.modules, "helper_of_paying", raising=False)
    Path("paying.py").write_text("from helper_of_paying import *\nmake = lambda data: Faulty()\n")
    Path("helper_of_paying.py").write_text("from envs import Faulty\n")
    Path("prices.txt").write_text("1\n")
    monkeypatch.setattr(os.sys, "path", [os.getcwd(), *os.sys.path])
    command = "sweep", "--envs=paying.py:make", "--env-kwargs={data='prices.txt'}", "--seeds=0"
    command += "--steps=8", "--eval-episodes=1"
    assert relive(capsys, *command)[0] == 0
    assert "1 finished" in relive(capsys, *command)[1]
    with Path(edited).open("a") as file:
        file.write("2\n")
    code, _, errors = relive(capsys, *command)
    assert code == 1 and f"{edited} has changed" in errors


def test_runs_with_other_callbacks_are_kept_apart():
    class Slows(Callback):
        def __init__(self, rate):
            self.rate = rate

    short = QUICK | {"steps": 20}
    lists = [[], [Slows(0.1)], [Slows(0.2)], [Slows(rate=0.2)]]
    runs = [train(**short, callbacks=callbacks, seed=i) for i, callbacks in enumerate(lists)]
    assert len({scores.of_run(run.folder)[0].protocol for run in runs}) == 3


def test_the_best_of_an_earlier_level_must_beat_the_last_agent():
    class Levels(Steady):
        def step(self, action):
            reward = 10.0 * (action == 0) if WORLD["level"] == 0 else 1.0 * (action == 1)
            return np.zeros(1, np.float32), reward, True, False, {}

    def prefer(action):
        def change(run):
            WORLD["level"] = action
            with torch.no_grad():
                run.agent.online.advantage[-1].bias[action] += 100 * (1 + action)

        return change

    WORLD["level"] = 0
    callbacks = [At(2, prefer(0)), At(300, prefer(1))]
    summary = train(Levels, **QUICK, callbacks=callbacks).summary
    assert (summary["score"], summary["model_step"]) == (1, 400)
    assert max(summary["random_returns"]) <= 1


@pytest.mark.parametrize("is_object", [True, False])
def test_a_monitor_logs_the_training_episodes_and_no_others(is_object):
    monitor = pytest.importorskip("stable_baselines3.common.monitor")
    make = lambda: monitor.Monitor(gym.make("CartPole-v1"), "log")  # noqa: E731
    result = train(make() if is_object else make, **QUICK | {"num_envs": 1})
    returns = [
        line["episode_return"] for line in metrics(result.folder) if "episode_return" in line
    ]
    assert monitor.load_results(".")["r"].tolist() == returns
    with pytest.warns(UserWarning, match="Monitor writes to a file"):
        train(make, **QUICK)


def test_a_lower_learning_rate_does_not_turn_a_presets_schedule_around():
    from relive.training.settings import for_new_run

    assert for_new_run("atari", {"learning_rate": 1e-5}).learning_rate_end == pytest.approx(1e-6)
