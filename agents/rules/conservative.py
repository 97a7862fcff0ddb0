"""Conservative Q-learning (Kumar et al. 2020), for learning from logged data."""

from torch import Tensor

from ..inputs import Transitions
from .base import Rule
from .bootstrap import of_action
from .q_function import QFunction


class Conservative(Rule):
    """Another rule, and a penalty on the values of actions that the data did not take (eq. 4)."""

    def __init__(self, rule: Rule, weight: float = 1.0) -> None:
        self.rule = rule
        self.weight = weight

    def loss(
        self, online: QFunction, target: QFunction, batch: Transitions
    ) -> tuple[Tensor, Tensor]:
        """The error is that of the other rule."""
        values = online.values(online.keep(batch.obs))
        losses, errors = self.rule.loss(online, target, batch)
        penalties = values.logsumexp(dim=1) - of_action(values, batch.action)
        return losses + self.weight * penalties, errors
