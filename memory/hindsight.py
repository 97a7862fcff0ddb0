"""Hindsight experience replay (Andrychowicz et al. 2017), with its "future" strategy."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from . import checks
from .batch import Batch, kind_of_rows
from .compiled import kernel
from .guard import reads
from .nest import Nest, leaves, map_leaves, take
from .replay import ReplayMemory
from .rows import NONE, next_slot
from .store import Store

ACHIEVED = "achieved_goal"
DESIRED = "desired_goal"
INFO = "step_info"  # A column that holds a step's whole `info`, as `pack_info` gives it.
ARRAY = "<array>"
MOST_REWARDS_CHECKED = 10_000  # Different values. A dense reward would be checked for ever.
BATCHES_PER_CHECK = 16  # The first so many are all checked.
STEPS_TO_JUDGE = 100  # That missed their goal, of which one must have earned less for that.


class Hindsight:
    """Samples a memory as if the agent had wanted what it went on to achieve.

    Observations must be dicts with an `achieved_goal` and a `desired_goal`. Nothing is stored
    twice, and the memory's own rows stay as they are.

    Args:
        memory: The `ReplayMemory` to sample.
        compute_reward: The env's function of (achieved goal, desired goal, info). It is given a
            batch if it takes one, and else one step at a time. `info` holds a step's extras.
        compute_terminated: The same for whether a goal ends the episode. Without it, reaching a
            goal does, until a sampled step has reached its own and gone on.
        share: The chance that a row gets a new goal. 0.8 is the paper's four for each real one.

    Examples:
        >>> memory = ReplayMemory(10, seed=0)
        >>> start, end = ({"achieved_goal": place, "desired_goal": 9} for place in (0, 1))
        >>> memory.add(start, 0, -1.0, end)
        >>> reward = lambda achieved, desired, info: (achieved == desired) - 1.0
        >>> batch = Hindsight(memory, reward, share=1).sample(1)
        >>> batch.obs["desired_goal"].tolist(), batch.reward.tolist(), batch.terminated.tolist()
        ([1], [0.0], [True])
    """

    def __init__(
        self,
        memory: ReplayMemory,
        compute_reward: Callable[..., Any],
        compute_terminated: Callable[..., Any] | None = None,
        *,
        share: float = 0.8,
    ) -> None:
        self.memory = memory
        self.share = checks.fraction("share", share)
        self._goals = Goals(compute_reward, compute_terminated)

    def sample(self, n: int, *, beta: float | None = None) -> Batch:
        """Draw `n` relabelled transitions. Give their keys to `memory.update_priorities`."""
        return sample_relabelled(self.memory, self._goals, self.share, n, beta)

    def state_dict(self) -> dict[str, Any]:
        """Return what the sampler has found out about the env."""
        return {"ends_at_goal": self._goals.ends_at_goal}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self._goals.ends_at_goal = state["ends_at_goal"]


class GoalSteps(NamedTuple):
    """What is stored of some single steps, as far as goals go."""

    achieved: Nest  # By each step.
    real_goals: Callable[[], Nest]  # Few calls need them.
    reward: np.ndarray
    terminated: np.ndarray
    ended: np.ndarray  # Terminated or truncated.
    columns: dict[str, Nest]  # Their extras.


class Goals:
    """An env's two functions of (achieved goal, desired goal, info)."""

    def __init__(
        self, compute_reward: Callable[..., Any], compute_terminated: Callable[..., Any] | None
    ) -> None:
        self.ends_at_goal = True  # It matters only without `compute_terminated`.
        self._reward = Batched(compute_reward, "compute_reward")
        self._terminated = compute_terminated and Batched(compute_terminated, "compute_terminated")
        self._has_checked_parts = False
        self._checked_rewards: set[float] = set()
        self._batches = 0
        self._misses: int | None = 0  # None once reaching a goal has been seen to pay.

    def require_parts(self, obs: Nest) -> None:
        """Refuse observations in which one goal cannot take the other's place."""
        if self._has_checked_parts:
            return
        if not (isinstance(obs, dict) and ACHIEVED in obs and DESIRED in obs):
            raise ValueError(
                f"hindsight needs observations that are dicts with {ACHIEVED!r} and {DESIRED!r}"
            )
        achieved, desired = (map_leaves(kind_of_rows, obs[key]) for key in (ACHIEVED, DESIRED))
        if achieved != desired:
            raise ValueError(
                f"{ACHIEVED} is {achieved} and {DESIRED} is {desired}. Give both the same space."
            )
        self._has_checked_parts = True

    def outcomes(self, steps: GoalSteps, goals: Nest) -> tuple[np.ndarray, np.ndarray]:
        """Return each step's reward under its new goal, and whether that ends the episode."""
        achieved = steps.achieved
        infos = _infos(steps)
        self._check_rewards(steps, infos)
        if self._misses is not None:
            self._check_that_goals_pay(steps, infos)
        rewards = self._reward(achieved, goals, infos)
        if self._terminated:
            by_new_goal = self._terminated(achieved, goals, infos) != 0
            by_real_goal = self._terminated(achieved, steps.real_goals(), infos) != 0
        else:
            at_goal = self._reward(achieved, achieved, infos)
            reached_real_goal = steps.reward == at_goal.astype(np.float32)
            if (reached_real_goal & ~steps.ended).any():
                self.ends_at_goal = False
            by_new_goal = (rewards == at_goal) & self.ends_at_goal
            by_real_goal = reached_real_goal & self.ends_at_goal
        # An end that the real goal does not explain, such as a fall, comes under any goal.
        return rewards, by_new_goal | (steps.terminated & ~by_real_goal)

    def _check_rewards(self, steps: GoalSteps, infos: np.ndarray) -> None:
        """Recompute the stored rewards now and then, and whenever one has a new value."""
        self._batches += 1
        is_due = self._batches < BATCHES_PER_CHECK or self._batches % BATCHES_PER_CHECK == 0
        has_room = len(self._checked_rewards) < MOST_REWARDS_CHECKED
        stored = set(steps.reward.tolist()) if has_room else set()
        if is_due or not stored <= self._checked_rewards:
            goals = steps.real_goals()
            _require_same_rewards(self._reward(steps.achieved, goals, infos), steps.reward)
            self._checked_rewards |= stored

    def _check_that_goals_pay(self, steps: GoalSteps, infos: np.ndarray) -> None:
        """Refuse a reward that is never higher when the achieved goal is the desired one."""
        achieved, goals = steps.achieved, steps.real_goals()
        if (self._reward(achieved, achieved, infos) > self._reward(achieved, goals, infos)).any():
            self._misses = None
            return
        differ = map_leaves(lambda a, b: (a != b).reshape(len(a), -1).any(axis=1), achieved, goals)
        self._misses = (self._misses or 0) + int(np.any(leaves(differ), axis=0).sum())
        if self._misses >= STEPS_TO_JUDGE:
            raise ValueError(
                f"compute_reward pays no more for reaching a goal than for missing it, in "
                f"{self._misses} steps, so no relabelled step would be paid. Let it compare the "
                "two goals that it is given, in the same units, and not read the env's own goal."
            )


class Batched:
    """Calls an env's goal function for a batch of steps, even if it takes only one."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        if not callable(function):
            raise TypeError(f"{name} must be a function, not {function!r}")
        self._function = function
        self._name = name
        self._takes_batches = True
        self._trials_left = BATCHES_PER_CHECK  # In which a batch must give what its steps do.

    def __call__(self, achieved: Nest, desired: Nest, infos: np.ndarray) -> np.ndarray:
        if self._takes_batches:
            with suppress(Exception):  # If it is a real fault, the calls below will meet it.
                values = np.asarray(self._function(achieved, desired, infos), float)
                if values.shape == infos.shape and self._is_right(values, achieved, desired, infos):
                    return values
            self._takes_batches = False
        return self._one_by_one(achieved, desired, infos)

    def _is_right(
        self, values: np.ndarray, achieved: Nest, desired: Nest, infos: np.ndarray
    ) -> bool:
        """Compare with single steps. A function may take a batch, and then skip the infos."""
        if not self._trials_left:
            return True
        self._trials_left -= 1
        try:
            return np.allclose(values, self._one_by_one(achieved, desired, infos), 1e-4, 1e-5)
        except ValueError:  # It takes only batches.
            return True

    def _one_by_one(self, achieved: Nest, desired: Nest, infos: np.ndarray) -> np.ndarray:
        try:
            each = [
                self._function(take(achieved, i), take(desired, i), info)
                for i, info in enumerate(infos)
            ]
            return np.array(each, float).reshape(infos.shape)
        except Exception as error:
            raise ValueError(
                f"{self._name} failed with {error!r}. It must give one number for an achieved "
                f"goal, a desired goal and an info with only the stored keys, {list(infos[0])}."
            ) from error


def _infos(steps: GoalSteps) -> np.ndarray:
    """Return an array with an info dict for each step, as Stable-Baselines3 passes them."""
    infos = np.empty(len(steps.reward), object)
    if INFO in steps.columns:
        infos[:] = [unpack_info(packed) for packed in steps.columns[INFO]]
    elif steps.columns:
        infos[:] = [take(steps.columns, i) for i in range(len(infos))]
    else:
        infos.fill({})
    return infos


def info_entry(key: object, value: object) -> str:
    """Return one entry of an info as JSON, or "" if it holds more than numbers and text."""

    def as_json(array: np.ndarray) -> Any:
        return {ARRAY: [array.tolist(), array.dtype.str]} if array.ndim else array.item()

    try:
        return json.dumps({key: value}, default=as_json, separators=(",", ":"))[1:-1]
    except (TypeError, ValueError, AttributeError):
        return ""


@dataclasses.dataclass(frozen=True)
class InfoLayout:
    """How each step's `info` is stored: the keys that matter most, and the bytes for all."""

    keys: tuple[str, ...]
    size: int


def pack_info(info: Mapping[str, Any], layout: InfoLayout) -> np.ndarray:
    """Return as much of `info` as fits: the layout's keys, and then other single values."""
    first, size = layout.keys, layout.size
    others = [key for key, value in info.items() if key not in first and np.isscalar(value)]
    text = ""
    for key in [*(key for key in first if key in info), *others]:
        entry = info_entry(key, info[key])
        if entry and len(text) + len(entry) < size:
            text += f",{entry}"
    return np.frombuffer(text[1:].ljust(size).encode(), np.uint8)


def unpack_info(packed: np.ndarray) -> dict[str, Any]:
    """Invert `pack_info`."""

    def with_arrays(table: dict[str, Any]) -> Any:
        return np.array(*table[ARRAY]) if ARRAY in table else table

    return json.loads(b"{%b}" % packed.tobytes(), object_hook=with_arrays)


def _require_same_rewards(computed: np.ndarray, stored: np.ndarray) -> None:
    wrong = np.flatnonzero(~np.isclose(computed, stored, rtol=1e-4, atol=1e-5))
    if len(wrong):
        raise ValueError(
            f"a step was stored with the reward {stored[wrong[0]]:g}, but compute_reward gives "
            f"{computed[wrong[0]]:g} for its own goal, so relabelled rewards would not match real "
            "ones. Let compute_reward use only its three arguments, let step return what it "
            "gives, and do not clip, scale or wrap that."
        )


@reads
def sample_relabelled(
    memory: ReplayMemory, goals: Goals, share: float, n: int, beta: float | None
) -> Batch:
    """Draw `n` windows, and relabel each with the chance `share`."""
    store = memory.filled_store()
    table = memory.rows.table
    slots, weight = memory.draw(store, n, True, beta, memory.n_step + 2)
    batch = store.read(slots, weight, memory.n_step, memory.gamma)
    goals.require_parts(batch.obs)

    # For each step of each relabelled window: its row of the batch, its slot and its goal's slot.
    plan = np.empty((3, len(slots) * memory.n_step), np.int64)
    flags = np.empty((2, plan.shape[1]), bool)
    draws = memory.randomness.generator().random((2, len(slots)))
    count = _look_ahead(table, slots, memory.n_step, share, draws, plan, flags)
    if not count:
        return batch
    rows, step_slots, goal_slots = plan[:, :count]
    steps = GoalSteps(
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
    """Return one part of the obs (side 0) or the next_obs (side 1) of some steps."""
    numbers = store.layout.leaf_numbers[name]
    return map_leaves(lambda number: store.read_leaf(number, slots, slots)[side], numbers)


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
    """Fill `plan`, and `flags` with whether each step terminated or ended. Return the steps."""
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
    """Write each relabelled row's outcome. Return whether any window now stops early.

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
