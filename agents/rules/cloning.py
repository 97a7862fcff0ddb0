"""Behaviour cloning (Pomerleau 1988): learning to take the logged actions, whatever they earned."""

from torch import Tensor
from torch.nn import functional as F

from ..inputs import Transitions
from .base import Rule
from .q_function import QFunction


class Cloning(Rule):
    """The network's outputs become the logits of the logged action, and are no longer values."""

    def loss(
        self, online: QFunction, target: QFunction, batch: Transitions
    ) -> tuple[Tensor, Tensor]:
        """The error is the loss itself."""
        losses = F.cross_entropy(online(batch.obs), batch.action, reduction="none")
        return losses, losses.detach()
