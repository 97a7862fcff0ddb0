"""Copying a user's network and rule, so that no two agents share a weight."""

import copy
from contextlib import suppress
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .snapshot import HOOKS


def own_copies(*modules: Any) -> tuple[Any, ...]:
    """Return deep copies on the CPU, which share a layer wherever the originals do.

    Hooks, and attributes that cannot be copied, such as an open file, stay the originals.
    """
    present = [module for module in modules if module is not None]
    for module in present:
        if not isinstance(module, nn.Module):
            raise TypeError(f"network must be or return a torch module, not {module!r:.80}")
    shared = [hook for module in present for hook in foreign_hooks(module)]
    with Detaching():
        with suppress(TypeError, RuntimeError):
            return _copies(modules, shared)
        values = [v for module in present for layer in module.modules() for v in _held_by(layer)]
        return _copies(modules, shared + [value for value in values if not _can_copy(value)])


def _copies(modules: tuple[Any, ...], shared: list[Any]) -> tuple[Any, ...]:
    copies = copy.deepcopy(modules, {id(part): part for part in shared})
    return tuple(None if module is None else module.cpu() for module in copies)


def _held_by(layer: nn.Module) -> list[Any]:
    return [value for name, value in vars(layer).items() if name != "_modules"]


def _can_copy(value: Any) -> bool:
    try:
        copy.deepcopy(value)
    except (TypeError, RuntimeError):
        return False
    return True


def foreign_hooks(module: nn.Module) -> list[Any]:
    """Return the hooks in a module, but for a layer's own methods, which follow its copy."""
    hooks = [
        h for layer in module.modules() for name in HOOKS for h in getattr(layer, name).values()
    ]
    return [hook for hook in hooks if not isinstance(getattr(hook, "__self__", None), nn.Module)]


class Detaching(TorchFunctionMode):
    """Lets a network be copied that keeps activations from its last pass, which torch refuses."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach()
        return function(*args, **kwargs or {})
