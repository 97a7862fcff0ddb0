"""The run: its loop, callbacks, evaluation, checkpoints, sweeps, reports and command line."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .callbacks import Callback
    from .evaluation import evaluate
    from .trainer import Result, train

__all__ = ["Callback", "Result", "evaluate", "train"]
_HOMES = {
    "Callback": "callbacks",
    "Result": "trainer",
    "evaluate": "evaluation",
    "train": "trainer",
}


def __getattr__(name: str) -> Any:
    """Import each name on first use, so that `relive --help` does not wait for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
