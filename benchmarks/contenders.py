"""Relive's memory and its peers behind one interface, each set up as its own docs advise."""

from typing import Any

import cpprb
import gymnasium as gym
import numpy as np
import torch
import zstandard
from stable_baselines3.common.buffers import ReplayBuffer
from torch.utils.data import default_collate
from torchrl.data import CompressedListStorage
from torchrl.data import ReplayBuffer as TorchRLBuffer

from relive.memory import ReplayMemory

BATCH = 32
ERRORS = np.random.default_rng(0).random(BATCH)


def is_stack(shape: tuple[int, ...]) -> bool:
    return shape == (4, 84, 84)


class Relive:
    name = "Relive"
    compact = False

    def __init__(self, capacity: int, space: gym.spaces.Box) -> None:
        self.memory = ReplayMemory(capacity, prioritized=True, seed=0, compact=self.compact)
        self.add = self.memory.add

    def add_many(self, *columns: np.ndarray) -> None:
        self.memory.add_batch(*columns, rows="consecutive")

    def sample(self) -> None:
        self.memory.update_priorities(self.memory.sample(BATCH).key, ERRORS)


class Compact(Relive):
    name = "Relive, compact"
    compact = True


class TorchRL:
    """Its compressed storage with zstd 3, and no priorities. Two stacks are kept as five frames."""

    name = "TorchRL"

    def __init__(self, capacity: int, space: gym.spaces.Box) -> None:
        self.is_stack = is_stack(space.shape)
        pack = zstandard.ZstdCompressor(3).compress
        unpack = zstandard.ZstdDecompressor().decompress
        storage = CompressedListStorage(
            capacity,
            compression_fn=lambda tensor: pack(tensor.numpy()),
            decompression_fn=lambda data, about: torch.from_numpy(
                np.frombuffer(bytearray(unpack(data)), np.uint8).reshape(about["shape"])
            ),
        )
        self.buffer = TorchRLBuffer(storage=storage, batch_size=BATCH, collate_fn=default_collate)

    def add(self, obs: Any, action: Any, reward: Any, next_obs: Any, done: Any) -> None:
        frames = (
            np.concatenate([obs, next_obs[-1:]]) if self.is_stack else np.stack([obs, next_obs])
        )
        self.buffer.add(
            {"frames": torch.from_numpy(frames), "action": action, "reward": reward, "done": done}
        )

    def sample(self) -> None:
        self.buffer.sample()


class Cpprb:
    """With `next_of` and, for Atari, `stack_compress`, which wants frames on the last axis."""

    name = "cpprb"

    def __init__(self, capacity: int, space: gym.spaces.Box) -> None:
        shape = (*space.shape[1:], space.shape[0]) if is_stack(space.shape) else space.shape
        columns = {"obs": {"shape": shape, "dtype": space.dtype}, "act": {"dtype": np.int64}}
        self.buffer = cpprb.PrioritizedReplayBuffer(
            capacity,
            columns | {"rew": {}, "done": {}},
            next_of="obs",
            stack_compress="obs" if is_stack(space.shape) else None,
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
    if isinstance(contender, Cpprb) and is_stack(obs.shape):
        obs, next_obs = (np.stack(list(stack), axis=-1) for stack in (obs, next_obs))
    return obs, action, reward, next_obs, done
