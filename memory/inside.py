"""What Relive's other packages may know of a memory's insides. None of it is public."""

from collections.abc import Hashable

from .replay import ReplayMemory
from .rows import NONE

PRIORITY_BYTES = 9  # Of one priority, with its share of the sum tree.


def observation_bytes(memory: ReplayMemory) -> int:
    """The size of one sampled observation, or 0 before the first transition."""
    return memory._store.layout.obs_bytes if memory._store else 0


def bytes_per_transition(memory: ReplayMemory) -> float:
    """The RAM that a transition takes, judged by those so far."""
    rows = memory._store.bytes_per_row() if memory._store else 0
    return rows + (PRIORITY_BYTES if memory.prioritized else 0)


def expect_stacks(memory: ReplayMemory, depth: int | None) -> None:
    """Say that observations are stacks of `depth` frames, which saves the memory a guess."""
    memory._known_stack = memory._known_stack or depth


def last_key(memory: ReplayMemory, stream: Hashable) -> int:
    """The key of the newest transition in the open episode of `stream`, or -1."""
    return memory._store.last_key(stream) if memory._store else NONE


def reopen(memory: ReplayMemory, stream: Hashable, key: int) -> None:
    """Let `stream` continue from a saved transition, for a checkpoint that restores its envs."""
    if memory._store and memory._rows.holds(key):
        memory._store.last_keys[stream] = key
