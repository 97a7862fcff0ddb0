"""What the temporal-difference rules share: looking up what the next state is worth."""

import torch
from torch import Tensor

from ..inputs import Transitions
from .base import Rule
from .q_function import QFunction


class TDRule(Rule):
    """Moves the outputs for the action that was taken towards a bootstrapped target.

    With `double`, the online network chooses the next action (van Hasselt et al. 2016).
    """

    def __init__(self, double: bool = False) -> None:
        self.double_q = double

    def loss(
        self, online: QFunction, target: QFunction, batch: Transitions
    ) -> tuple[Tensor, Tensor]:
        """Return a loss and an error for each transition."""
        return self.loss_of(online.outputs(batch.obs), online, target, batch)

    def loss_of(
        self, outputs: Tensor, online: QFunction, target: QFunction, batch: Transitions
    ) -> tuple[Tensor, Tensor]:
        """Return the same, given the online network's outputs for `batch.obs`."""
        taken = online.head.value_of(outputs, batch.action)
        with torch.no_grad():
            # The target's pass comes last, since another thread may be working on it meanwhile.
            judged = online(batch.next_obs) if self.double_q else None
            next_outputs = target.outputs(batch.next_obs)
            next_values = target.values(next_outputs) if judged is None else judged
            best = target.head.greedy(next_values, batch.next_legal)
        return self.td_loss(online, taken, target.head.value_of(next_outputs, best), batch)

    def td_loss(
        self, online: QFunction, taken: Tensor, following: Tensor, batch: Transitions
    ) -> tuple[Tensor, Tensor]:
        """Compare the outputs for the action taken with those for the action that follows."""
        raise NotImplementedError
