"""The rule of a loaded agent whose own rule was not given again."""

import warnings

from torch import Tensor

from ..inputs import Transitions
from .base import Rule
from .q_function import QFunction


class StandIn(Rule):
    """Learns by the built-in rule, and says so."""

    def __init__(self, built_in: Rule) -> None:
        self.built_in = built_in

    def loss(
        self, online: QFunction, target: QFunction, batch: Transitions
    ) -> tuple[Tensor, Tensor]:
        """The built-in rule's loss, after a warning."""
        warnings.warn(
            "This model was trained with your own rule, and now learns by the built-in one. "
            "To keep yours, pass it as DQN.load(..., rule=MyRule()).",
            stacklevel=1,
        )
        return self.built_in.loss(online, target, batch)
