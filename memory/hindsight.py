"""Hindsight experience replay (Andrychowicz et al. 2017), with its "future" strategy."""

from collections.abc import Callable
from typing import Any

from . import checks
from .batch import Batch
from .goals import Goals
from .inside import contents_of
from .relabelling import sample_relabelled
from .replay import ReplayMemory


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
        return sample_relabelled(
            contents_of(self.memory), self.memory, self._goals, self.share, n, beta
        )

    def state_dict(self) -> dict[str, Any]:
        """What it has found out about the env."""
        return {"ends_at_goal": self._goals.ends_at_goal}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`."""
        self._goals.ends_at_goal = state["ends_at_goal"]
