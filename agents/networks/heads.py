"""Heads, which say what a network's outputs mean."""

import numpy as np
import torch
from torch import Tensor, nn

from ..actions import Actions


class Head(nn.Module):
    """Has a value for each action or, with `atoms`, a distribution or an ensemble's values.

    Rules ask their head for an action's value and for the best action, so that they need not know
    how the outputs are laid out.

    Attributes:
        shape: That of one row's outputs: (actions,) or (actions, atoms).
        size: The number of outputs of the last layer.
    """

    smoothing: Tensor

    def __init__(self, actions: Actions, atoms: int = 0) -> None:
        super().__init__()
        self.atoms = atoms or 1
        self.shape = (*actions.shape, atoms) if atoms else actions.shape
        self.size = sum(actions.head_sizes) * self.atoms
        self.register_buffer("smoothing", torch.from_numpy(actions.smoothing), persistent=False)

    def outputs(self, advantage: Tensor, value: Tensor | None) -> Tensor:
        """Arrange the last layer's outputs, and join a dueling pair (Wang et al. 2016)."""
        if len(self.shape) > 1:
            advantage = advantage.unflatten(1, self.shape)
            value = None if value is None else value[:, None]
        if value is not None:
            advantage = advantage + (value - advantage.mean(dim=1, keepdim=True))
        if len(self.smoothing):
            return (advantage.movedim(1, -1) @ self.smoothing.T).movedim(-1, 1)
        return advantage

    def arranged(self, flat: Tensor) -> Tensor:
        """Give finished outputs of shape (rows, size) the head's shape."""
        return flat.unflatten(1, self.shape)

    def value_of(self, outputs: Tensor, action: Tensor) -> Tensor:
        """Return each row's outputs for its action, of shape (rows,) or (rows, atoms)."""
        axis = action.ndim
        index = action.reshape(*action.shape, *[1] * (outputs.ndim - axis))
        index = index.expand(*action.shape, 1, *outputs.shape[axis + 1 :])
        return self.joined(outputs.gather(axis, index).squeeze(axis))

    def greedy(self, values: Tensor, legal: Tensor | None) -> Tensor:
        """Return each row's legal action with the highest Q-value."""
        return self.masked(values, legal).argmax(dim=-1)

    def log_policy(self, logits: Tensor, legal: Tensor | None = None) -> Tensor:
        """Return the log-probabilities of a softmax over the legal actions."""
        return self.masked(logits, legal).log_softmax(-1)

    def soft_maximum(self, values: Tensor) -> Tensor:
        """Return the log-sum-exp of each row's Q-values."""
        return self.joined(self.masked(values, None).logsumexp(dim=-1))

    def expectation(self, outputs: Tensor, policy: Tensor) -> Tensor:
        """Return the mean of each row's outputs under its probabilities for the actions."""
        weights = policy if outputs.ndim == policy.ndim else policy[..., None]
        return self.joined((weights * outputs).sum(dim=policy.ndim - 1))

    def masked(self, values: Tensor, legal: Tensor | None) -> Tensor:
        """Return the values, with -inf for whatever cannot be chosen."""
        return values if legal is None else values.masked_fill(~legal, -torch.inf)

    def joined(self, by_part: Tensor) -> Tensor:
        """Return a whole action's figure, from one for each of its parts."""
        return by_part


class PartsHead(Head):
    """Has values for each part of an action, whose mean is the action's (Seyde et al. 2022).

    Its shape is (parts, choices) or (parts, choices, atoms). A part with fewer choices than the
    others is padded with copies of its last.
    """

    exists: Tensor
    columns: Tensor
    part_of: Tensor
    averaging: Tensor
    smoothed: Tensor

    def __init__(self, actions: Actions, atoms: int = 0) -> None:
        super().__init__(actions, atoms)
        sizes = np.array(actions.head_sizes)
        part_of = np.repeat(np.arange(len(sizes)), sizes)
        tables = {
            "exists": actions.exists,
            "columns": actions.columns,
            "part_of": part_of,
            "averaging": np.float32((part_of == np.arange(len(sizes))[:, None]) / sizes[:, None]),
            "smoothed": actions.columns[actions.is_smoothed, : len(actions.smoothing)],
        }
        for name, table in tables.items():
            self.register_buffer(name, torch.tensor(table), persistent=False)

    def outputs(self, advantage: Tensor, value: Tensor | None) -> Tensor:
        flat = advantage.unflatten(1, (-1, self.atoms))
        if value is not None:
            flat = flat + (value[:, None] - (self.averaging @ flat)[:, self.part_of])
        if len(self.smoothing):
            smooth = self.smoothing @ flat[:, self.smoothed]
            flat = flat.index_copy(1, self.smoothed.flatten(), smooth.flatten(1, 2))
        return self.arranged(flat.flatten(1))

    def arranged(self, flat: Tensor) -> Tensor:
        return flat.unflatten(1, (-1, *self.shape[2:]))[:, self.columns]

    def masked(self, values: Tensor, legal: Tensor | None) -> Tensor:
        return super().masked(values, self.exists if legal is None else legal)

    def joined(self, by_part: Tensor) -> Tensor:
        return by_part.mean(dim=1)
