"""Keeping a user's rule from bootstrapping from illegal actions."""

from typing import Any

from torch import Tensor

from ...memory.nest import Nest
from ..inputs import Transitions
from .base import Rule
from .q_function import QFunction

# The value of an illegal action. It is finite, so that a probability of 0 times it is 0.
ILLEGAL = -1e30
LARGEST_ERROR = 1e20


def masked_loss(rule: Rule, online: QFunction, target: QFunction, batch: Transitions) -> Any:
    """Call a rule so that no maximum over the next state's values can pick an illegal action.

    Where hiding those actions is not enough, the rule is refused unless it has read the mask.
    """
    if batch.next_legal is None or type(rule).__module__.startswith(__package__):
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
