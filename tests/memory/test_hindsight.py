"""A relabelled row is what the env would have given, had it been set that goal."""

from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from naive import as_bytes

from relive.memory import Hindsight, ReplayMemory
from relive.wrappers import capture


class Line(gym.Env):
    """A walk on 0 to 6 for up to 8 steps. It falls off at 6, and each action has its own cost."""

    def __init__(self, ends_at_goal):
        self.ends_at_goal = ends_at_goal
        self.action_space = spaces.Discrete(2)
        place = spaces.Box(0, 6, (1,), np.int64)
        clock = spaces.Discrete(9)
        self.observation_space = spaces.Dict(
            observation=clock, achieved_goal=place, desired_goal=place
        )

    def compute_reward(self, achieved, desired, info):
        costs = [each["cost"] for each in info] if achieved.ndim > 1 else info["cost"]
        return (achieved == desired).all(axis=-1) - np.asarray(costs)

    def compute_terminated(self, achieved, desired, info):
        return self.ends_at_goal and np.array_equal(achieved, desired)  # One step at a time.

    def observe(self):
        return {"observation": self.clock, "achieved_goal": self.place, "desired_goal": self.goal}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.integers(6, size=(2, 1))
        self.clock = 0
        return self.observe(), {}

    def step(self, action):
        self.place = np.maximum(self.place + 2 * action - 1, 0)
        self.clock += 1
        info = {"cost": 0.25 + action / 2}
        reward = self.compute_reward(self.place, self.goal, info)
        ended = self.compute_terminated(self.place, self.goal, info) or self.place[0] == 6
        return self.observe(), reward, ended, self.clock == 8, info


def played(ends_at_goal, **options):
    memory = ReplayMemory(90, gamma=0.5, seed=0, **options)
    env = capture(
        gym.vector.SyncVectorEnv([lambda: Line(ends_at_goal)] * 3), memory, info_keys=["cost"]
    )
    env.reset(seed=0)
    for actions in np.random.default_rng(0).integers(2, size=(50, 3)):
        env.step(actions)
    return memory


def rest_of_episode(memory):
    """For each key, its step and those that follow."""
    starts = memory.sample_sequences(len(memory), 8, replace=False)
    return {each.key[0]: each[each.mask] for each in starts}


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("asks_the_env", [False, True])
@pytest.mark.parametrize("ends_at_goal", [False, True])
def test_each_row_is_a_replay_of_its_actions(ends_at_goal, asks_the_env, n_step, prioritized):
    memory = played(ends_at_goal, n_step=n_step, prioritized=prioritized)
    before = as_bytes(memory.transitions().obs)
    env = Line(ends_at_goal)
    compute_terminated = env.compute_terminated if asks_the_env else None
    futures = rest_of_episode(memory)
    for row in Hindsight(memory, env.compute_reward, compute_terminated).sample(300):
        steps = futures[row.key]
        goals = [*steps.next_obs["achieved_goal"][:, 0], steps.obs["desired_goal"][0, 0]]
        assert row.obs["desired_goal"] in goals
        assert row.obs["achieved_goal"] == steps.obs["achieved_goal"][0]
        env.clock = row.obs["observation"]
        env.place = row.obs["achieved_goal"]
        env.goal = row.obs["desired_goal"]
        total = 0
        for taken, action in enumerate(steps.action[:n_step], 1):
            obs, reward, terminated, truncated, _ = env.step(action)
            total += 0.5 ** (taken - 1) * reward
            if terminated:
                break
        assert as_bytes(row.next_obs) == as_bytes(obs)
        assert (row.reward, row.terminated) == (total, terminated)
        assert row.discount == (0 if terminated else 0.5**taken)
        assert row.truncated == (truncated or (steps.terminated[taken - 1] and not terminated))
    assert as_bytes(memory.transitions().obs) == before


def test_goals_come_evenly_from_the_rest_of_the_episode():
    memory = ReplayMemory(9, seed=0)
    for place in range(4):
        obs, next_obs = ({"achieved_goal": p, "desired_goal": 9} for p in (place, place + 1))
        memory.add(obs, 0, -1.0, next_obs)
    batch = Hindsight(memory, lambda a, d, _: (a == d) - 1.0, share=0.75).sample(16_000)
    counts = Counter(batch[batch.key == 1].obs["desired_goal"].tolist())
    assert counts == pytest.approx({2: 1000, 3: 1000, 4: 1000, 9: 1000}, rel=0.1)


@pytest.mark.parametrize(
    ("obs", "reward", "message"),
    [
        (0, lambda a, d, _: 0, "dicts with 'achieved_goal'"),
        ({"achieved_goal": 0.0, "desired_goal": 0}, lambda a, d, _: 0, "the same space"),
        ({"achieved_goal": 0, "desired_goal": 1}, lambda a, d, _: -5, "stored with the reward -1"),
        ({"achieved_goal": 0, "desired_goal": 1}, lambda a, d, i: i["x"], "only the stored keys"),
    ],
)
def test_what_cannot_be_relabelled_is_named(obs, reward, message):
    memory = ReplayMemory(9, seed=0)
    memory.add(obs, 0, -1.0, obs)
    with pytest.raises(ValueError, match=message):
        Hindsight(memory, reward, share=1).sample(4)


def test_a_bonus_that_compute_reward_lacks_is_named_whenever_it_first_comes():
    memory = ReplayMemory(9, seed=0)
    hindsight = Hindsight(memory, lambda a, d, _: (a == d) - 1.0, share=1)
    away, there = ({"achieved_goal": place, "desired_goal": 1} for place in (0, 1))
    memory.add(away, 0, -1.0, away)
    hindsight.sample(20)
    memory.add(away, 0, 10.0, there, terminated=True)
    with pytest.raises(ValueError, match="stored with the reward 10"):
        hindsight.sample(20)
