"""Heads, which say what a network's outputs mean."""

import math

import torch
from torch import Tensor


class Head:
    """Has a value for each action or, with `atoms`, a distribution.

    Rules ask their head for an action's value and for the best action, so that they need not know
    how the outputs are laid out.

    Attributes:
        shape: That of one row's outputs: (actions,) or (actions, atoms).
        streams: The same outputs as (parts, choices, atoms), where a dueling network subtracts
            the mean over the choices, and adds a state value for each atom.
    """

    def __init__(self, actions: int, atoms: int = 0) -> None:
        self.shape = (actions, atoms) if atoms else (actions,)
        self.streams = (1, actions, atoms or 1)

    def __repr__(self) -> str:
        return f"{type(self).__name__}{self.shape}"

    @property
    def size(self) -> int:
        """The number of outputs."""
        return math.prod(self.shape)

    def outputs(self, advantage: Tensor, value: Tensor | None) -> Tensor:
        """Arrange the last layer's outputs, and join a dueling pair (Wang et al. 2016)."""
        if len(self.shape) > 1:
            advantage = advantage.unflatten(1, self.shape)
            value = None if value is None else value[:, None]
        if value is None:
            return advantage
        return advantage + (value - advantage.mean(dim=1, keepdim=True))

    def value_of(self, outputs: Tensor, action: Tensor) -> Tensor:
        """Return each row's outputs for its action, of shape (rows,) or (rows, atoms)."""
        index = action[:, None] if outputs.ndim == 2 else action[:, None, None]
        return outputs.gather(1, index.expand(-1, 1, *outputs.shape[2:])).squeeze(1)

    def greedy(self, values: Tensor, legal: Tensor | None) -> Tensor:
        """Return each row's legal action with the highest Q-value."""
        return (values if legal is None else values.masked_fill(~legal, -torch.inf)).argmax(dim=-1)

    def log_policy(self, logits: Tensor, legal: Tensor | None = None) -> Tensor:
        """Return the log-probabilities of a softmax over the legal actions."""
        return (logits if legal is None else logits.masked_fill(~legal, -torch.inf)).log_softmax(-1)

    def soft_maximum(self, values: Tensor) -> Tensor:
        """Return the log-sum-exp of each row's Q-values."""
        return values.logsumexp(dim=-1)

    def expectation(self, outputs: Tensor, policy: Tensor) -> Tensor:
        """Return the mean of each row's outputs under its probabilities for the actions."""
        return ((policy if outputs.ndim == 2 else policy[:, :, None]) * outputs).sum(dim=1)
