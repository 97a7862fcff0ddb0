"""Hindsight experience replay (Andrychowicz et al. 2017), with its "future" strategy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from . import checks
from .batch import Batch
from .contents import Futures
from .goals import ACHIEVED, DESIRED, Goals
from .inside import contents_of
from .nest import Nest, map_leaves, take
from .replay import ReplayMemory


class Hindsight:
    """Samples a memory as if the agent had wanted what it went on to achieve.

    Observations must be dicts with an `achieved_goal` and a `desired_goal`. Nothing is stored
    twice, and the memory's own rows stay as they are.

    >>> memory = ReplayMemory(10, seed=0)
    >>> start, end = ({"achieved_goal": place, "desired_goal": 9} for place in (0, 1))
    >>> memory.add(start, 0, -1.0, end)
    >>> reward = lambda achieved, desired, info: (achieved == desired) - 1.0
    >>> batch = Hindsight(memory, reward, share=1).sample(1)
    >>> batch.obs["desired_goal"].tolist(), batch.reward.tolist(), batch.terminated.tolist()
    ([1], [0.0], [True])

    Args:
        compute_reward: The env's function of (achieved goal, desired goal, info). It is given a
            batch if it takes one, and else one step at a time. `info` holds a step's extras.
        compute_terminated: The same for whether a goal ends the episode. Without it, reaching a
            goal does, until a sampled step has reached its own and gone on.
        share: The chance that a row gets a new goal. 0.8 is the paper's four for each real one.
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
        """As `memory.sample`. Give the batch's keys to `memory.update_priorities` as usual."""
        memory = self.memory
        contents = contents_of(memory)
        batch, futures = contents.sample_futures(n, beta, memory.n_step, memory.gamma, self.share)
        self._goals.require_parts(batch.obs)
        if len(futures.rows):
            self._relabel(batch, futures)
        return batch

    def _relabel(self, batch: Batch, futures: Futures) -> None:
        rows, steps, mask, later_obs = futures
        gamma = self.memory.gamma
        goals = later_obs[ACHIEVED]
        rewards = np.zeros(mask.shape)
        ends = np.zeros(mask.shape, bool)
        rewards[mask], ends[mask] = self._goals.outcomes(steps, take(goals, mask.nonzero()[0]))

        # A window stops at the first step that ends the episode under its new goal.
        counts = mask & (ends.cumsum(axis=1) == ends)
        length = counts.sum(axis=1)
        last = mask.sum(axis=1).cumsum() - mask.sum(axis=1) + length - 1
        terminated = ends.any(axis=1)

        batch.reward[rows] = (rewards * counts) @ gamma ** np.arange(mask.shape[1])
        batch.discount[rows] = np.where(terminated, 0, gamma**length)
        batch.terminated[rows] = terminated
        # An episode that ended at its real goal was, for another goal, only cut short.
        batch.truncated[rows] = steps.truncated[last] | (steps.terminated[last] & ~terminated)
        _put(batch.next_obs, rows, take(steps.next_obs, last))
        _put(batch.next_extras, rows, take(steps.next_extras, last))
        _put(batch.obs[DESIRED], rows, goals)
        _put(batch.next_obs[DESIRED], rows, goals)

    def state_dict(self) -> dict[str, Any]:
        """What it has found out about the env."""
        return {"ends_at_goal": self._goals.ends_at_goal}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`."""
        self._goals.ends_at_goal = state["ends_at_goal"]


def _put(nest: Nest, rows: np.ndarray, values: Nest) -> None:
    map_leaves(lambda leaf, value: leaf.__setitem__(rows, value), nest, values)
