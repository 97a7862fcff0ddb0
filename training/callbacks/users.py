"""The user's callbacks, as one callback that keeps them from disturbing the run by accident."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ...agents import inside as agent_inside
from ...configs import Config
from ...memory import inside as memory_inside
from ..envs.player import Episode
from ..randomness import CALLBACKS, generator, seed_of
from ..run import Run
from ..runs import trees
from .base import Callback, hooks_of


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
            trees.flatten(self.state_dict()["states"], {})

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
        with self._own_random_numbers(run, hook):
            for method in self._listeners[hook]:
                try:
                    if method(run, *arguments) is False and hook == "on_step":
                        run.stop()  # As in Stable-Baselines3.
                except BaseException as error:
                    if run.callback_error is None:
                        run.callback_error = error

    @contextmanager
    def _own_random_numbers(self, run: Run, hook: str) -> Iterator[None]:
        is_outermost = not self._active
        if is_outermost:
            self._swap_generators(run)
        self._active.append(hook)
        try:
            yield
        finally:
            self._active.pop()
            if is_outermost:
                self._swap_generators(run)

    def _swap_generators(self, run: Run) -> None:
        self._agent_rng = agent_inside.swap_generator(run.agent, self._agent_rng)
        self._memory_rng = memory_inside.swap_generator(run.memory, self._memory_rng)
        torch_state = torch.get_rng_state()
        torch.set_rng_state(self._torch_state)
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
    """States are matched by class, so that a resumed run may have other callbacks beside them."""
    seen = Counter[str]()
    named = {}
    for callback in callbacks:
        name = type(callback).__name__
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name} {seen[name]}"] = callback
    return named
