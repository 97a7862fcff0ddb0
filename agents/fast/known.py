"""What the fast paths were proved equal to: these files, these functions and these layers.

Each check returns its objection in words, or "" if it has none.
"""

import functools
import inspect
import operator
import zlib
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from .. import optimizers
from ..guard import BOOKKEEPING, GLOBAL_HOOKS, HOOKS, TENSOR_HOOKS
from ..networks import dense, encoders, images, q_network
from ..rules import bootstrap, mean, q_function

AGENTS = Path(__file__).parents[1]
# The CRC-32 of each file that compiled code repeats. Edit one, and your edit is what runs. To
# bring the fast paths back, make them match it; tests/agents/fast then names the new figure.
PROVED_SOURCES = {
    "dqn.py": 0x4DEC9CFC,
    "networks/dense.py": 0xB320D198,
    "networks/encoders.py": 0xB1AE912C,
    "networks/images.py": 0xF3AE7659,
    "networks/q_network.py": 0xEB1BAB0E,
    "optimizers.py": 0x3ABF4B24,
    "rules/bootstrap.py": 0x5C953C29,
    "rules/mean.py": 0x1C96BC54,
    "rules/q_function.py": 0x32AD0FB2,
}


def checksum(name: str) -> int:
    """Of a source file under agents/, whichever line endings it was saved with."""
    return zlib.crc32((AGENTS / name).read_text("utf-8").encode())


@functools.cache
def edited_source(*names: str) -> str:
    """Objects if one of these files, by default of all, is not the one that was proved."""
    edited = [name for name in names or PROVED_SOURCES if checksum(name) != PROVED_SOURCES[name]]
    return f"agents/{edited[0]} has been edited" if edited else ""


class Functions:
    """Functions as they were when Relive was imported, each given as its owner and its name."""

    def __init__(self, *places: tuple[Any, str]) -> None:
        self._owners = [owner for owner, _ in places]
        self._names = [name for _, name in places]
        self._originals = list(map(getattr, self._owners, self._names))

    def replaced(self) -> str:
        """Objects if someone has put another function in the place of one."""
        current = list(map(getattr, self._owners, self._names))
        if current == self._originals:
            return ""
        first = list(map(operator.is_, current, self._originals)).index(False)
        return f"{self._owners[first].__name__}.{self._names[first]} has been replaced"


def _defined_in(*owners: ModuleType | type) -> list[tuple[Any, str]]:
    return [
        (owner, name)
        for owner in owners
        for name, value in vars(owner).items()
        if isinstance(value, FunctionType) and name != "__init__"
    ]


_CONVOLVING = [
    *_defined_in(images.Image),
    *[(images.Image, name) for _, name in _defined_in(images.Pixels)],
    *[(nn.Conv2d, name) for name in ("__call__", "forward", "_conv_forward")],
    (images, "with_differences"),
    (F, "conv2d"),
]
_ACTING = [
    *[(dense.Dense, name) for name in ("__call__", "forward")],
    *[(q_network.QNetwork, name) for name in ("__call__", "forward", "values", "_by_action")],
    *[(q_network.QNetwork, name) for name in ("features", "head", "_streams")],
    (q_network, "_through"),
    (encoders.Flat, "forward"),
    (F, "linear"),
]
CONVOLVING = Functions(*_CONVOLVING)
ACTING = Functions(*_ACTING)
ACTING_ON_GRIDS = Functions(*_ACTING, *_CONVOLVING)
RMSPROP = Functions((optimizers, "rmsprop"))
LEARNING = Functions(
    *_defined_in(mean, mean.Mean, bootstrap, q_function.QFunction),
    *_defined_in(optimizers, optimizers.Optimizer),
    (F, "huber_loss"),
    (F, "mse_loss"),
    (torch.Tensor, "backward"),
)


def overridden_method(agent: Any, *names: str) -> str:
    """Objects if a subclass or an assignment has replaced one of these methods of a DQN."""
    for name in names:
        if not _is_from_dqn(getattr(getattr(agent, name), "__func__", None)):
            return f"DQN.{name} has been replaced"
    return ""


@functools.lru_cache(64)
def _is_from_dqn(function: Any) -> bool:
    return isinstance(function, FunctionType) and inspect.getfile(function) == str(
        AGENTS / "dqn.py"
    )


def blueprint(network: nn.Module) -> dict[str, Any]:
    """All that decides what each layer computes, but for the values of its weights."""

    def describe(layer: nn.Module) -> Any:
        attributes = {k: repr(v) for k, v in vars(layer).items() if k not in BOOKKEEPING}
        parameters = [
            (name, type(tensor), tensor.shape, tensor.dtype, tensor.device)
            for name, tensor in layer.named_parameters(recurse=False)
        ]
        return type(layer), attributes, parameters

    return {name: describe(layer) for name, layer in network.named_modules(remove_duplicate=False)}


def changed_layer(network: nn.Module, built: dict[str, Any], title: str) -> str:
    """Objects to a hook, and to any departure from the blueprint with which it was built."""
    if any(GLOBAL_HOOKS):
        return "there is a hook on all torch modules"
    now = blueprint(network)
    for name in built | now:
        if built.get(name) != now.get(name):
            return f"{_path(title, name)} has been changed"
    for name, layer in network.named_modules():
        if any(getattr(layer, hooks) for hooks in HOOKS):
            return f"{_path(title, name)} has a hook"
    return ""


def unusual_parameter(network: nn.Module) -> str:
    """Objects to a parameter that is frozen or has a hook on its gradient."""
    for name, parameter in network.named_parameters("online"):
        if not parameter.requires_grad:
            return f"{name} is frozen"
        if any(getattr(parameter, hooks) for hooks in TENSOR_HOOKS):
            return f"{name} has a hook"
    return ""


def _path(title: str, name: str) -> str:
    return f"{title}.{name}" if name else title
