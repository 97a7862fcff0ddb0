"""Relive's memory and its peers behind one interface, each set up as its own docs advise."""

from typing import Any

import cpprb
import gymnasium as gym
import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from relive.memory import ReplayMemory

BATCH = 32
ERRORS = np.random.default_rng(0).random(BATCH)


class Relive:
    name = "Relive"

    def __init__(self, capacity: int, space: gym.spaces.Box) -> None:
        self.memory = ReplayMemory(capacity, prioritized=True, seed=0)
        self.add = self.memory.add

    def add_many(self, *columns: np.ndarray) -> None:
        self.memory.add_batch(*columns, rows="consecutive")

    def sample(self) -> None:
        self.memory.update_priorities(self.memory.sample(BATCH).key, ERRORS)


class Cpprb:
    """With `next_of` and, for Atari, `stack_compress`, which wants frames on the last axis."""

    name = "cpprb"

    def __init__(self, capacity: int, space: gym.spaces.Box) -> None:
        is_stack = len(space.shape) == 3
        shape = (*space.shape[1:], space.shape[0]) if is_stack else space.shape
        columns = {"obs": {"shape": shape, "dtype": space.dtype}, "act": {"dtype": np.int64}}
        self.buffer = cpprb.PrioritizedReplayBuffer(
            capacity,
            columns | {"rew": {}, "done": {}},
            next_of="obs",
            stack_compress="obs" if is_stack else None,
        )

    def add(self, obs: Any, action: Any, reward: Any, next_obs: Any, done: Any) -> None:
        self.buffer.add(obs=obs, act=action, rew=reward, next_obs=next_obs, done=done)
        if done is True:
            self.buffer.on_episode_end()

    add_many = add

    def sample(self) -> None:
        self.buffer.update_priorities(self.buffer.sample(BATCH)["indexes"], ERRORS)


class StableBaselines3:
    """In its smaller mode. It has no priorities, so its sample does less than the others'."""

    name = "Stable-Baselines3"

    def __init__(self, capacity: int, space: gym.spaces.Box) -> None:
        options = {"optimize_memory_usage": True, "handle_timeout_termination": False}
        self.buffer = ReplayBuffer(capacity, space, gym.spaces.Discrete(18), "cpu", **options)

    def add(self, obs: Any, action: Any, reward: Any, next_obs: Any, done: Any) -> None:
        self.buffer.add(obs, next_obs, np.array([action]), reward, done, [{}])

    def sample(self) -> None:
        self.buffer.sample(BATCH)


def in_own_layout(contender: Any, step: tuple) -> tuple:
    """Each contender is handed arrays in the layout that it wants, outside its timing."""
    obs, action, reward, next_obs, done = step
    if isinstance(contender, Cpprb) and obs.ndim == 3:
        obs, next_obs = (np.stack(list(stack), axis=-1) for stack in (obs, next_obs))
    return obs, action, reward, next_obs, done
