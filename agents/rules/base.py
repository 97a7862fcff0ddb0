"""The interface of a learning rule, and the checks on a user's own."""

from typing import Any, Self

from torch import Tensor, nn

from ...memory.nest import Nest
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

    takes_parts = False  # Whether it can learn with a head for each part of an action.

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


def is_built_in(rule: Rule) -> bool:
    """Return whether the rule is one of Relive's own."""
    return type(rule).__module__.startswith(__package__)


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


# The value of an illegal action. It is finite, so that a probability of 0 times it is 0.
ILLEGAL = -1e30
LARGEST_ERROR = 1e20


def masked_loss(rule: Rule, online: QFunction, target: QFunction, batch: Transitions) -> Any:
    """Call a rule so that no maximum over the next state's values can pick an illegal action.

    Where hiding those actions is not enough, the rule is refused unless it has read the mask.
    """
    if batch.next_legal is None or is_built_in(rule):
        return rule.loss(online, target, batch)
    watched = _WatchedBatch(*batch)
    networks: list[Any] = [_Masked(online, batch), _Masked(target, batch)]
    result = rule.loss(networks[0], networks[1], watched)
    has_read_mask = vars(batch.next_legal).pop("was_read", False)
    is_unaware = not has_read_mask and any(network.has_shown_illegal for network in networks)
    errors = result[-1] if isinstance(result, tuple | list) and result else None
    if is_unaware or (isinstance(errors, Tensor) and (errors.abs() > LARGEST_ERROR).any()):
        raise ValueError(
            f"{type(rule).__name__}.loss would learn from actions that are illegal in the next "
            "state. Take its maximum or mean only over those that batch.next_legal marks."
        )
    return result


class _WatchedBatch(Transitions):
    """Leaves a mark on the mask when it is read, which also outlives `_replace`."""

    @property
    def next_legal(self) -> Any:
        legal = super().next_legal
        if legal is not None:
            legal.was_read = True
        return legal


class _Masked:
    """A `QFunction` whose values for `batch.next_obs` are `ILLEGAL` where the mask says so."""

    def __init__(self, inner: QFunction, batch: Transitions) -> None:
        self.has_shown_illegal = False
        self._inner = inner
        self._batch = batch

    def __call__(self, obs: Nest) -> Tensor:
        if obs is self._batch.next_obs:
            return self._inner(obs).masked_fill(~self._batch.next_legal, ILLEGAL)
        return self._inner.values(self.outputs(obs))

    def outputs(self, obs: Nest) -> Tensor:
        self.has_shown_illegal |= obs is not self._batch.obs
        return self._inner.outputs(obs)

    def __getattr__(self, name: str) -> Any:
        self.has_shown_illegal |= name == "network"
        return getattr(self._inner, name)
