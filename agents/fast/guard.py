"""Noticing, in a few microseconds, that anything about some torch modules has changed."""

import operator
from collections.abc import Callable
from itertools import chain
from typing import Any

from torch import Tensor, nn

from .known import GLOBAL_HOOKS, HOOKS, TENSOR_HOOKS

_gradient_settings = operator.attrgetter("requires_grad", *TENSOR_HOOKS)


class Guard:
    """Remembers the verdict of a slow examination for as long as its modules stay the same."""

    def __init__(self, watches_gradients: bool = False) -> None:
        self._watches_gradients = watches_gradients
        self._snapshot: Snapshot | None = None
        self._objection = ""

    def __reduce__(self) -> Any:
        """A copy of an agent has other modules, so its guard starts afresh."""
        return Guard, (self._watches_gradients,)

    def objection(self, examine: Callable[..., str], subject: Any, *modules: nn.Module) -> str:
        """What `examine(subject)` says. It is asked again only after a change to `modules`."""
        if self._snapshot is None or not self._snapshot.matches(modules):
            self._objection = examine(subject)
            self._snapshot = Snapshot(modules, self._watches_gradients)
        return self._objection


class Snapshot:
    """The layers, attributes, hooks and parameters of some modules, held by identity.

    It is compared at every step, so each comparison is a loop that Python runs in C.
    """

    def __init__(self, roots: tuple[nn.Module, ...], watches_gradients: bool) -> None:
        self._roots = roots
        self._layers = [layer for root in roots for layer in root.modules()]
        self._types = list(map(type, self._layers))
        self._parameters = [parameter for root in roots for parameter in root.parameters()]
        self._places = [parameter.detach() for parameter in self._parameters]
        self._learning = self._parameters if watches_gradients else []
        self._gradient_settings = list(map(_gradient_settings, self._learning))

        tables: list[Any] = [*GLOBAL_HOOKS]
        for layer in self._layers:
            tables += [vars(layer), layer._modules, layer._parameters]
            tables += [getattr(layer, hooks) for hooks in HOOKS]
        for _, *hooks in self._gradient_settings:
            tables += [table for table in hooks if table is not None]
        self._empty = [table for table in tables if not table]
        self._filled = [table for table in tables if table]
        self._sizes = list(map(len, self._filled))
        self._entries = list(self._current_entries())

    def _current_entries(self) -> Any:
        return chain.from_iterable(map(dict.values, self._filled))

    def matches(self, roots: tuple[nn.Module, ...]) -> bool:
        """Whether these are the same modules, and nothing in them has been replaced or added."""
        return (
            all(map(operator.is_, roots, self._roots))
            and not any(self._empty)
            and list(map(len, self._filled)) == self._sizes
            and all(map(operator.is_, self._current_entries(), self._entries))
            and list(map(type, self._layers)) == self._types
            and all(map(Tensor.is_set_to, self._parameters, self._places))
            and list(map(_gradient_settings, self._learning)) == self._gradient_settings
        )
