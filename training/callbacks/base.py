"""The interface of a callback."""

import inspect
from collections import Counter
from collections.abc import Callable
from typing import Any, Self

import torch

from ...configs import Config
from ...configs.values import nearest
from .. import checkpoint
from ..envs.player import Episode
from ..errors import RunError
from ..run import Run
from ..schedules import CALLBACKS, generator, seed_of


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
        """Return what a checkpoint should keep: numbers, text, arrays, tensors, containers."""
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


class UsersCallbacks(Callback):
    """Gives them random numbers of their own, and holds an exception until the step is saved."""

    def __init__(self, callbacks: list[Callback], config: Config) -> None:
        self._callbacks = _by_name(callbacks)
        self._listeners = hooks_of(callbacks)
        self._absent_states: dict[str, Any] = {}
        self._agent_rng = generator(config, CALLBACKS, 0)
        self._memory_rng = generator(config, CALLBACKS, 1)
        self._torch_state = torch.Generator().manual_seed(seed_of(config, CALLBACKS, 2)).get_state()
        self._active: list[str] = []  # A hook that logs leads to another.

    def on_start(self, run: Run) -> None:
        self._call("on_start", run)
        if run.callback_error is None:  # State that cannot be saved should not wait to be found.
            checkpoint.flatten(self.state_dict()["states"], {})

    def on_episode(self, run: Run, episode: Episode) -> None:
        self._call("on_episode", run, episode)

    def on_step(self, run: Run) -> None:
        self._call("on_step", run)

    def on_validation(self, run: Run, score: float) -> None:
        self._call("on_validation", run, score)

    def on_log(self, run: Run, line: dict[str, Any]) -> None:
        self._call("on_log", run, dict(line))

    def on_end(self, run: Run) -> None:
        self._call("on_end", run)

    def _call(self, hook: str, run: Run, *arguments: Any) -> None:
        if not self._listeners[hook] or hook in self._active:
            return
        is_outermost = not self._active
        if is_outermost:
            self._swap_generators(run)
        self._active.append(hook)
        for method in self._listeners[hook]:
            try:
                if method(run, *arguments) is False and hook == "on_step":
                    run.stop()  # As in Stable-Baselines3.
            except BaseException as error:
                if run.callback_error is None:
                    run.callback_error = error
        self._active.pop()
        if is_outermost:
            self._swap_generators(run)

    def _swap_generators(self, run: Run) -> None:
        agent = vars(run.agent)  # This is called at every step, and an assignment is checked.
        self._agent_rng, agent["rng"] = agent["rng"], self._agent_rng
        self._memory_rng = run.memory.randomness.swap(self._memory_rng)
        torch_state = torch.default_generator.get_state()
        torch.default_generator.set_state(self._torch_state)
        self._torch_state = torch_state

    def state_dict(self) -> dict[str, Any]:
        states = {name: _state_or_error(callback) for name, callback in self._callbacks.items()}
        return {
            "states": self._absent_states | states,
            "agent_rng": self._agent_rng.bit_generator.state,
            "memory_rng": self._memory_rng.bit_generator.state,
            "torch": self._torch_state,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not state:  # It is a run of release 1, which had no callbacks.
            return
        self._agent_rng.bit_generator.state = state["agent_rng"]
        self._memory_rng.bit_generator.state = state["memory_rng"]
        self._torch_state = state["torch"]
        for name, own in state["states"].items():
            if name not in self._callbacks:
                self._absent_states[name] = own  # A later resume may have the callback again.
            elif not isinstance(own, Exception):
                self._callbacks[name].load_state_dict(own)


def _state_or_error(callback: Callback) -> Any:
    """Return an error in place of raising it, so that the rest of the run is still saved."""
    try:
        return callback.state_dict()
    except Exception as error:
        return error


def _by_name(callbacks: list[Callback]) -> dict[str, Callback]:
    """Return the callbacks by the names under which their states are saved.

    States are matched by class, so that a resumed run may have other callbacks beside them.
    """
    seen = Counter[str]()
    named = {}
    for callback in callbacks:
        name = type(callback).__name__
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name} {seen[name]}"] = callback
    return named
