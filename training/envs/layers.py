"""Looking inside an env's wrappers, and reaching in where they leave no other way."""

import functools
import io
from contextlib import ExitStack
from typing import Any

import gymnasium as gym

from .finding import takes

REWARD_WRAPPERS = (gym.RewardWrapper, gym.wrappers.NormalizeReward)
RECORDERS = frozenset({"Monitor", "RecordEpisodeStatistics"})


def layers_of(env: Any) -> list[Any]:
    """Return the env's wrappers from the outside in, and last the env itself."""
    return [env, *layers_of(env.env)] if isinstance(env, gym.Wrapper) else [env]


def time_limit(env: gym.Env) -> int:
    """Return the steps after which a wrapper is sure to end each episode, or 0."""
    limits = [vars(layer) for layer in layers_of(env) if isinstance(layer, gym.wrappers.TimeLimit)]
    return min((limit["_max_episode_steps"] for limit in limits), default=0)


def _replace(layer: Any, name: str, method: Any, undo: ExitStack) -> None:
    """Put a method in the place of a layer's own.

    A wrapper calls the next layer directly, so that layer's own method has to give way.
    """
    if name in vars(layer):
        undo.callback(setattr, layer, name, vars(layer)[name])
    else:
        undo.callback(delattr, layer, name)
    setattr(layer, name, method)


class _LenientReset:
    """Calls a `reset` with only the keywords that it takes. A class, so that it can be copied."""

    def __init__(self, reset: Any) -> None:
        self._reset = reset
        self._keywords = [keyword for keyword in ("seed", "options") if takes(reset, keyword)]

    def __call__(self, **given: Any) -> Any:
        return self._reset(**{key: given[key] for key in self._keywords if key in given})


def accept_any_reset(env: gym.Env, undo: ExitStack) -> None:
    """Gymnasium's wrappers always pass `seed` and `options`, which not every `reset` takes."""
    for layer in layers_of(env):
        if not (takes(layer.reset, "seed") and takes(layer.reset, "options")):
            _replace(layer, "reset", _LenientReset(layer.reset), undo)


class Recorders:
    """Lets calls go past the wrappers that log a user's episodes, such as a `Monitor`.

    Attributes:
        muted: The names of the classes that are passed by.
    """

    def __init__(self, env: gym.Env, undo: ExitStack) -> None:
        self.muted: frozenset[str] = frozenset()
        for layer in layers_of(env)[:-1]:
            if kinds := RECORDERS & {kind.__name__ for kind in type(layer).__mro__}:
                for name in ("reset", "step"):
                    _replace(layer, name, _Bypass(self, kinds, layer, name), undo)


class _Bypass:
    def __init__(self, recorders: Recorders, kinds: frozenset[str], layer: Any, name: str) -> None:
        self._recorders = recorders
        self._kinds = kinds
        self._inner = layer.env
        self._name = name
        self._own = getattr(layer, name)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        is_muted = self._kinds & self._recorders.muted
        return (getattr(self._inner, self._name) if is_muted else self._own)(*arguments, **options)


def wrappers_that_log(env: gym.Env) -> list[str]:
    """Return the names of the env's wrappers that hold a file open for writing."""

    def holds_a_file(layer: Any) -> bool:
        values = [
            *vars(layer).values(),
            getattr(vars(layer).get("results_writer"), "file_handler", 0),
        ]
        return any(isinstance(v, io.IOBase) and not v.closed and v.writable() for v in values)

    return [type(layer).__name__ for layer in layers_of(env)[:-1] if holds_a_file(layer)]


class ObservationTap:
    """Keeps the newest observation of an inner layer, before outer wrappers have changed it."""

    def __init__(self, layer: Any, undo: ExitStack) -> None:
        self.obs: Any = None
        for name in ("reset", "step"):
            _replace(layer, name, functools.partial(self._call, getattr(layer, name)), undo)

    def _call(self, method: Any, *arguments: Any, **options: Any) -> Any:
        result = method(*arguments, **options)
        self.obs = result[0]
        return result


class RewardTap:
    """Adds up an env's own rewards, before any reward wrapper has changed them.

    Attributes:
        wrappers: The names of the reward wrappers. If there are none, the tap does nothing.
    """

    def __init__(self, env: gym.Env, undo: ExitStack) -> None:
        found = [layer for layer in layers_of(env) if isinstance(layer, REWARD_WRAPPERS)]
        self.wrappers = [type(layer).__name__ for layer in found]
        self.total: Any = 0.0
        if found:
            self._step = found[-1].env.step
            _replace(found[-1].env, "step", self, undo)

    def __call__(self, action: Any) -> Any:
        result = self._step(action)
        self.total = self.total + result[1]
        return result
