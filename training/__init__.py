"""The run: loop, evaluation, checkpoints, logs, sweeps, reports and the command line."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .run import Result, train

__all__ = ["Result", "train"]


def __getattr__(name: str) -> Any:
    """Imported on first use, so that `relive --help` does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import run

    return getattr(run, name)
