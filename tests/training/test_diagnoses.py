"""A run measures how it is learning, and says what looks wrong."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from envs import Bandit, Count
from helpers import QUICK, metrics

from relive.memory import ReplayMemory
from relive.training import train

SETTINGS = QUICK | {"held_out_states": 64, "eval_episodes": 20, "score": "last"}
SETTINGS |= {"update_every": 1, "batch_size": 32, "gamma": 0.9, "learning_rate": 0.01}
FINDINGS = ("never saw a reward", "diverge", "only one action", "never finished", "than random")


class Guess(gym.Env):
    """Action 1 is right when the sign that it shows is positive. A right guess pays `pay`."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, pay=1.0, cost=0.0, shows=True, terminates=True):
        self.pay = pay
        self.cost = cost
        self.shows = shows
        self.terminates = terminates

    def observe(self):
        self.sign, decoy = self.np_random.choice([-1, 1], 2)
        return np.float32([self.sign if self.shows else decoy])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        reward = self.pay * (action == (self.sign > 0)) - self.cost
        self.steps += 1
        is_over = self.steps == 5
        return self.observe(), reward, is_over and self.terminates, is_over, {}


class Runaway(Guess):
    """Each step leads to a state twice as far out, which is never acted in.

    This is the "w to 2w" example of Sutton and Barto, section 11.2.
    """

    observation_space = gym.spaces.Box(-99, 99, (1,))

    def step(self, action):
        before = self.sign
        _, reward, _, _, _ = super().step(action)
        return np.float32([2 * before]), reward, False, True, {}


def findings(env, **settings):
    said = " ".join(train(env, **SETTINGS | settings).summary["diagnoses"])
    return [finding for finding in FINDINGS if finding in said]


def test_a_healthy_run_finds_nothing(capsys):
    assert findings(Guess) == []
    assert "looks wrong" not in capsys.readouterr().out


@pytest.mark.parametrize("kwargs", [{"pay": 0}, {"pay": 0, "cost": 1, "terminates": False}])
def test_a_run_that_never_saw_a_reward(capsys, kwargs):
    assert findings(partial(Guess, **kwargs))[0] == "never saw a reward"
    assert "epsilon_steps" in capsys.readouterr().out.partition("What looks wrong")[2]


def test_values_that_diverge():
    assert "diverge" in findings(
        Runaway, scaling=False, layer_norm=False, learning_rate=0.03, target_every=8, steps=800
    )


def test_one_action_is_named_as_the_env_names_it():
    result = train(partial(Bandit, gym.spaces.Discrete(3, start=5), 7), **SETTINGS)
    [said] = result.summary["diagnoses"]
    assert "only one action, 7," in said


def test_epsilon_that_is_still_falling():
    assert findings(Guess, epsilon_steps=4_000) == ["never finished"]


def test_an_agent_that_is_no_better_than_random():
    assert findings(partial(Guess, shows=False))[-1] == "than random"


@pytest.mark.parametrize("learning_starts", [10, 200])
def test_random_play_is_measured_with_or_without_a_long_warm_up(learning_starts):
    settings = SETTINGS | {"learning_starts": learning_starts}
    summary = train(Guess, **settings).summary
    assert len(summary["random_returns"]) >= 10
    assert 1.5 < np.mean(summary["random_returns"]) < 3.5 < summary["score"]


def test_the_figures_of_an_agent_that_has_learned_the_true_values():
    # Each episode pays 1 and then 2, so its two states are worth 2 and 2 with gamma 0.5.
    class Short(Count):
        def observe(self):
            return np.int64(self.k)

    settings = SETTINGS | {"gamma": 0.5, "steps": 800}
    result = train(partial(Short, 2), **settings)
    last = [line for line in metrics(result.folder) if "td_error" in line][-1]
    assert last["predicted_q"] == pytest.approx(2, abs=0.05)
    assert last["actual_return"] == pytest.approx(2, abs=0.05)
    assert last["td_error"] < 0.05
    assert last["action_share/0"] + last["action_share/1"] == 1


def test_measuring_changes_nothing_in_the_run():
    on, off = (train(Guess, **SETTINGS | {"held_out_states": states}) for states in (64, 0))
    assert (on.folder / "model.safetensors").read_bytes() == (
        off.folder / "model.safetensors"
    ).read_bytes()
    assert "td_error" not in str(metrics(off.folder))


def test_a_result_has_a_short_repr_and_a_figure_of_what_was_measured():
    result = train(Guess, **SETTINGS)
    assert len(repr(result)) < 200 and repr(result.agent).startswith("DQN(")
    figure = result.plot()
    titles = " ".join(axes.get_title("left") for axes in figure.axes).lower()
    assert all(word in titles for word in ("return", "q", "td error", "action"))
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_an_env_that_fails_under_random_play_still_gets_its_score(monkeypatch):
    monkeypatch.setattr("relive.training.summary._play", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="no baseline: ZeroDivisionError"):
        summary = train(Guess, **SETTINGS | {"learning_starts": 10}).summary
    assert summary["score"] > 3.5 and summary["random_returns"] == []


@pytest.mark.filterwarnings("ignore:.*were cut")
def test_random_play_is_cut_where_the_evaluation_is():
    settings = SETTINGS | {"learning_starts": 200, "eval_max_steps": 2}
    summary = train(partial(Guess, pay=0, cost=-1), **settings).summary
    assert set(summary["random_returns"]) == {2}


def test_values_that_demonstrations_explain_do_not_diverge():
    shown = ReplayMemory(9)
    for sign in (-1, 1):
        shown.add(np.float32([sign]), int(sign > 0), 500.0, np.float32([sign]), terminated=True)
    shown.save("shown.relive")
    assert "diverge" not in findings(Guess, preload="shown.relive", demonstration_share=0.5)
