"""Asking an env what its steps would have earned under other goals."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from .batch import kind_of_rows
from .nest import Nest, map_leaves, take

ACHIEVED = "achieved_goal"
DESIRED = "desired_goal"
MOST_REWARDS_CHECKED = 10_000  # Different values. A dense reward would be checked for ever.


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
        self._check_new_rewards(steps, infos)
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

    def _check_new_rewards(self, steps: Steps, infos: np.ndarray) -> None:
        """A bonus for success may first be seen long after the first batch."""
        if len(self._checked_rewards) >= MOST_REWARDS_CHECKED:
            return
        stored = set(steps.reward.tolist())
        if not stored <= self._checked_rewards:
            computed = self._reward(steps.achieved, steps.real_goals(), infos)
            _require_same_rewards(computed, steps.reward)
            self._checked_rewards |= stored


class Batched:
    """Calls one of those functions for a batch of steps, even if it takes only one."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        if not callable(function):
            raise TypeError(f"{name} must be a function, not {function!r}")
        self._function = function
        self._name = name
        self._takes_batches = True

    def __call__(self, achieved: Nest, desired: Nest, infos: np.ndarray) -> np.ndarray:
        if self._takes_batches:
            with suppress(Exception):  # If it is a real fault, the calls below will meet it.
                values = np.asarray(self._function(achieved, desired, infos), float)
                if values.shape == infos.shape:
                    return values
            self._takes_batches = False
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
    if steps.columns:
        infos[:] = [take(steps.columns, i) for i in range(len(infos))]
    else:
        infos.fill({})
    return infos


def _require_same_rewards(computed: np.ndarray, stored: np.ndarray) -> None:
    wrong = np.flatnonzero(~np.isclose(computed, stored, rtol=1e-4, atol=1e-5))
    if len(wrong):
        raise ValueError(
            f"a step was stored with the reward {stored[wrong[0]]:g}, but compute_reward gives "
            f"{computed[wrong[0]]:g} for its own goal, so relabelled rewards would not match real "
            "ones. Let step return what compute_reward gives, and do not clip, scale or wrap it."
        )
