"""The default learns the same in any units, learns means, explores, and fits the task's length."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from envs import Count, Drift
from gymnasium import spaces
from helpers import QUICK, assert_same_run, metrics
from pieces import At

from relive.agents import DQN
from relive.agents.explorers import Persistent, Question
from relive.configs import AgentConfig, load
from relive.memory import ReplayMemory
from relive.training import train
from relive.training.migrations import EARLIER_PRESETS
from relive.training.protocols import protocol_of

SMALL = {"hidden": [32], "batch_size": 32, "quiet": True, "eval_episodes": 20, "score": "last"}


class Sign(gym.Env):
    """Pays for naming the sign of a cue, once `late` steps have passed. Until then the cue is 0."""

    action_space = spaces.Discrete(2)

    def __init__(self, gain=1.0, offset=0.0, pay=1.0, late=0):
        self.gain, self.offset, self.pay, self.late = gain, offset, pay, late
        box = spaces.Box(-np.inf, np.inf, (1,), np.float64)
        self.observation_space = spaces.Dict(constant=box, cue=box)

    def show(self, cue):
        return {
            "constant": np.array([7 * self.gain]),
            "cue": np.array([cue * self.gain + self.offset]),
        }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.normal() * (self.late <= 0)
        return self.show(self.cue), {}

    def step(self, action):
        self.late -= 1
        return (
            self.show(0),
            self.pay * float(self.cue and action == (self.cue > 0)),
            True,
            False,
            {},
        )


@pytest.mark.setting("scaling")
@pytest.mark.parametrize("late", [0, 60])
@pytest.mark.parametrize(("gain", "offset", "pay"), [(1e-6, 1e3, 1e4), (1e6, -1e9, 1e-4)])
def test_values_are_right_in_any_units_even_if_cue_and_reward_come_late(gain, offset, pay, late):
    kwargs = {"gain": gain, "offset": offset, "pay": pay, "late": late}
    result = train(Sign, env_kwargs=kwargs, steps=2_400, **SMALL | {"eval_episodes": 0})
    show, agent = Sign(**kwargs).show, DQN.load(result.folder)
    values = np.array([agent.values(show(cue)) for cue in (-1.0, 1.0)])
    np.testing.assert_allclose(values / pay, [[1, 0], [0, 1]], atol=0.2)
    assert set(result.memory.transitions().reward) == {0, np.float32(pay)}  # The memory stays raw.
    assert "compiled update" in result.summary["learning_path"]


@pytest.mark.parametrize("dueling", [False, True])
def test_new_statistics_change_no_value(dueling):
    config = AgentConfig(scaling=True, dueling=dueling)
    agent = DQN(spaces.Discrete(3), spaces.Discrete(2), config, seed=0)
    agent.learning_rate, found = 0, []
    for reward in (1, 50, -4_000):
        memory = ReplayMemory(1)
        memory.add(0, 0, reward, 1)
        agent.learn(memory.sample(4))
        found.append(agent.values(np.arange(3)))
    assert agent.online.scaling.statistics[1] > 100
    np.testing.assert_allclose(found[1:], [found[0]] * 2, atol=1e-3)


@pytest.mark.parametrize("preset", [None, "general", "cql", "recurrent"])
def test_rare_large_rewards_are_averaged(preset):
    assert (load(preset).loss, load(preset).max_grad_norm) == ("squared", 0)
    settings = {"hidden": [8], "learning_rate": 0.02, "recurrent": False, "conservative": 0}
    agent = DQN(spaces.Discrete(1), spaces.Discrete(1), load(preset, **settings), seed=0)
    memory, zeros = ReplayMemory(10), np.zeros(10, int)
    memory.add_batch(zeros, zeros, 10.0 * (np.arange(10) == 0), zeros, True, rows="parallel")
    for _ in range(300):
        agent.learn(memory.transitions())
    assert agent.values(0)[0] == pytest.approx(1, abs=0.02)


@pytest.mark.setting("epsilon_hold")
def test_a_random_action_is_held_for_n_steps_with_odds_of_one_in_n_squared():
    explorer, rng = Persistent(lambda step: float(step == 0), 4, 0), np.random.default_rng(0)
    values = np.tile(np.arange(1000) == 0, (5_000, 1))
    question = Question(lambda: values, values.shape, None, False)
    taken = np.array([explorer.explore(question, step, rng) for step in range(5)])
    assert not taken[1:, 1::2].any()
    lengths = (taken == taken[0]).sum(axis=0)[::2][taken[0, ::2] > 0]
    odds = 1 / np.arange(1, 5) ** 2
    np.testing.assert_allclose(
        np.bincount(lengths)[1:] / len(lengths), odds / odds.sum(), atol=0.02
    )


class Chain(gym.Env):
    """Pays only after twelve right moves in a row, each of which costs a little."""

    observation_space, action_space = spaces.Discrete(26), spaces.Discrete(2)
    right = np.random.default_rng(0).integers(2, size=12)

    def reset(self, *, seed=None, options=None):
        self.row, self.is_on_track = 0, True
        return 1, {}

    def step(self, action):
        self.is_on_track &= action == self.right[self.row]
        self.row += 1
        reward = self.is_on_track * ((self.row == 12) - 0.001)
        return 2 * self.row + int(self.is_on_track), reward, self.row == 12, False, {}


@pytest.mark.setting("ensemble")
def test_an_ensemble_finds_a_reward_that_epsilon_does_not_and_is_recommended():
    settings = SMALL | {"steps": 9_000}
    assert train(Chain, ensemble=10, **settings).summary["score"] > 0.9
    assert train(Chain, **settings).summary["score"] <= 0
    said = train(lambda: Sign(pay=0), **QUICK).summary["diagnoses"]
    assert "never saw a reward: explore deeply with ensemble=10" in said[0]


@pytest.mark.setting("automatic")
@pytest.mark.parametrize(
    ("env", "gamma", "n_step"),
    [("MountainCar-v0", 0.995, 5), ("Pendulum-v1", 0.99, 3), (Sign, 0.99, 1)],
)
def test_the_schedules_fit_the_steps_and_the_horizon_fits_the_env(env, gamma, n_step):
    result = train(env, steps=2_000, update_every=80, **SMALL | {"eval_episodes": 0})
    config = load(result.folder / "config.toml")
    assert (config.learning_starts, config.epsilon_steps, config.learning_rate_steps) == (
        200,
        100,
        2000,
    )
    assert (
        (config.gamma, config.n_step)
        == (result.memory.gamma, result.memory.n_step)
        == (gamma, n_step)
    )
    assert metrics(result.folder)[-1]["step"] == 2_000 and "gamma" not in protocol_of(config)


@pytest.mark.parametrize(("late", "delay"), [(0, 0), (55, 500)])
def test_epsilon_waits_for_the_first_reward(late, delay):
    settings = SMALL | {"steps": 1_200, "log_every": 100, "num_envs": 10, "eval_episodes": 0}
    folder = train(Sign, env_kwargs={"late": late}, **settings).folder
    assert load(folder / "config.toml").epsilon_delay == delay
    epsilons = {line["step"]: line["epsilon"] for line in metrics(folder) if "epsilon" in line}
    assert (epsilons[500] > 0.7) == bool(late) and epsilons[1_200] == pytest.approx(0.05)


def test_what_the_user_gives_stays_and_is_named_in_reports():
    Path("mine.toml").write_text("epsilon_steps = 10_000")
    folder = train("MountainCar-v0", "mine.toml", gamma=0.99, steps=80, eval_episodes=0).folder
    config = load(folder / "config.toml")
    assert (config.gamma, config.epsilon_steps) == (0.99, 10_000)
    assert protocol_of(config) == "general-v2 gamma=0.99 epsilon_steps=10000"


@pytest.mark.parametrize("stop", [80, 400])
def test_a_resume_before_or_after_the_choice_is_exact(stop):
    settings = SMALL | {"env": "MountainCar-v0", "steps": 1_200, "eval_episodes": 1}
    with pytest.raises(ZeroDivisionError):
        train(**settings, out="run", callbacks=[At(stop, lambda run: 1 / 0)])
    train(out="run", resume=True, callbacks=[])
    assert_same_run("run", train(**settings).folder)
    assert load("run/config.toml").gamma == 0.995


@pytest.mark.parametrize(("last_gain", "is_said"), [(10**9, True), (150, False)])
def test_a_run_that_is_still_improving_says_how_to_go_on(last_gain, is_said):
    class Growing(Count):
        def step(self, action):
            self.pay = min(last_gain, self.pay + 1)
            return super().step(action)

    settings = QUICK | {"validate_every": 0, "score": "last", "steps": 600}
    said = json.dumps(train(lambda: Growing(3, pay=0), **settings, out="run").summary["diagnoses"])
    assert ("still improving" in said and "steps=1200 and resume=True" in said) == is_said


def test_the_changelog_gives_the_earlier_default():
    text = (Path(__file__).parents[2] / "CHANGELOG.md").read_text().split("```toml")[1]
    Path("earlier.toml").write_text(text.partition("```")[0])
    assert load("earlier.toml") == load("general", **EARLIER_PRESETS["general"])
    assert protocol_of(load("earlier.toml")) == "general"


@pytest.mark.parametrize(("floats", "capacity"), [(4, 10**6), (1_000, 500_000), (9_000, 100_000)])
def test_large_observations_get_a_smaller_memory_and_a_resume_keeps_it(floats, capacity):
    env = Drift(spaces.Box(0, 1, (floats,)), 5)
    settings = {"steps": 8, "eval_episodes": 0, "hidden": [2], "out": "run", "resume": True}
    assert train(env, **settings).memory.capacity == capacity
    assert train(env, **settings | {"steps": 16}).memory.capacity == capacity
    assert train(env, steps=8, eval_episodes=0, capacity=700_000).memory.capacity == 700_000


@pytest.mark.parametrize(("price", "gamma"), [(1_000, 0.999), (5, 0.99), (-1_000, 0.99)])
def test_a_large_payout_at_the_end_is_hardly_discounted(price, gamma):
    class Sale(Count):
        def step(self, action):
            obs, _, _, truncated, info = super().step(action)
            return obs, price if action else -1, bool(action), truncated, info

    settings = SMALL | {"steps": 1_000, "eval_episodes": 0, "validate_every": 0}
    assert train(lambda: Sale(9), **settings).memory.gamma == gamma
