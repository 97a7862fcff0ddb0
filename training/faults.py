"""The faults of an env itself, found by playing one copy of it at random."""

import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from ..agents.actions import Actions
from ..memory.nest import Nest, leaves, map_leaves
from ..wrappers.spaces import bounds, map_space
from .errors import describe

STEPS = 300
LONGEST_EPISODE = 10_000


class Moment(NamedTuple):
    obs: Any  # The env's own object.
    copy: Any  # What it held when the env returned it.
    reward: Any
    ended: bool


def find(make_env: Callable[[], gym.Env], mask_key: str) -> list[str]:
    found: list[str] = []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="gymnasium")  # We say the same, more plainly.
        with make_env() as env, make_env() as twin:
            try:
                found.extend(_faults(env, twin, mask_key))
            except Exception as error:
                found.append(f"The env raised {describe(error)}")
    return found


def _faults(env: gym.Env, twin: gym.Env, mask_key: str) -> Iterator[str]:
    def play(env: gym.Env) -> list[Moment]:
        return [moment for moment, _ in zip(_moments(env, mask_key), range(STEPS), strict=False)]

    played = play(env)
    if any(not same_bytes(moment.obs, moment.copy) for moment in played):
        yield "The env reuses its observation array, so earlier observations change. Return a copy."
    yield from dict.fromkeys(fault for moment in played for fault in _value_faults(env, moment))
    if not _repeats(played, play(twin)):
        yield (
            "The env ignores its seed: the same seed and actions gave another episode, so runs "
            "cannot be repeated. Call super().reset(seed=seed), and draw from self.np_random."
        )
    elif not _repeats(played, play(env)):
        yield (
            "The env keeps state across a seeded reset, so a resumed run will differ. "
            "Clear it in reset."
        )
    longer = zip(_moments(env, mask_key), range(LONGEST_EPISODE), strict=False)
    if not any(moment.ended for moment in played) and not any(moment.ended for moment, _ in longer):
        yield (
            f"No episode ended in {LONGEST_EPISODE:,} steps, so there would be no returns to show. "
            "Set max_episode_steps."
        )


def _moments(env: gym.Env, mask_key: str) -> Iterator[Moment]:
    rng, space = np.random.default_rng(0), copy.deepcopy(env.action_space)
    space.seed(0)
    while True:
        obs, info = env.reset(seed=int(rng.integers(2**31)))
        reward: Any = 0.0
        ended = False
        while True:
            yield Moment(obs, copy.deepcopy(obs), reward, ended)
            if ended:
                break
            mask = (obs if isinstance(obs, dict) and mask_key in obs else info).get(mask_key)
            action = space.sample() if mask is None else _legal_action(Actions(space), mask, rng)
            obs, reward, terminated, truncated, info = env.step(action)
            ended = bool(terminated or truncated)


def _legal_action(actions: Actions, mask: Any, rng: np.random.Generator) -> Any:
    return actions.for_env(actions.random(rng, 1, actions.legal(mask, 1)))[0]


def _value_faults(env: gym.Env, moment: Moment) -> Iterator[str]:
    if np.ndim(moment.reward) or not np.isfinite(moment.reward):
        yield "A reward is NaN, infinite or not a single number."
    named = map_space(lambda space, name: [space, name], env.observation_space, "obs")
    for (space, name), value in leaves(
        map_leaves(lambda pair, leaf: [pair, leaf], named, moment.copy)
    ):
        array, (low, high) = np.asarray(value), bounds(space)
        if array.shape != space.shape:
            yield f"{name} has shape {array.shape}, but its space says {space.shape}."
        elif not np.isfinite(array).all():
            yield f"{name} holds NaN or infinity, which would make the loss NaN."
        elif (array.astype(space.dtype) < low).any() or (array.astype(space.dtype) > high).any():
            yield f"{name} has values outside its space. Widen the space, or clip them."
        elif isinstance(value, np.ndarray) and not np.can_cast(array.dtype, space.dtype):
            yield f"{name} has dtype {array.dtype}, but its space says {space.dtype}."


def same_bytes(one: Nest, other: Nest) -> bool:
    same = map_leaves(lambda a, b: np.asarray(a).tobytes() == np.asarray(b).tobytes(), one, other)
    return all(leaves(same)) and len(leaves(one)) == len(leaves(other))


def _repeats(played: list[Moment], again: list[Moment]) -> bool:
    return all(same_bytes(a[1:], b[1:]) for a, b in zip(played, again, strict=True))
