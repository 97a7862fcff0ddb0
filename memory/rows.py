"""The ring of rows. One row is one step, and links to the next step of its episode.

The row with key k lies in slot `k % capacity`. A link is a key, and holds only while that key is
still in its slot, so overwriting or forgetting a row cuts every link to it.
"""

from typing import TypeVar

import numpy as np

from .compiled import helper, kernel

NONE = -1
_OUTCOME = [("reward", "f4"), ("terminated", "u1"), ("truncated", "u1")]
ROW = np.dtype([("key", "i8"), ("next", "i8"), *_OUTCOME], align=True)
STEP = np.dtype([("previous", "i8"), *_OUTCOME], align=True)
NEXT_KEY, SIZE = 0, 1
FARTHEST_BACK = 8192  # Rows between two steps of an episode, beyond which no search goes.
Index = TypeVar("Index", int, np.ndarray)


class Rows:
    """The table of rows, with its size and its next key."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.table = np.zeros(capacity, ROW)  # Zeros take no RAM until they are written.
        self.keys = self.table["key"]
        self.keys[0] = NONE
        self.counters = np.zeros(2, np.int64)
        self._most_slots = 0

    def __len__(self) -> int:
        return self.counters.item(SIZE)

    @property
    def next_key(self) -> int:
        """The key that the next row will get."""
        return self.counters.item(NEXT_KEY)

    @property
    def oldest_key(self) -> int:
        """The key of the oldest row, or the next key if there is none."""
        return self.keys.item(self.slots(0)) if len(self) else self.next_key

    @property
    def written_slots(self) -> int:
        """How many slots have ever been written, and so take up RAM."""
        return max(self._most_slots, len(self))

    def holds(self, key: int) -> bool:
        """Return whether the row `key` is still here."""
        return key >= 0 and self.keys.item(key % self.capacity) == key

    def slots(self, positions: Index) -> Index:
        """Return the slots of rows counted from the oldest."""
        return (positions + (self.next_key - len(self))) % self.capacity

    def all_slots(self) -> np.ndarray:
        """Return the slots in use, oldest first."""
        return self.slots(np.arange(len(self)))

    def spans(self) -> list[slice]:
        """Return the slots in use, oldest first, as two slices."""
        start = self.slots(0)
        wrapped = max(0, start + len(self) - self.capacity)
        return [slice(start, start + len(self) - wrapped), slice(0, wrapped)]

    def forget(self, slots: np.ndarray, remaining: int) -> None:
        """Drop the newest rows, so that `remaining` are left. A second call changes nothing.

        Keys jump ahead to the next that maps to the first free slot.
        """
        self._most_slots = self.written_slots
        if len(self) > remaining:
            self.counters[:] = (self.next_key + self.capacity - len(slots), remaining)
        self.keys[slots] = NONE

    def sequences(self, first: np.ndarray, length: int) -> np.ndarray:
        """Return the slots of `length` steps from each of `first`, NONE past an episode's end."""
        slots = np.empty((len(first), length), np.int64)
        _follow_links(self.table, first, slots)
        return slots

    def earlier(self, last: np.ndarray, most: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Go up to `most` steps back from each of `last`. Return the slots and the steps gone."""
        slots = last.copy()
        steps = np.zeros(len(last), np.int64)
        _move_back(self.table, slots, most, steps)
        return slots, steps

    def check(self) -> None:
        """Refuse rows from a file unless they could have been written here."""
        slots = self.all_slots()
        keys, links = self.keys[slots], self.table["next"][slots]
        ordered = np.all(np.diff(keys, prepend=NONE, append=self.next_key) > 0)
        if not ordered or np.any(keys < 0) or np.any(keys % self.capacity != slots):
            raise ValueError("its rows are out of order")
        ended = (self.table["terminated"][slots] | self.table["truncated"][slots]) != 0
        if np.any((links != NONE) & (ended | (links <= keys) | (links >= self.next_key))):
            raise ValueError("a row links to a step that does not follow it")
        if not np.isfinite(self.table["reward"][slots]).all():
            raise ValueError("a reward is not finite")


@helper
def append(
    table: np.ndarray, counters: np.ndarray, payload: np.ndarray,
    count: int, steps: np.ndarray, new_payload: np.ndarray,
) -> None:  # fmt: skip
    """Write `count` rows over the oldest, and link each to the step before it."""
    for i in range(count):
        key, step = counters[NEXT_KEY], steps[i]
        if step.previous != NONE:
            before = table[step.previous % len(table)]
            is_open = before.next == NONE and not (before.terminated or before.truncated)
            if before.key == step.previous and is_open:
                before.next = key
        slot = key % len(table)
        row = table[slot]
        row.key, row.next, row.reward = key, NONE, step.reward
        row.terminated, row.truncated = step.terminated, step.truncated
        for j in range(payload.shape[1]):
            payload[slot, j] = new_payload[i, j]
        counters[NEXT_KEY], counters[SIZE] = key + 1, min(counters[SIZE] + 1, len(table))


@helper
def next_slot(table: np.ndarray, slot: int) -> int:
    """Return the slot of the episode's next step, or NONE."""
    key = table[slot].next
    return key % len(table) if key != NONE and table[key % len(table)].key == key else NONE


@kernel
def windows(
    table: np.ndarray, first: np.ndarray, n_step: int, gamma: float,
    last: np.ndarray, key: np.ndarray, reward: np.ndarray, discount: np.ndarray,
    terminated: np.ndarray, truncated: np.ndarray,
) -> None:  # fmt: skip
    """Walk up to `n_step` steps from each of the slots `first`, and fill the six last arrays."""
    n = len(first)
    for i in range(n):  # A loop of its own, so that the cache misses overlap.
        key[i] = table[first[i]].key
    for i in range(n):
        slot, total, scale = first[i], np.float64(table[first[i]].reward), gamma
        for _ in range(n_step - 1):
            following = next_slot(table, slot)
            if following == NONE:
                break
            slot, total, scale = following, total + scale * table[following].reward, scale * gamma
        last[i], reward[i] = slot, total
        terminated[i], truncated[i] = table[slot].terminated != 0, table[slot].truncated != 0
        discount[i] = 0.0 if terminated[i] else scale


@kernel
def _follow_links(table: np.ndarray, first: np.ndarray, slots: np.ndarray) -> None:
    for i in range(len(first)):
        slot = first[i]
        for t in range(slots.shape[1]):
            slots[i, t] = slot
            slot = NONE if slot == NONE else next_slot(table, slot)


@helper
def _previous_slot(table: np.ndarray, slot: int) -> int:
    """Search backwards for the slot of the episode's previous step, or return NONE.

    Links only lead forward. The one that leads here is about a row for each env away.
    """
    key = table[slot].key
    for _ in range(min(FARTHEST_BACK, len(table) - 1)):
        slot = slot - 1 if slot else len(table) - 1
        if NONE < table[slot].key < key and table[slot].next == key:
            return slot
    return NONE


@kernel
def _move_back(table: np.ndarray, slots: np.ndarray, most: np.ndarray, steps: np.ndarray) -> None:
    for i in range(len(slots)):
        while steps[i] < most[i]:
            previous = _previous_slot(table, slots[i])
            if previous == NONE:
                break
            slots[i] = previous
            steps[i] += 1
