"""Rules that learn the return's distribution: C51, QR-DQN and IQN."""

import torch
from torch import Tensor

from ..inputs import Transitions
from ..networks.layers import even_levels
from .bootstrap import TDRule
from .mean import huber_loss
from .q_function import QFunction

LARGEST_PRIORITY = 100.0  # dqn_zoo's cap on a cross-entropy that is used as a priority.
WHOLE = 2.0**60  # A probability of 1, as a whole number.


class Categorical(TDRule):
    """Learns the probability of each of some fixed returns (Bellemare et al. 2017, Algorithm 1)."""

    def td_loss(
        self, online: QFunction, taken: Tensor, following: Tensor, batch: Transitions
    ) -> tuple[Tensor, Tensor]:
        """Return the cross-entropy, which is also the error."""
        moved_atoms = batch.reward[:, None] + batch.discount[:, None] * online.atoms
        losses = cross_entropy(taken, project(moved_atoms, following.softmax(dim=1), online.atoms))
        return losses, losses.detach().clamp(max=LARGEST_PRIORITY)


def project(points: Tensor, probabilities: Tensor, atoms: Tensor) -> Tensor:
    """Share the probability at each point between its two nearest atoms (equation 7).

    `points`, `probabilities` and the result have shape (rows, atoms). The shares are added up as
    whole numbers, because a GPU adds them in another order each time, and floats would show it.
    """
    last = len(atoms) - 1
    position = ((points - atoms[0]) / (atoms[-1] - atoms[0]) * last).clamp(0, last)
    below = position.long().clamp(0, last - 1)
    past = position - below
    shares = torch.cat([probabilities * (1 - past), probabilities * past], dim=1)
    places = torch.cat([below, below + 1], dim=1)
    sums = torch.zeros_like(below).scatter_add_(1, places, (shares * WHOLE).long())
    # A NaN has no whole number, and must still reach the loss.
    return sums.to(shares.dtype) / WHOLE + 0 * shares.sum(dim=1, keepdim=True)


def cross_entropy(logits: Tensor, td_target: Tensor) -> Tensor:
    """Return each row's loss, from its logits and the probabilities that they should give."""
    return -(td_target * logits.log_softmax(dim=1)).sum(dim=1)


class Quantile(TDRule):
    """Learns even quantiles of the return (QR-DQN), or random ones (IQN; Dabney et al. 2018)."""

    def __init__(
        self, double: bool = False, threshold: float = 1.0, absolute_errors: bool = False
    ) -> None:
        super().__init__(double)
        self.absolute_errors = absolute_errors
        self.threshold = threshold

    def td_loss(
        self, online: QFunction, taken: Tensor, following: Tensor, batch: Transitions
    ) -> tuple[Tensor, Tensor]:
        """Return the quantile loss, and as the error either that or the TD errors' size."""
        td_targets = batch.reward[:, None] + batch.discount[:, None] * following
        losses = quantile_loss(taken, td_targets, self.threshold, online.levels)
        if self.absolute_errors:
            errors = td_targets[:, None, :] - taken.detach()[:, :, None]
            return losses, errors.abs().mean(dim=2).sum(dim=1)
        return losses, losses.detach()


def quantile_loss(
    quantiles: Tensor, td_targets: Tensor, threshold: float = 1.0, levels: Tensor | None = None
) -> Tensor:
    """Return equation 10, summed over quantiles and averaged over targets, both (rows, atoms).

    With a threshold of 0 it is the pure quantile loss, whose minimum is the true quantiles.
    """
    if levels is None:
        levels = even_levels(quantiles.shape[1], quantiles.device)
    quantile, td_target = torch.broadcast_tensors(quantiles[:, :, None], td_targets[:, None, :])
    size = huber_loss(quantile, td_target, threshold) if threshold else (td_target - quantile).abs()
    weight = torch.where(td_target < quantile, 1 - levels[:, :, None], levels[:, :, None])
    return (weight * size).mean(dim=2).sum(dim=1)
