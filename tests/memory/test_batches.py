"""Indexing and joining batches, first priorities, and the columns that a caller adds to a step."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from envs import Count
from helpers import filled

from relive.memory import Batch, ReplayMemory
from relive.wrappers import capture


def test_a_batch_is_indexed_like_an_array():
    batch = filled(Count(9, as_dict=True), 6).transitions()
    assert batch[1:3].obs["b"].tolist() == [102, 103]
    assert batch[batch.reward > 4].next_obs["a"].tolist() == [105, 106]
    assert (batch[-1].reward, batch[-1].obs["a"].shape) == (6, ())


def test_batches_join_as_arrays_as_tensors_and_as_sequences():
    memory = filled(Count(9), 6)
    batch = memory.transitions()
    assert Batch.join([batch[4:], batch[:0], batch[:1]]).reward.tolist() == [5, 6, 1]
    tensors = Batch.join([batch[4:].to("cpu"), batch[:1].to("cpu")])
    assert torch.equal(tensors.reward, torch.tensor([5.0, 6, 1]))
    assert Batch.join([memory.sample_sequences(2, 3)] * 2).mask.shape == (4, 3)


def test_batches_of_different_kinds_are_not_joined():
    batch = filled(Count(9), 6).transitions()
    with pytest.raises(ValueError, match=r"whose obs is int64\[\] and int64\[2\]"):
        Batch.join([batch, filled(Count(9, shape=(2,)), 6).transitions()])
    with pytest.raises(ValueError, match="at least one"):
        Batch.join([])


def test_a_bad_priority_stores_nothing():
    memory = ReplayMemory(5, prioritized=True)
    for priority in (np.nan, [1, 2]):
        with pytest.raises(ValueError, match="priority must be"):
            memory.add(0, 0, 0.0, 1, priority=priority)
    assert not len(memory)


def test_bad_extras_are_refused_before_the_env_steps():
    memory = ReplayMemory(9)
    env = capture(gym.vector.SyncVectorEnv([lambda: Count(9)] * 2), memory, info_keys=["k"])
    env.reset()
    with pytest.raises(ValueError, match="an entry for each of 2 envs"):
        env.step(np.zeros(2, int), extras={"value": 0.5})
    with pytest.raises(ValueError, match="already come from the env's info"):
        env.step(np.zeros(2, int), extras={"k": [0, 0]})
    env.step(np.zeros(2, int), extras={"value": torch.ones(2, requires_grad=True)})
    extras = memory.transitions().extras
    assert (extras["k"].tolist(), extras["value"].tolist()) == ([1, 1], [1, 1])
