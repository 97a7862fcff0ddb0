"""What Relive's other packages may know of a memory's insides. None of it is public."""

from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from . import checkpoints
from .batch import Batch
from .contents import Contents
from .replay import ReplayMemory
from .rows import NONE
from .shelf import Directory

PRIORITY_BYTES = 9  # Of one priority, with its share of the sum tree.


def contents_of(memory: ReplayMemory) -> Contents:
    """The parts of a memory, for the other files of this package."""
    return memory._contents


def observation_bytes(memory: ReplayMemory) -> int:
    """The size of one sampled observation, or 0 before the first transition."""
    store = memory._store
    return store.layout.obs_bytes if store else 0


def bytes_per_transition(memory: ReplayMemory) -> float:
    """The RAM that a transition takes, judged by those so far."""
    store = memory._store
    rows = store.bytes_per_row() if store else 0
    return rows + (PRIORITY_BYTES if memory.prioritized else 0)


def transitions_at(memory: ReplayMemory, positions: np.ndarray, n_step: int) -> Batch:
    """The windows that start at these rows, counted from the oldest."""
    return memory._contents.transitions(positions, n_step, memory.gamma)


def outcomes(memory: ReplayMemory) -> tuple[set[float], bool]:
    """The lowest and the highest reward that it holds, and whether any step terminated."""
    rows = memory._contents.rows
    if not len(rows):
        return set(), False
    slots = rows.all_slots()
    rewards = rows.table["reward"][slots]
    return {rewards.min().item(), rewards.max().item()}, bool(rows.table["terminated"][slots].any())


def expect_stacks(memory: ReplayMemory, depth: int | None) -> None:
    """Say that observations are stacks of `depth` frames, which saves the memory a guess."""
    contents = memory._contents
    contents.known_stack = contents.known_stack or depth


def next_key(memory: ReplayMemory) -> int:
    """The key that the next transition will get."""
    return memory._contents.rows.next_key


def last_key(memory: ReplayMemory, stream: Hashable) -> int:
    """The key of the newest transition in the open episode of `stream`, or -1."""
    store = memory._store
    return store.last_key(stream) if store else NONE


def end_episodes(memory: ReplayMemory, streams: Sequence[Hashable]) -> None:
    """Cut the episodes of all `streams` in one call."""
    memory._contents.end_episodes(streams)


def reopen(memory: ReplayMemory, stream: Hashable, key: int) -> None:
    """Let `stream` continue from a saved transition, for a checkpoint that restores its envs."""
    memory._contents.reopen_episode(stream, key)


def swap_generator(memory: ReplayMemory, rng: np.random.Generator) -> np.random.Generator:
    """Let the memory draw from `rng`, and return the generator that it had."""
    return memory._contents.randomness.swap(rng)


def save_for_a_run(memory: ReplayMemory, target: IO[bytes]) -> None:
    """As `save`, but what is in a directory stays there. Call `run_is_saved` next."""
    if memory.directory:
        checkpoints.write_references(memory._contents, memory._settings, target)
    else:
        memory.save(target)


def run_is_saved(memory: ReplayMemory, checkpoint: Path) -> None:
    """Keep the files that the run's newest `checkpoint` names, and delete those of the last."""
    if directory := memory._contents.directory:
        directory.run = str(checkpoint.resolve())
        checkpoints.checkpoint(memory._contents, memory._settings, "run")


def load_for_a_run(source: IO[bytes], folder: Path | None, checkpoint: Path) -> ReplayMemory:
    """The inverse of `save_for_a_run`. With `folder`, it is to go on there, as the writer."""
    memory = ReplayMemory._read(source, "its memory", whole=False, folder=folder)
    if folder and (directory := memory._contents.directory):
        directory.run = str(checkpoint.resolve())
        directory.lock()
        run_is_saved(memory, checkpoint)
    return memory


def discard_unsaved_frames(folder: Path) -> None:
    """Delete what a run left in its directory when it was killed before its first checkpoint."""
    directory = Directory(folder)
    directory.lock()
    directory.tidy([])
    directory.unlock()


def release_directory(memory: ReplayMemory) -> None:
    """Stop being the writer of any directory, with no checkpoint."""
    if memory._contents.directory:
        memory._contents.directory.unlock()
