"""QR-DQN (Dabney et al. 2018, "Distributional reinforcement learning with quantile regression")."""

import torch
from torch import Tensor

from ..inputs import Transitions
from ..networks.implicit import even_levels
from .base import Rule
from .bootstrap import next_outputs, of_action
from .mean import huber_loss
from .q_function import QFunction


class Quantile(Rule):
    """Learns quantiles of the return: evenly spaced ones (Algorithm 1), or IQN's random ones."""

    def __init__(self, double: bool = False, threshold: float = 1.0) -> None:
        self.double_q = double
        self.threshold = threshold

    def loss(
        self, online: QFunction, target: QFunction, batch: Transitions
    ) -> tuple[Tensor, Tensor]:
        """The error is the loss itself."""
        quantiles = of_action(online.outputs(batch.obs), batch.action)
        next_quantiles = next_outputs(online, target, batch, self.double_q)
        goals = batch.reward[:, None] + batch.discount[:, None] * next_quantiles
        losses = quantile_loss(quantiles, goals, self.threshold, online.levels)
        return losses, losses.detach()


def quantile_loss(
    quantiles: Tensor, goals: Tensor, threshold: float = 1.0, levels: Tensor | None = None
) -> Tensor:
    """Equation 10, summed over the quantiles and averaged over the goals: both are (rows, atoms).

    With a threshold of 0 it is the pure quantile loss, whose minimum is the true quantiles.
    """
    if levels is None:
        levels = even_levels(quantiles.shape[1], quantiles.device)
    quantile, goal = torch.broadcast_tensors(quantiles[:, :, None], goals[:, None, :])
    size = huber_loss(quantile, goal, threshold) if threshold else (goal - quantile).abs()
    weight = torch.where(goal < quantile, 1 - levels[:, :, None], levels[:, :, None])
    return (weight * size).mean(dim=2).sum(dim=1)
