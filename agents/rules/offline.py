"""Rules for logged data: conservative Q-learning and behaviour cloning."""

from torch import Tensor

from ..inputs import Transitions
from .base import Rule
from .bootstrap import TDRule
from .q_function import QFunction


class Conservative(Rule):
    """Adds a penalty on actions that the data did not take (Kumar et al. 2020, equation 4)."""

    def __init__(self, rule: TDRule, weight: float = 1.0) -> None:
        self.rule = rule
        self.weight = weight

    def loss(
        self, online: QFunction, target: QFunction, batch: Transitions
    ) -> tuple[Tensor, Tensor]:
        """Return the other rule's loss with the penalty, and its error."""
        outputs = online.outputs(batch.obs)
        values = online.values(outputs)
        losses, errors = self.rule.loss_of(outputs, online, target, batch)
        penalties = online.head.soft_maximum(values) - online.head.value_of(values, batch.action)
        return losses + self.weight * penalties, errors


class Cloning(Rule):
    """Learns to take the logged actions (Pomerleau 1988). The outputs become their logits."""

    def loss(
        self, online: QFunction, target: QFunction, batch: Transitions
    ) -> tuple[Tensor, Tensor]:
        """Return the cross-entropy, which is also the error."""
        losses = -online.head.value_of(online.head.log_policy(online(batch.obs)), batch.action)
        return losses, losses.detach()
