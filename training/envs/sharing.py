"""Making sure that copies of an env are really separate: shared ones would give wrong rows."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils import EzPickle

from ...agents.actions import Actions
from ...memory.nest import leaves
from ..errors import EnvError, RunError
from .layers import layers_of

PROBE_STEPS = 5
_in_use: set[int] = set()  # The ids of the env objects that this process is playing.


class SharedEnv(EnvError):
    """Two copies of an env turn out to be one."""

    def __init__(self, message: str = "") -> None:
        super().__init__(
            message
            or "the env's copies share one env object or simulator, so each would see the others' "
            "steps. Let the function make a new one at each call, as in lambda: MyEnv(). If there "
            "can be only one, set num_envs=1."
        )


@contextmanager
def claim(env: gym.Env) -> Iterator[None]:
    """Refuse an env that is being played already, or that is built around one that is."""
    held = [value for value in _held_by(env) if isinstance(value, gym.Env)]
    ids = {id(part.unwrapped) for part in (env, *held)}
    if ids & _in_use:
        raise SharedEnv
    _in_use.update(ids)
    try:
        yield
    finally:
        _in_use.difference_update(ids)


def _held_by(env: gym.Env) -> list[Any]:
    return [value for layer in layers_of(env) for value in vars(layer).values()]


def hold_a_common_object(one: gym.Env, other: gym.Env) -> bool:
    """Whether two envs hold one object that could be a simulator. It could also be just data."""
    theirs = set(map(id, _held_by(other)))
    common = [value for value in _held_by(one) if id(value) in theirs and value is not one.metadata]
    return any(map(_could_have_state, common))


def _could_have_state(value: Any) -> bool:
    if inspect.isroutine(value) or isinstance(value, type | gym.Space):
        return False
    return isinstance(value, dict | np.ndarray) or hasattr(value, "__dict__")


def disturb_each_other(one: gym.Env, other: gym.Env, mask_key: str) -> bool:
    """Whether an `Adapter` that repeats itself when alone stops doing so beside another."""

    def trace(meddler: Iterator[Any] | None) -> list[Any]:
        seen = []
        for moment, _ in zip(_moments(one, 0, mask_key), range(PROBE_STEPS), strict=False):
            seen.append(moment)
            if meddler:
                next(meddler)
                next(meddler)
        return seen

    return trace(None) == trace(None) != trace(_moments(other, 1, mask_key))


def _moments(env: gym.Env, seed: int, mask_key: str) -> Iterator[Any]:
    """What the env shows in seeded random play, after each of its calls."""
    rng = np.random.default_rng(seed)
    actions = Actions(env.action_space)
    while True:
        obs, info = env.reset(seed=seed)
        outcome: list[Any] = [0.0, False, False]
        while True:
            yield [leaf.tobytes() for leaf in leaves(obs)], outcome
            if any(outcome[1:]):
                break
            mask = info.get(mask_key, obs.get(mask_key) if isinstance(obs, dict) else None)
            legal = None if mask is None else actions.legal(mask, 1)
            obs, *outcome, info = env.step(actions.one_for_env(actions.random(rng, 1, legal)[0]))


def copier(env: gym.Env) -> Callable[[], gym.Env]:
    """A function that makes deep copies of an env object as it is now."""
    advice = "Give a function that makes the env, as in lambda: MyEnv(), or set num_envs=1."
    if isinstance(env.unwrapped, EzPickle):
        raise RunError(f"a copy of this env would lose any change made to it since. {advice}")
    try:
        original = copy.deepcopy(env)
    except Exception as error:
        raise RunError(f"the env object cannot be copied ({error}). {advice}") from None
    return lambda: copy.deepcopy(original)
