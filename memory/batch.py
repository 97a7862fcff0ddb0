"""The `Batch` of transitions that a memory returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from .nest import Nest, map_leaves
from .rows import NONE

if TYPE_CHECKING:
    import torch


@dataclass(slots=True, eq=False, repr=False)
class Batch:
    """The transitions that a memory returns, one in each row of every array. You own the arrays.

    The learning target is `reward + discount * value(next_obs)`. A row spans a window of up to
    `n_step` steps: `obs`, `action` and `extras` belong to its first step, and `next_obs`,
    `next_extras` and the two flags to its last. A batch can be indexed like an array.

    Attributes:
        obs: Observations of shape (rows, ...), or a dict or tuple of such arrays.
        action: Actions of shape (rows, ...).
        reward: The discounted sum over the window, as float32 of shape (rows,).
        next_obs: The observations at the windows' ends, in the same form as `obs`.
        discount: gamma to the power of the window's steps, or 0 if it ends in termination.
        weight: Importance weights, of which the largest is 1. In a uniform memory, all are 1.
        key: Integers that name the rows for `update_priorities`. Keys are never reused.
        terminated: Whether the window ends its episode by the env's rules.
        truncated: Whether the window ends at a time limit.
        extras: Further columns by name.
        next_extras: Further columns that describe `next_obs`.
        mask: In a batch of sequences, which of the (rows, steps) are real. Otherwise None.

    Examples:
        >>> from relive.memory import ReplayMemory
        >>> memory = ReplayMemory(100)
        >>> memory.add(np.float32([0, 0]), 1, 0.5, np.float32([0, 1]))
        >>> batch = memory.sample(32)
        >>> Batch.join([batch[:8], batch[batch.reward > 0]])
        Batch(40 transitions, obs=float32[2], action=int64[])
    """

    obs: Nest
    action: Nest
    reward: Any
    next_obs: Nest
    discount: Any
    weight: Any
    key: Any
    terminated: Any
    truncated: Any
    extras: dict[str, Nest]
    next_extras: dict[str, Nest]
    mask: Any = None

    def __len__(self) -> int:
        return len(self.key)

    def __repr__(self) -> str:
        """Show the dtype and shape of one row of each column, and not its thousands of values."""
        kinds = self.map(kind_of_rows)
        names = [name for name in ("obs", "action", "extras") if getattr(kinds, name)]
        columns = "".join(f", {name}={getattr(kinds, name)}" for name in names).replace("'", "")
        rows = "transitions" if self.mask is None else f"sequences of {self.mask.shape[-1]} steps"
        return f"Batch({len(self) if np.ndim(self.key) else 1} {rows}{columns})"

    def __getitem__(self, rows: Any) -> "Batch":
        """Return some rows, chosen as in an array: `batch[:8]`, `batch[batch.reward > 0]`."""
        return self.map(lambda array: array[rows])

    @staticmethod
    def join(batches: "Sequence[Batch]") -> "Batch":
        """Concatenate batches that have the same columns, in order."""
        kinds = [batch.map(kind_of_rows) for batch in batches]
        if not kinds:
            raise ValueError("there must be at least one batch to join")
        for name in Batch.__slots__:
            first, *others = (getattr(kind, name) for kind in kinds)
            for other in others:
                if other != first:
                    raise ValueError(f"cannot join batches whose {name} is {first} and {other}")
        columns = ([getattr(batch, name) for batch in batches] for name in Batch.__slots__)
        return Batch(*[map_leaves(_joined, *column) for column in columns])

    def map(self, function: Callable[[Any], Any]) -> "Batch":
        """Return a batch with `function` applied to every array, such as `np.copy`."""
        return Batch(*[map_leaves(function, getattr(self, name)) for name in self.__slots__])

    def to(self, device: "torch.device | str") -> "Batch":
        """Return the same batch as torch tensors on `device`, with the same dtypes."""
        import torch

        return self.map(lambda array: torch.as_tensor(array, device=device))


def as_sequences(steps: Batch, mask: np.ndarray) -> Batch:
    """Spread the rows of `steps`, in order, over a mask of (sequences, steps). Pad with zeros."""

    def padded(real: np.ndarray) -> np.ndarray:
        array = np.zeros(mask.shape + real.shape[1:], real.dtype)
        array[mask] = real
        return array

    batch = steps.map(padded)
    batch.key[~mask] = NONE
    batch.mask = mask
    return batch


def kind_of_rows(array: Any) -> str:
    """Describe the dtype and shape of one row, such as "uint8[4, 84, 84]"."""
    return f"{array.dtype}{list(array.shape[1:])}"


def _joined(*arrays: Any) -> Any:
    if isinstance(arrays[0], np.ndarray):
        return np.concatenate(arrays)
    import torch

    return torch.cat(arrays)
