"""Continuous actions, mixed ones, and those with many parts."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import QUICK, assert_same_run, in_legs, metrics
from pieces import Cautious

from relive.agents import DQN, Policy, Rule
from relive.agents.actions import Actions
from relive.configs import AgentConfig
from relive.memory import ReplayMemory
from relive.training import train
from relive.training.errors import RunError

MIXED = spaces.Dict(
    gear=spaces.Discrete(3, start=-1),
    lamps=spaces.MultiBinary(2),
    push=spaces.Box(np.float32([[0, -5]]), np.float32([[1, 5]])),
)
BEST = {"gear": 1, "lamps": np.int8([1, 0]), "push": np.float32([[0.25, 5]])}


class Target(gym.Env):
    """Pays minus each part's distance from its best value. Gear 1 is illegal if `masks`."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), MIXED

    def __init__(self, masks=False):
        mask = {"gear": np.int8([1, 1, 0]), "lamps": np.ones(4, np.int8)}
        self.info = {"action_mask": mask} if masks else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.float32([self.np_random.random()]), self.info

    def step(self, action):
        assert action in self.action_space and not (self.info and action["gear"] == 1)
        self.steps += 1
        misses = sum(np.abs(action[key] - BEST[key]).sum() / 2 for key in ("gear", "lamps"))
        misses += np.abs((action["push"] - BEST["push"]) / [1, 10]).sum()
        return np.float32([self.np_random.random()]), -misses, self.steps == 3, False, self.info


@pytest.mark.setting("action_bins")
def test_levels_are_even_and_logged_values_go_to_the_nearest():
    actions = Actions(spaces.Box(-2, 2, (1,)), AgentConfig(action_bins=5))
    assert actions.for_env(np.arange(5)).tolist() == [[-2], [-1], [0], [1], [2]]
    assert actions.indices(np.float32([[-9], [-0.6], [0.49], [1.6]])).tolist() == [0, 1, 2, 4]
    whole = Actions(spaces.Box(0, 2, (), np.int32), AgentConfig())
    assert whole.for_env(np.arange(whole.count)).tolist() == [0, 1, 2]


@pytest.mark.setting("max_joint_actions")
def test_few_combinations_have_one_head_and_many_cost_the_sum_of_their_parts():
    make = partial(DQN, spaces.Discrete(2))
    assert make(spaces.MultiDiscrete([3] * 5)).values(0).shape == (243,)
    assert make(spaces.MultiBinary(3), AgentConfig(max_joint_actions=7)).values(0).shape == (3, 2)
    agent = make(spaces.MultiDiscrete([3] * 40 + [100]))
    assert len(agent.online.advantage[-1].bias) == 220
    assert np.isfinite(agent.values(0)).sum(axis=1).tolist() == [3] * 40 + [100]
    assert all(agent.act(0, epsilon) in agent.action_space for epsilon in np.linspace(0, 1, 20))


@pytest.mark.parametrize("fused", [True, False])
def test_the_error_is_that_of_the_mean_over_the_parts(fused):
    config = AgentConfig(hidden=(), max_joint_actions=1, fused=fused)
    agent = DQN(spaces.Box(0, 0, (1,)), spaces.MultiDiscrete([2, 3]), config)
    agent.online.advantage[0].bias.data[:] = torch.tensor([1.0, 2, 10, 20, 30])
    agent.target.advantage[0].bias.data[:] = torch.tensor([-4.0, -2, -8, -9, -6])
    memory, masks = ReplayMemory(1, gamma=0.5), {"action_mask": np.int8([1, 1, 1, 1, 0])}
    memory.add(np.zeros(1), np.array([1, 0]), 7.0, np.zeros(1), extras=masks, next_extras=masks)
    assert agent.learn(memory.sample(1)).item() == 7 + 0.5 * (-2 - 8) / 2 - (2 + 10) / 2


@pytest.mark.parametrize("masks", [False, True])
def test_each_part_learns_its_own_best_value(masks):
    settings = {"steps": 6_000, "hidden": [32], "batch_size": 64, "gamma": 0, "eval_episodes": 0}
    result = train(Target, env_kwargs={"masks": masks}, **settings, score="last", epsilon_end=0.2)
    action = Policy.load(result.folder)(*Target(masks).reset(seed=0))
    assert (action["gear"], action["lamps"].tolist()) == (1 - masks, [1, 0])
    assert (abs(action["push"] - BEST["push"]) <= [0.07, 0.7]).all()
    assert result.memory.transitions().action["push"].max() == 5  # The env's own actions.
    assert "compiled update" in result.summary["learning_path"]
    assert any("action_share/16" in line for line in metrics(result.folder))


class OfParts(Rule):
    takes_parts = True

    def loss(self, online, target, batch):
        following = target(batch.next_obs)
        best = target.head.value_of(following, target.head.greedy(following, batch.next_legal))
        taken = online.head.value_of(online(batch.obs), batch.action)
        error = batch.reward + batch.discount * best - taken
        return error**2, error


FEATURES = [
    {"prioritized": True, "distribution": "quantile", "atoms": 3},
    {"distribution": "implicit", "atoms": 3, "noisy": True},
    {"munchausen": 0.9, "conservative": 1.0},
    {"recurrent": True, "recurrent_units": 4, "sequence_length": 2, "burn_in": 1},
    {"ensemble": 3, "overlap": True},
    {"rule": OfParts(), "frame_stack": 2},
]


@pytest.mark.parametrize("settings", FEATURES, ids=lambda settings: "+".join(settings))
def test_a_feature_works_with_parts_and_masks_and_resumes_exactly(settings):
    settings = QUICK | settings | {"env_kwargs": {"masks": True}, "steps": 200}
    assert in_legs(Target, settings, [130, 200]).agent.actions.has_parts
    assert_same_run("legs", train(Target, **settings).folder)


def test_logged_continuous_actions_are_cloned_and_actors_play_them(teams):
    train(Target, **QUICK | {"actors": 1, "epsilon_steps": 20_000}).memory.save("played.relive")
    assert ReplayMemory.load("played.relive").transitions().action["push"].shape == (400, 1, 2)
    memory, obs = ReplayMemory(9), np.float32([0.5])
    memory.add(obs, BEST | {"push": np.float32([[0.26, 4.9]])}, 0, obs, True)
    memory.save("log.relive")
    settings = {"offline": True, "cloning": True, "steps": 200, "eval_episodes": 0}
    action = train(Target, preload="log.relive", **settings).agent.act(obs)
    assert (action["gear"], action["push"].tolist()) == (1, [[0.25, 5]])


def test_a_users_rule_keeps_a_value_for_each_action():
    space = spaces.MultiDiscrete([3] * 6)
    DQN(spaces.Discrete(2), space, rule=Cautious()).save("model")
    assert DQN.load("model").values(0).shape == (729,)
    with pytest.raises(ValueError, match="takes_parts = True"):
        DQN(spaces.Discrete(2), spaces.MultiDiscrete([3] * 11), rule=Cautious())


def test_a_mask_of_whole_combinations_gets_a_joint_head():
    class Board(Target):
        action_space = spaces.MultiDiscrete([20, 20])

        def __init__(self):
            self.info = {"action_mask": np.eye(20, dtype=bool)}

        def step(self, action):
            assert action[0] == action[1]
            return np.float32([0]), 1.0, True, False, self.info

    assert train(Board, **QUICK).agent.values(np.float32([0])).shape == (400,)


def test_what_cannot_work_is_refused_at_the_start():
    with pytest.raises(ValueError, match="no bounds.*Give the Box"):
        DQN(spaces.Discrete(2), spaces.Box(0, np.inf, (2,)))
    with pytest.raises((ValueError, RunError), match="Set distribution to 'quantile'"):
        train(Target, **QUICK, distribution="categorical")
