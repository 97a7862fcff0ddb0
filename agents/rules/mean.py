"""Q-learning of the mean return (Mnih et al. 2015, "Human-level control through deep RL")."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..inputs import Transitions
from .bootstrap import TDRule
from .q_function import QFunction


class Mean(TDRule):
    """Moves Q(obs, action) towards reward + discount * Q(next_obs, best action)."""

    def __init__(
        self, double: bool = False, shape: str = "squared", threshold: float = 1.0
    ) -> None:
        super().__init__(double)
        self.shape = shape
        self.threshold = threshold

    def td_loss(
        self, online: QFunction, taken: Tensor, following: Tensor, batch: Transitions
    ) -> tuple[Tensor, Tensor]:
        """Return the loss, and the temporal-difference error."""
        td_target = batch.reward + batch.discount * following
        if self.shape == "huber":
            losses = huber_loss(taken, td_target, self.threshold)
        elif self.shape == "squared":
            losses = squared_loss(taken, td_target)
        else:
            losses = clipped_loss(taken, td_target, batch.weight, self.threshold)
        return losses, td_target - taken.detach()


class Ensemble(Mean):
    """Moves each member's Q-value towards the target of that member's own best action."""

    def loss_of(
        self, outputs: Tensor, online: QFunction, target: QFunction, batch: Transitions
    ) -> tuple[Tensor, Tensor]:
        """Return the members' mean squared error, and their mean absolute error."""
        head = online.head
        with torch.no_grad():
            next_values = target.outputs(batch.next_obs).movedim(-1, 0)
            judged = online.outputs(batch.next_obs).movedim(-1, 0) if self.double_q else next_values
            best = head.greedy(judged, batch.next_legal)
            following = head.joined(next_values.gather(-1, best[..., None])[..., 0].movedim(0, -1))
        td_targets = batch.reward[:, None] + batch.discount[:, None] * following
        errors = td_targets - head.value_of(outputs, batch.action)
        return (errors**2).mean(dim=1), errors.detach().abs().mean(dim=1)


def huber_loss(value: Tensor, td_target: Tensor, threshold: float = 1.0) -> Tensor:
    """Return the loss whose gradient is the error, clipped to the threshold."""
    return F.huber_loss(value, td_target, reduction="none", delta=threshold)


def squared_loss(value: Tensor, td_target: Tensor) -> Tensor:
    """Return the squared error.

    It has no factor of a half, as in Dopamine (Castro et al. 2018) and CleanRL.
    """
    return F.mse_loss(value, td_target, reduction="none")


def clipped_loss(
    value: Tensor, td_target: Tensor, weight: Tensor, threshold: float = 1.0
) -> Tensor:
    """Return dqn_zoo's clipped loss.

    Once it is multiplied by `weight`, its gradient is clip(weight * error).

    This is the loss of dqn_zoo's prioritized agent (Quan and Ostrovski 2020).
    """
    error = (value - td_target).abs()
    quadratic = torch.minimum(error, threshold / weight)
    return quadratic * (error - quadratic / 2)
