"""Noticing, in a few microseconds, that anything about some torch modules has changed."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in HOOKS]
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
BOOKKEEPING = {*vars(nn.Module()), "shortcut"}  # Attributes that say nothing about a layer.

_requires_grad = operator.attrgetter("requires_grad")


class Verdict:
    """Remembers the verdict of a slow examination for as long as its modules stay the same."""

    def __init__(self, watches_gradients: bool = False) -> None:
        self._watches_gradients = watches_gradients
        self._snapshot: Snapshot | None = None
        self._objection = ""

    def __reduce__(self) -> Any:
        """Start a copy afresh, since a copy of an agent has other modules."""
        return Verdict, (self._watches_gradients,)

    def objection(self, examine: Callable[..., str], subject: Any, *modules: nn.Module) -> str:
        """Return what `examine(subject)` says.

        It is asked again only after a change to `modules`.
        """
        if self._snapshot is None or not self._snapshot.matches(modules):
            self._objection = examine(subject)
            self._snapshot = Snapshot(modules, self._watches_gradients)
        return self._objection


class Snapshot:
    """The layers, attributes, hooks and parameters of some modules.

    It is compared at every step, so each comparison is a loop that Python runs in C.
    """

    def __init__(self, roots: tuple[nn.Module, ...], watches_gradients: bool) -> None:
        self._roots = roots
        self._layers = [layer for root in roots for layer in root.modules()]
        self._types = list(map(type, self._layers))
        self._parameters = [parameter for root in roots for parameter in root.parameters()]
        self._places = self._current_places()
        # While the old values are held, no new tensor can come to lie at their address.
        self._held = [parameter.detach() for parameter in self._parameters]
        self._learning = self._parameters if watches_gradients else []
        self._were_learning = list(map(_requires_grad, self._learning))
        # A module keeps its attributes, children, parameters and buffers in four tables.
        self._tables: list[Any] = [
            table
            for layer in self._layers
            for table in (vars(layer), layer._modules, layer._parameters, layer._buffers)
            if isinstance(table, dict)  # A TorchScript module has tables of its own kind.
        ]
        self._sizes = list(map(len, self._tables))
        entries = [
            (table, key) for table in self._tables for key in table if key not in BOOKKEEPING
        ]
        self._homes = [table for table, _ in entries]
        self._keys = [key for _, key in entries]
        self._values = [table[key] for table, key in entries]
        self._hooks = self._count_hooks()
        self._next_hook = RemovableHandle.next_id

    def matches(self, roots: tuple[nn.Module, ...]) -> bool:
        """Return whether these are the same modules, with nothing replaced or added."""
        return (
            roots == self._roots
            and self._has_same_tables()
            and self._has_same_hooks()
            and list(map(type, self._layers)) == self._types
            and self._current_places() == self._places
            and list(map(_requires_grad, self._learning)) == self._were_learning
        )

    def _current_places(self) -> list[Any]:
        tensors = self._parameters
        return [
            *map(Tensor.data_ptr, tensors),
            *map(Tensor.numel, tensors),
            *map(Tensor.stride, tensors),
        ]

    def _has_same_tables(self) -> bool:
        values = map(dict.get, self._homes, self._keys)
        has_same_sizes = list(map(len, self._tables)) == self._sizes
        return has_same_sizes and all(map(operator.is_, values, self._values))

    def _has_same_hooks(self) -> bool:
        # torch numbers all hooks in the process. If there is no new number, there is no new hook.
        if not self._hooks and RemovableHandle.next_id == self._next_hook:
            return True
        if self._count_hooks() != self._hooks:
            return False
        self._next_hook = RemovableHandle.next_id
        return True

    def _count_hooks(self) -> dict[int, int]:
        tables = [*GLOBAL_HOOKS]
        tables += [getattr(layer, name) for layer in self._layers for name in HOOKS]
        tables += [getattr(tensor, name) for tensor in self._learning for name in TENSOR_HOOKS]
        return {place: len(table) for place, table in enumerate(tables) if table}
