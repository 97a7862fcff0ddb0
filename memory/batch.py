"""What a memory returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .nest import Nest, map_leaves


@dataclass(slots=True, eq=False)
class Batch:
    """Transitions, one per row of every array. The caller owns the arrays.

    The learning target is `reward + discount * value(next_obs)`. A row spans a window of up to
    `n_step` steps: `obs`, `action` and `extras` belong to its first step, and `next_obs`,
    `next_extras` and the two flags to its last.
    """

    obs: Nest
    action: Nest
    reward: Any
    """The discounted sum over the window."""
    next_obs: Nest
    discount: Any
    """gamma ** steps in the window, or 0 if it ends in termination."""
    weight: Any
    """Importance weights, the largest being 1. All 1 in a uniform memory."""
    key: Any
    """Names each row for `update_priorities`. Keys are never reused."""
    terminated: Any
    truncated: Any
    extras: dict[str, Nest]
    next_extras: dict[str, Nest]
    mask: Any = None
    """In a batch of sequences, which steps are real. Otherwise None."""

    def __len__(self) -> int:
        return len(self.key)

    def map(self, function: Callable[[Any], Any]) -> "Batch":
        """A batch with `function` applied to every array, such as `lambda x: x[:8]`."""
        return Batch(*[map_leaves(function, getattr(self, name)) for name in self.__slots__])

    def to(self, device: Any) -> "Batch":
        """The same batch as torch tensors on `device`, with the same dtypes."""
        import torch

        return self.map(lambda array: torch.as_tensor(array, device=device))
