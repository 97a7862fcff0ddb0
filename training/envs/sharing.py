"""Making sure that copies of an env are really separate: shared ones would give wrong rows."""

import copy
import random
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.utils import EzPickle

from ...agents.actions import Actions
from ...agents.inputs import Inputs
from ...memory.nest import leaves
from ...wrappers.capturing import is_a_game
from ..errors import EnvError, RunError
from .layers import RECORDERS, layers_of

# A probe plays a whole episode, within these limits.
FEWEST_STEPS = 32
MOST_STEPS = 500
PROBE_SECONDS = 1.0
_in_use: set[int] = set()  # The ids of the env objects that this process is playing.


class SharedEnv(EnvError):
    """Two copies of an env turn out to be one."""

    def __init__(self, message: str = "") -> None:
        super().__init__(
            message
            or "the env's copies share one env object, simulator or global variable, so each would "
            "see the others' steps. Keep all state on self, and let the function make a new env at "
            "each call, as in lambda: MyEnv(). If there can be only one, set num_envs=1."
        )


@contextmanager
def claim(env: gym.Env) -> Iterator[None]:
    """Refuse an env that is being played already, or that is built around one that is."""
    held = [value for value in held_by(env) if isinstance(value, gym.Env) or is_a_game(value)]
    ids = {id(part.unwrapped) for part in (env, *held)}
    if ids & _in_use:
        raise SharedEnv
    _in_use.update(ids)
    try:
        yield
    finally:
        _in_use.difference_update(ids)


def held_by(env: gym.Env) -> list[Any]:
    """Return the attributes of the env and of its wrappers."""
    return [value for layer in layers_of(env) for value in vars(layer).values()]


def disturb_each_other(one: Any, other: Any, mask_key: str) -> bool:
    """Return whether an `Adapter` that repeats itself when alone stops doing so beside another."""
    for env in (one, other):
        env.muted = RECORDERS
        env.call_normalizers("freeze")
    try:
        with warnings.catch_warnings(action="ignore"):  # The run itself will give them.
            alone = _rollout(one, mask_key)
            beside = _rollout(one, mask_key, len(alone), random_play(other, 1, mask_key))
            if beside == alone:
                return False
            # An env that ignores its seed may repeat itself once by chance.
            return all(_rollout(one, mask_key, len(alone)) == alone for _ in range(2))
    finally:
        for env in (one, other):
            env.muted = frozenset()
            env.call_normalizers("thaw")


def _rollout(
    env: gym.Env, mask_key: str, length: int = 0, meddler: Iterator[Any] | None = None
) -> list[Any]:
    """Return what the env shows in seeded random play, up to any error in it or in `meddler`."""
    seen: list[Any] = []
    has_ended = False
    deadline = time.monotonic() + PROBE_SECONDS
    with own_random_numbers(), suppress(EnvError):
        for obs, outcome, _ in random_play(env, 0, mask_key):
            seen.append(([leaf.tobytes() for leaf in leaves(obs)], outcome))
            has_ended = has_ended or any(outcome[1:])
            is_enough = len(seen) >= (FEWEST_STEPS if has_ended else MOST_STEPS)
            is_late = len(seen) > 2 and time.monotonic() > deadline
            if len(seen) == length or (not length and (is_enough or is_late)):
                break
            if meddler:  # Copies that share only a global generator still give true steps.
                with own_random_numbers(), suppress(EnvError):
                    next(meddler, None)
    return seen


@contextmanager
def own_random_numbers() -> Iterator[None]:
    """Seed the global generators for a while, and then put them back."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        seed(0)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def random_play(env: gym.Env, seed: int, mask_key: str) -> Iterator[tuple[Any, list[Any], Any]]:
    """Yield the observation, the reward with both flags, and the info after each of its calls."""
    rng = np.random.default_rng(seed)
    actions = Actions(env.action_space)
    inputs = Inputs(env.observation_space, actions, mask_key)
    while True:
        obs, info = env.reset(seed=seed)
        outcome: list[Any] = [0.0, False, False]
        while True:
            yield obs, outcome, info
            legal = inputs.legal(inputs.batch_of(obs)[0], info.get(mask_key), 1)
            if any(outcome[1:]) or not (legal is None or legal.any(axis=-1).all()):
                break
            obs, *outcome, info = env.step(actions.one_for_env(actions.random(rng, 1, legal)[0]))


def copier(env: gym.Env) -> Callable[[], gym.Env]:
    """Return a function that makes deep copies of an env object as it is now."""
    advice = "Give a function that makes the env, as in lambda: MyEnv(), or set num_envs=1."
    if isinstance(env.unwrapped, EzPickle) and not is_a_game(env):
        raise RunError(f"a copy of this env would lose any change made to it since. {advice}")
    try:
        original = copy.deepcopy(env)
    except Exception as error:
        raise RunError(f"the env object cannot be copied ({error}). {advice}") from None
    return lambda: copy.deepcopy(original)
