"""Looking inside an env's wrappers, and reaching in where they leave no other way."""

from contextlib import ExitStack
from typing import Any

import gymnasium as gym

from .finding import takes

REWARD_WRAPPERS = (gym.RewardWrapper, gym.wrappers.NormalizeReward)


def layers_of(env: Any) -> list[Any]:
    """The env's wrappers from the outside in, and last the env itself."""
    return [env, *layers_of(env.env)] if isinstance(env, gym.Wrapper) else [env]


def has_time_limit(env: gym.Env) -> bool:
    """Whether a wrapper is sure to end each episode."""
    return any(isinstance(layer, gym.wrappers.TimeLimit) for layer in layers_of(env))


def _replace(layer: Any, name: str, method: Any, undo: ExitStack) -> None:
    """A wrapper calls the next layer directly, so that layer's own method has to give way."""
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
