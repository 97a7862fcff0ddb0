"""Q-learning of the mean return (Mnih et al. 2015, "Human-level control through deep RL")."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..inputs import Transitions
from .base import Rule
from .bootstrap import next_outputs, of_action
from .q_function import QFunction


class Mean(Rule):
    """Moves Q(obs, action) towards reward + discount * Q(next_obs, best action)."""

    def __init__(self, double: bool = False, shape: str = "huber", threshold: float = 1.0) -> None:
        self.double_q = double
        self.shape = shape
        self.threshold = threshold

    def loss(
        self, online: QFunction, target: QFunction, batch: Transitions
    ) -> tuple[Tensor, Tensor]:
        """The error is the temporal-difference error."""
        value = of_action(online(batch.obs), batch.action)
        next_value = next_outputs(online, target, batch, self.double_q)
        goal = batch.reward + batch.discount * next_value
        if self.shape == "huber":
            losses = huber_loss(value, goal, self.threshold)
        elif self.shape == "squared":
            losses = squared_loss(value, goal)
        else:
            losses = clipped_loss(value, goal, batch.weight, self.threshold)
        return losses, goal - value.detach()


def huber_loss(value: Tensor, goal: Tensor, threshold: float = 1.0) -> Tensor:
    """Its gradient is the error, clipped to the threshold."""
    return F.huber_loss(value, goal, reduction="none", delta=threshold)


def squared_loss(value: Tensor, goal: Tensor) -> Tensor:
    """It has no factor of a half, as in Dopamine (Castro et al. 2018) and CleanRL."""
    return F.mse_loss(value, goal, reduction="none")


def clipped_loss(value: Tensor, goal: Tensor, weight: Tensor, threshold: float = 1.0) -> Tensor:
    """Once it is multiplied by `weight`, its gradient is clip(weight * error).

    This is the loss of dqn_zoo's prioritized agent (Quan and Ostrovski 2020).
    """
    error = (value - goal).abs()
    quadratic = torch.minimum(error, threshold / weight)
    return quadratic * (error - quadratic / 2)
