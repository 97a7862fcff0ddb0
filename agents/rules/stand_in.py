"""The rule of a loaded agent whose own rule was not given again."""

from torch import Tensor

from ..inputs import Transitions
from .base import Rule
from .q_function import QFunction


class StandIn(Rule):
    """Refuses to learn, because any other rule would undo what the user's has taught."""

    def loss(
        self, online: QFunction, target: QFunction, batch: Transitions
    ) -> tuple[Tensor, Tensor]:
        """Raise an error that says how to pass the rule."""
        raise ValueError(
            "this model was trained with your own rule. To learn more, pass it again, as in "
            "DQN.load(..., rule=MyRule())."
        )
