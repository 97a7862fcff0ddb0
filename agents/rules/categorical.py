"""C51 (Bellemare et al. 2017, "A distributional perspective on reinforcement learning")."""

import torch
from torch import Tensor

from ..inputs import Transitions
from .base import Rule
from .bootstrap import next_outputs, of_action
from .q_function import QFunction

LARGEST_PRIORITY = 100.0  # dqn_zoo's cap on a cross-entropy that is used as a priority.
WHOLE = 2.0**60  # A probability of 1, as a whole number.


class Categorical(Rule):
    """Learns the probability of each of some fixed returns, the atoms (Algorithm 1)."""

    def __init__(self, double: bool = False) -> None:
        self.double_q = double

    def loss(
        self, online: QFunction, target: QFunction, batch: Transitions
    ) -> tuple[Tensor, Tensor]:
        """The error is the loss itself."""
        logits = of_action(online.outputs(batch.obs), batch.action)
        next_probabilities = next_outputs(online, target, batch, self.double_q).softmax(dim=1)
        moved_atoms = batch.reward[:, None] + batch.discount[:, None] * online.atoms
        goal = project(moved_atoms, next_probabilities, online.atoms)
        losses = cross_entropy(logits, goal)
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


def cross_entropy(logits: Tensor, goal: Tensor) -> Tensor:
    """From logits and the probabilities that they should give, to a loss for each row."""
    return -(goal * logits.log_softmax(dim=1)).sum(dim=1)
