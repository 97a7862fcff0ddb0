"""The interface of a callback."""

import inspect
from collections.abc import Callable
from typing import Any, Self

from ...configs.values import nearest
from ..envs.player import Episode
from ..errors import RunError
from ..run import Run


class Callback:
    """Watches or steers a run. Subclass it, override any hooks, and give an instance to `train`.

    Hooks are called between steps, so the agent and the memory are never half changed. What they
    draw at random from the agent, the memory or torch leaves the run's own draws as they were. If a
    hook raises, the run saves a checkpoint and `train` raises the same exception.

    Examples:
        >>> class Lengths(Callback):
        ...     def on_episode(self, run, episode):
        ...         run.log({"thousands_of_steps": episode.length / 1000})
    """

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        callback = super().__new__(cls)
        vars(callback)["made_with"] = (arguments, options)  # Reports tell runs apart by them.
        return callback

    def on_start(self, run: Run) -> None:
        """Called before the first step, and again on each resume, after `load_state_dict`."""

    def on_episode(self, run: Run, episode: Episode) -> None:
        """Called for each training episode that ended in this step, before `on_step`."""

    def on_step(self, run: Run) -> None:
        """Called once every copy of the env has stepped, and the updates that were due are made.

        With `overlap`, those of this step are still to be made.
        """

    def on_validation(self, run: Run, score: float) -> None:
        """Called after each validation, with its mean return."""

    def on_log(self, run: Run, line: dict[str, Any]) -> None:
        """Called for each line of metrics.jsonl. It has `step`, and some values may be None."""

    def on_end(self, run: Run) -> None:
        """Called when the run has finished and is scored. `run.summary` then has its figures."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint should keep: numbers, text, arrays, tensors, and lists or dicts."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned, on a resume."""


HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


def hooks_of(callbacks: list[Callback]) -> dict[str, list[Callable[..., Any]]]:
    """Return each hook's overriding methods. Calling the empty ones would slow each step."""
    hooks = {}
    for name in HOOKS:
        methods = [getattr(callback, name) for callback in callbacks]
        hooks[name] = [
            m for m in methods if getattr(m, "__func__", None) is not vars(Callback)[name]
        ]
    return hooks


def require_known_hooks(callback: Callback) -> None:
    """Refuse a method that is named like a hook, and that neither a run nor the callback calls."""
    methods = dict(inspect.getmembers(type(callback), inspect.isfunction))
    called = {name for method in methods.values() for name in _names_in(method.__code__)}
    for name in methods.keys() - called - set(HOOKS):
        if name.lstrip("_").startswith("on_") or name in ("_init_callback", "init_callback"):
            hook = "'on_start'" if "init" in name else nearest(name, HOOKS, 1)
            raise RunError(
                f"{type(callback).__name__}.{name} is no hook, so it would never be called. Did "
                f"you mean {hook}? The hooks are {', '.join(HOOKS)}."
            )


def _names_in(code: Any) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if inspect.iscode(constant))
    return set(code.co_names).union(*inner)
