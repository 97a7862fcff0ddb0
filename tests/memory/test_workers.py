"""Copies of a memory in other processes."""

import copy
import io
import multiprocessing
import pickle
import sys
from functools import partial

import numpy as np
import pytest
import torch
from helpers import FIXTURES

from relive.memory import ReplayMemory

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has threads"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:This DataLoader will"),
]


def counting(seed=None, prioritized=False):
    memory = ReplayMemory(1000, seed=seed, prioritized=prioritized)
    memory.add_batch(np.arange(1000), None, 0, np.arange(1000) + 1, rows="consecutive")
    next_batch(copy.deepcopy(memory))  # The workers then inherit the compiled code.
    return memory


def reloaded(memory):
    file = io.BytesIO()
    memory.save(file)
    file.seek(0)
    return ReplayMemory.load(file)


def next_batch(memory):
    return tuple(memory.sample(16).key.tolist())


class Batches(torch.utils.data.IterableDataset):
    def __init__(self, get_memory):
        self.get_memory = get_memory

    def __iter__(self):
        memory = self.get_memory()
        return (next_batch(memory) for _ in range(3))


def two_epochs(get_memory):
    """Twelve batches, from two workers that start twice."""
    generator = torch.Generator().manual_seed(0)
    loader = torch.utils.data.DataLoader(
        Batches(get_memory), None, num_workers=2, collate_fn=tuple, generator=generator,
        multiprocessing_context="fork",
    )  # fmt: skip
    return [*loader, *loader]


def in_a_fork(function):
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    child = context.Process(target=lambda: results.put(function()))
    child.start()
    child.join()
    assert child.exitcode == 0
    return results.get()


@pytest.mark.parametrize("prioritized", [False, True])
def test_dataloader_workers_draw_distinct_batches(prioritized):
    memory = counting(prioritized=prioritized)
    assert len(set(two_epochs(lambda: memory))) == 12


@pytest.mark.parametrize("loads_in_the_worker", [False, True])
def test_with_a_seed_they_are_distinct_and_repeatable(loads_in_the_worker):
    memory = counting(seed=1)
    get_memory = partial(reloaded, counting(seed=1)) if loads_in_the_worker else lambda: memory
    batches = two_epochs(get_memory)
    assert len(set(batches)) == 12
    assert two_epochs(get_memory) == batches


@pytest.mark.parametrize(
    "make",
    [
        counting,
        lambda: reloaded(counting()),
        lambda: ReplayMemory.load(FIXTURES / "release-1" / "memory.relive"),
    ],
)
def test_forks_of_a_memory_without_a_seed_draw_their_own_batches_and_leave_it_alone(make):
    memory = make()
    expected = next_batch(reloaded(memory))
    batches = {in_a_fork(partial(next_batch, memory)) for _ in range(3)}
    assert len(batches | {expected}) == 4
    assert next_batch(memory) == expected


def test_a_memory_without_a_seed_that_is_sent_to_a_process_draws_its_own_batches():
    memory = counting()
    sent = pickle.dumps(memory)
    batches = {in_a_fork(lambda: next_batch(pickle.loads(sent))) for _ in range(3)}
    assert len(batches) == 3
    assert next_batch(pickle.loads(sent)) == next_batch(copy.deepcopy(memory)) == next_batch(memory)


def test_a_file_gives_the_same_next_batch_in_any_process():
    memory = counting()
    memory.save("memory.relive")
    assert in_a_fork(lambda: next_batch(ReplayMemory.load("memory.relive"))) == next_batch(memory)
    assert in_a_fork(lambda: next_batch(reloaded(memory)) == next_batch(memory))


def test_a_seed_holds_in_a_fork_also_after_loading():
    memory = reloaded(counting(seed=1))
    assert in_a_fork(partial(next_batch, memory)) == next_batch(memory)
