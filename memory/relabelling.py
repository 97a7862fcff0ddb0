"""Giving sampled rows new goals, and making their windows anew."""

from typing import Any

import numpy as np

from .batch import Batch
from .compiled import kernel
from .contents import Contents
from .goals import ACHIEVED, DESIRED, Goals, Steps
from .guard import reads
from .nest import Nest, map_leaves
from .rows import NONE, next_slot
from .store import Store


@reads
def sample_relabelled(
    contents: Contents, memory: Any, goals: Goals, share: float, n: int, beta: float | None
) -> Batch:
    """Draw `n` windows, and relabel each with the chance `share`."""
    store = contents.filled_store()
    table = contents.rows.table
    slots, weight = contents.draw(store, n, True, beta, memory.n_step + 2)
    batch = store.read(slots, weight, memory.n_step, memory.gamma)
    goals.require_parts(batch.obs)

    # For each step of each relabelled window: its row of the batch, its slot and its goal's slot.
    plan = np.empty((3, len(slots) * memory.n_step), np.int64)
    flags = np.empty((2, plan.shape[1]), bool)
    draws = contents.randomness.generator().random((2, len(slots)))
    count = _look_ahead(table, slots, memory.n_step, share, draws, plan, flags)
    if not count:
        return batch
    rows, step_slots, goal_slots = plan[:, :count]
    steps = Steps(
        achieved=_read(store, ACHIEVED, 1, step_slots),
        real_goals=lambda: _read(store, DESIRED, 0, step_slots),
        reward=table["reward"][step_slots],
        terminated=flags[0, :count],
        ended=flags[1, :count],
        columns=store.all_extras(step_slots),
    )
    new_goals = _read(store, ACHIEVED, 1, goal_slots)
    rewards, ends = goals.outcomes(steps, new_goals)

    cut_at = np.empty(len(slots), np.int64)
    outcome = batch.reward, batch.discount, batch.terminated, batch.truncated
    if _sum_windows(table, rows, step_slots, rewards, ends, memory.gamma, *outcome, cut_at):
        _end_early(store, batch, cut_at)
    _put(batch.obs[DESIRED], rows, new_goals)
    _put(batch.next_obs[DESIRED], rows, new_goals)
    return batch


def _read(store: Store, name: str, side: int, slots: np.ndarray) -> Nest:
    """One part of the obs (side 0) or the next_obs (side 1) of some steps."""

    def read(number: int) -> np.ndarray:
        return store.read_leaf(number, slots, slots)[side]

    return map_leaves(read, store.layout.leaf_numbers[name])


def _end_early(store: Store, batch: Batch, cut_at: np.ndarray) -> None:
    rows = np.flatnonzero(cut_at != NONE)
    last = store.read(cut_at[rows], batch.weight[rows], 1, 1.0)
    _put(batch.next_obs, rows, last.next_obs)
    _put(batch.next_extras, rows, last.next_extras)


def _put(nest: Nest, rows: np.ndarray, values: Nest) -> None:
    map_leaves(lambda leaf, value: leaf.__setitem__(rows, value), nest, values)


@kernel
def _look_ahead(
    table: np.ndarray, slots: np.ndarray, n_step: int, share: float, draws: np.ndarray,
    plan: np.ndarray, flags: np.ndarray,
) -> int:  # fmt: skip
    """Fill `plan`, and `flags` with whether each step terminated or ended. Returns the steps."""
    count = 0
    for row in range(len(slots)):
        if draws[0, row] >= share:
            continue
        remaining = 0
        slot = slots[row]
        while slot != NONE:
            remaining += 1
            slot = next_slot(table, slot)
        goal = slot = slots[row]
        for _ in range(int(draws[1, row] * remaining)):
            goal = next_slot(table, goal)
        for _ in range(min(n_step, remaining)):
            plan[0, count], plan[1, count], plan[2, count] = row, slot, goal
            flags[0, count] = table[slot].terminated != 0
            flags[1, count] = flags[0, count] or table[slot].truncated != 0
            slot = next_slot(table, slot)
            count += 1
    return count


@kernel
def _sum_windows(
    table: np.ndarray, rows: np.ndarray, slots: np.ndarray, rewards: np.ndarray, ends: np.ndarray,
    gamma: float, reward: np.ndarray, discount: np.ndarray, terminated: np.ndarray,
    truncated: np.ndarray, cut_at: np.ndarray,
) -> bool:  # fmt: skip
    """Write each relabelled row's outcome. Returns whether any window now stops early.

    Such a window has the slot of its last step in `cut_at`, and any other has NONE.
    """
    cut_at[:] = NONE
    any_cut = False
    total, scale = 0.0, 1.0
    for i in range(len(rows)):
        row = rows[i]
        if i == 0 or row != rows[i - 1]:
            total, scale = 0.0, 1.0
        elif terminated[row]:
            if cut_at[row] == NONE:
                cut_at[row] = slots[i - 1]
            any_cut = True
            continue
        total += scale * rewards[i]
        scale *= gamma
        reward[row] = total
        discount[row] = 0.0 if ends[i] else scale
        terminated[row] = ends[i]
        # An episode that ended at its real goal was, for another goal, only cut short.
        step = table[slots[i]]
        truncated[row] = step.truncated != 0 or (step.terminated != 0 and not ends[i])
    return any_cut
