"""Asking an env what its steps would have earned under other goals."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from .batch import kind_of_rows
from .nest import Nest, leaves, map_leaves, take

ACHIEVED = "achieved_goal"
DESIRED = "desired_goal"
INFO = "step_info"  # A column that holds a step's whole `info`, as `pack_info` gives it.
ARRAY = "<array>"
MOST_REWARDS_CHECKED = 10_000  # Different values. A dense reward would be checked for ever.
BATCHES_PER_CHECK = 16  # The first so many are all checked.
STEPS_TO_JUDGE = 100  # That missed their goal, of which one must have earned less for that.


class Steps(NamedTuple):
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

    def outcomes(self, steps: Steps, goals: Nest) -> tuple[np.ndarray, np.ndarray]:
        """Each step's reward with the new goal, and whether it would have ended the episode."""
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

    def _check_rewards(self, steps: Steps, infos: np.ndarray) -> None:
        """Recompute the stored rewards now and then, and whenever one has a new value."""
        self._batches += 1
        is_due = self._batches < BATCHES_PER_CHECK or self._batches % BATCHES_PER_CHECK == 0
        has_room = len(self._checked_rewards) < MOST_REWARDS_CHECKED
        stored = set(steps.reward.tolist()) if has_room else set()
        if is_due or not stored <= self._checked_rewards:
            goals = steps.real_goals()
            _require_same_rewards(self._reward(steps.achieved, goals, infos), steps.reward)
            self._checked_rewards |= stored

    def _check_that_goals_pay(self, steps: Steps, infos: np.ndarray) -> None:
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
    """Calls one of those functions for a batch of steps, even if it takes only one."""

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

    def _is_right(self, values: np.ndarray, achieved: Nest, desired: Nest, infos: Any) -> bool:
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


def _infos(steps: Steps) -> np.ndarray:
    """As Stable-Baselines3 passes them: an array with a dict for each step."""
    infos = np.empty(len(steps.reward), object)
    if INFO in steps.columns:
        infos[:] = [unpack_info(packed) for packed in steps.columns[INFO]]
    elif steps.columns:
        infos[:] = [take(steps.columns, i) for i in range(len(infos))]
    else:
        infos.fill({})
    return infos


def info_entry(key: Any, value: Any) -> str:
    """Return one entry of an info as JSON, or "" if it holds more than numbers and text."""

    def as_json(array: Any) -> Any:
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
