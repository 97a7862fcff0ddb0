"""The interface of a learning rule."""

from typing import Any, Self

from torch import Tensor, nn

from ..inputs import Transitions
from .q_function import QFunction


class Rule(nn.Module):
    """A learning rule. Subclass it, write `loss`, and give an instance to `DQN` or `train`.

    A rule is a torch module that needs no call of `super().__init__()`. Its parameters are trained
    with the network's. A checkpoint holds them and whatever `state_dict` returns, which by default
    includes the rule's buffers.

    Examples:
        >>> class Squared(Rule):
        ...     def loss(self, online, target, batch):
        ...         chosen = online(batch.obs).gather(1, batch.action[:, None])[:, 0]
        ...         goal = batch.reward + batch.discount * target(batch.next_obs).amax(1)
        ...         return (goal - chosen) ** 2, goal - chosen
    """

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        rule = super().__new__(cls)
        nn.Module.__init__(rule)
        if cls.__hash__ is None:  # A dataclass gives up its hash, and torch needs one.
            cls.__hash__ = object.__hash__
        # A run's config names the rule with these, so that the run can make it again.
        vars(rule)["made_with"] = (arguments, options)
        return rule

    def loss(
        self, online: QFunction, target: QFunction, batch: Transitions
    ) -> tuple[Tensor, Tensor]:
        """Return a loss and an error for each transition, both of shape (rows,).

        The agent multiplies the losses by the importance weights, and takes a gradient step on
        their mean. The size of each error becomes the priority of its transition.

        Args:
            online: The network that learns. `online(obs)` gives Q-values of shape (rows, actions).
            target: The target network, which is called in the same way and takes no gradient.
            batch: Tensors on the agent's device. `batch.action` counts from 0.
        """
        raise NotImplementedError(f"{type(self).__name__} must define loss(online, target, batch)")


def check_loss(rule: Rule, result: Any, rows: int) -> tuple[Tensor, Tensor]:
    """Refuse a rule's result if it would be broadcast against the weights, or teach nothing."""
    name = f"{type(rule).__name__}.loss"
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if not (is_pair and all(isinstance(part, Tensor) for part in result)):
        raise TypeError(f"{name} must return two tensors: a loss and an error for each row")
    losses, errors = result
    if losses.shape != (rows,) or errors.shape != (rows,):
        raise ValueError(
            f"{name} returned shapes {tuple(losses.shape)} and {tuple(errors.shape)}. Return a "
            f"loss and an error for each row, both of shape ({rows},): the agent takes the mean."
        )
    if not losses.requires_grad:
        raise ValueError(
            f"the loss from {name} has no gradient. Compute it from online(...), outside "
            "torch.no_grad(), and leave at least one layer unfrozen."
        )
    return losses, errors
