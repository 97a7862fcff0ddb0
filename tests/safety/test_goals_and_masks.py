"""Hindsight does not take `compute_reward` on trust, and no action mask gets lost."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from envs import Masked
from gymnasium import spaces
from helpers import QUICK
from pieces import Cautious

from relive.agents import DQN, Rule
from relive.configs import AgentConfig
from relive.memory import ReplayMemory
from relive.training import evaluate, train
from relive.training.errors import RunError

pytestmark = pytest.mark.filterwarnings("ignore")
GOALS = QUICK | {"hindsight": True, "n_step": 1}


class Line(gym.Env):
    """Ten steps along a line, towards a goal that is out of reach. Action 2 is a crash."""

    place = spaces.Box(-99, 99, (1,))
    observation_space = spaces.Dict(achieved_goal=place, desired_goal=place)
    action_space = spaces.Discrete(3)

    def __init__(self, habit=""):
        self.habit = habit

    def observe(self):
        return {"achieved_goal": np.float32([self.x]), "desired_goal": self.goal}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.k, self.goal, self.has_won = 0, 0, np.float32([50]), False
        return self.observe(), {}

    def step(self, action):
        self.x, self.k = self.x + (1 if action else -1), self.k + 1
        info = {"effort": np.float32([action, 1]) / 8} | ({"event": "crash"} if action == 2 else {})
        obs = self.observe()
        reward = self.compute_reward(obs["achieved_goal"], self.goal, info)
        return obs, float(reward), self.has_won, self.k == 10, info

    def compute_reward(self, achieved, desired, info):
        desired = self.goal if self.habit == "own goal" else desired
        reached = (achieved == desired + (self.habit == "offset") / 2).all(-1)
        self.has_won |= bool(reached.any())
        if self.habit == "effort":
            return reached - info["effort"][0]
        if self.habit == "crash" and isinstance(info, dict) and info.get("event") == "crash":
            return 0.0 * reached
        return 1.0 * reached


@pytest.mark.parametrize("how", [{}, {"actors": 1}, {"preload": "earlier"}])
@pytest.mark.parametrize("habit", ["effort", "crash"])
def test_compute_reward_gets_the_steps_info(habit, how, batches, teams):
    settings = GOALS | {"env_kwargs": {"habit": habit}, "steps": 200}
    del settings["epsilon_steps"]
    if "preload" in how:
        train(Line, **settings, out="earlier")
    train(Line, **settings | how, out="run")
    train(out="run", env=Line, resume=True, steps=300)
    for batch in batches:
        reached = (batch.next_obs["achieved_goal"] == batch.obs["desired_goal"]).all(1)
        wanted = reached - batch.action / 8 if habit == "effort" else reached * (batch.action != 2)
        np.testing.assert_allclose(batch.reward, wanted)
    assert max(batch.reward.max() for batch in batches) > 0.5


@pytest.mark.parametrize("env", [Line, Line()])
def test_imagined_goals_end_no_real_episode(env):
    settings = GOALS | ({} if env is Line else {"num_envs": 1})
    assert not train(env, **settings).memory.transitions().terminated.any()


@pytest.mark.parametrize("habit", ["own goal", "offset"])
def test_a_reward_that_does_not_follow_the_stored_goals_is_named(habit):
    with pytest.raises(RunError, match="compute_reward pays no more for reaching a goal"):
        train(lambda: Line(habit), **GOALS)


class Bare(Masked):
    """It has illegal actions, and shows them only as `form` says."""

    def __init__(self, form=None):
        super().__init__()
        self.form = form
        if form == "nested":
            inner = spaces.Dict(action_mask=spaces.MultiBinary(6))
            self.observation_space = spaces.Dict(x=self.observation_space, rules=inner)

    def observe(self):
        x, _ = super().observe()
        if self.form == "nested":
            return {"x": x, "rules": {"action_mask": self.mask}}, {}
        if self.form == "attribute":
            self.action_mask = self.mask
        return x, ({} if self.form in (None, "attribute") else {self.form: self.mask})


class WithMasks(gym.Wrapper):
    def action_masks(self):
        return self.unwrapped.mask


def test_an_agent_that_had_masks_is_not_scored_without_them():
    result = train(lambda: WithMasks(Bare()), **QUICK)
    with pytest.raises(RunError, match="trained with action masks"):
        evaluate(DQN.load(result.folder), Bare)
    with pytest.raises(RunError, match="trained with action masks"):
        train(lambda: WithMasks(Bare()), **QUICK, eval_env=Bare)


@pytest.mark.parametrize(
    "env",
    [
        lambda: gym.wrappers.FlattenObservation(Masked("obs")),
        lambda: gym.wrappers.FilterObservation(Masked("obs"), ["x"]),
        lambda: Bare("nested"),
        lambda: Bare("attribute"),
    ],
)
def test_near_forms_are_obeyed(env):
    rows = train(env, **QUICK).memory.transitions()
    assert rows.extras["action_mask"][range(400), rows.action].all()


@pytest.mark.parametrize("name", ["action_masks", "mask", "legal_actions", "valid_action_mask"])
def test_other_names_are_refused_with_the_form_to_use(name):
    with pytest.raises(RunError, match=rf"info\['{name}'\].*mask_key"):
        train(lambda: Bare(name), **QUICK)
    assert train(lambda: Bare(name), **QUICK, mask_key=name).summary["steps"] == 400
    with pytest.raises(RunError, match="nothing under that name"):
        train("CartPole-v1", **QUICK, mask_key=name)


def learn_by(rule):
    """Returns the error for a reward of 1 and next values of 9, 2 and 1, with the 9 illegal."""
    agent = DQN(spaces.Box(0, 1, (1,)), spaces.Discrete(3), AgentConfig(hidden=[]), rule=rule)
    with torch.no_grad():
        agent.online.advantage[0].bias.zero_()
        agent.target.advantage[0].bias.copy_(torch.tensor([9.0, 2, 1]))
    memory, obs = ReplayMemory(1, gamma=0.5), np.zeros(1, np.float32)
    memory.add(obs, 0, 1.0, obs, next_extras={"action_mask": np.int8([0, 1, 1])})
    return agent.learn(memory.sample(1)).item()


class Bootstrapping(Rule):
    def __init__(self, next_value):
        self.next_value = next_value

    def loss(self, online, target, batch):
        error = (
            batch.reward + batch.discount * self.next_value(target, batch) - online(batch.obs)[:, 0]
        )
        return error**2, error


def test_a_rule_never_bootstraps_from_an_illegal_action():
    assert learn_by(Cautious()) == 2
    aware = lambda q, b: (q.outputs(b.next_obs) * b._replace(reward=0).next_legal).amax(1)  # noqa: E731
    assert learn_by(Bootstrapping(aware)) == 2
    for unaware in (
        lambda q, batch: q(batch.next_obs).mean(1),
        lambda q, batch: q.outputs(batch.next_obs).amax(1),
        lambda q, batch: q(batch.next_obs + 0).amax(1),
    ):
        with pytest.raises(ValueError, match="batch.next_legal"):
            learn_by(Bootstrapping(unaware))
