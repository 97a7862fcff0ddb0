"""A spare copy of a goal env, which hindsight can ask about imagined goals."""

import copy
import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import islice
from typing import Any

import gymnasium as gym
import numpy as np

from ...memory import ReplayMemory
from ...memory.hindsight import ACHIEVED, DESIRED, INFO, InfoLayout, info_entry
from ..errors import EnvError
from . import sharing
from .adapter import Adapter
from .factory import EnvFactory

CONVENTION = (
    f"hindsight needs an env whose observation is a Dict with {ACHIEVED!r} and {DESIRED!r}, and "
    "that has a method compute_reward(achieved_goal, desired_goal, info)"
)
PROBE_STEPS = 100
SPARE_BYTES = 96  # For entries of `info` that random play does not show.


@dataclasses.dataclass
class GoalFunctions:
    """An env's `compute_reward` and `compute_terminated`, and how to store the info they read."""

    reward: Any
    terminated: Any
    info_layout: InfoLayout | None


def goal_functions(
    copies: Any, factory: EnvFactory, memory: ReplayMemory, stack: ExitStack
) -> GoalFunctions:
    """Take the functions from a spare env, since they may change the env that they belong to."""
    space = copies.single_observation_space
    if not (isinstance(space, gym.spaces.Dict) and {ACHIEVED, DESIRED} <= space.keys()):
        raise EnvError(f"{CONVENTION}. This one's observation is {space}.")
    spare = stack.enter_context(_spare(copies, factory))
    reward, terminated = (
        spare.get_wrapper_attr(name) if spare.has_wrapper_attr(name) else None
        for name in ("compute_reward", "compute_terminated")
    )
    if reward is None:
        raise EnvError(f"{CONVENTION}. This one has no such method.")
    layout = _info_layout(spare, [f for f in (reward, terminated) if f], factory.config.mask_key)
    if layout and len(memory):  # A run goes on with the column that it began with, if any.
        stored = memory.transitions(0, 1).extras.get(INFO)
        layout = None if stored is None else InfoLayout(layout.keys, stored.shape[1])
    return GoalFunctions(reward, terminated, layout)


def _spare(copies: Any, factory: EnvFactory) -> Adapter:
    config = factory.config
    if config.num_envs == 1 and not config.async_envs:  # There may be no way to make a second.
        with suppress(Exception):
            return Adapter(copy.deepcopy(copies.envs[0].env), config.mask_key, closes_env=False)
    try:
        return factory.make()
    except sharing.SharedEnv:
        raise EnvError(
            "hindsight needs a spare env for compute_reward, and this one cannot be copied. Give "
            "a function that makes a new env at each call."
        ) from None


def _info_layout(spare: Adapter, functions: list[Any], mask_key: str) -> InfoLayout | None:
    """Find by random play which entries of `info` the functions read. None if they read none."""
    spare.muted = sharing.RECORDERS
    spare.keeps_info = True
    read: dict[str, None] = {}
    sizes: dict[str, int] = {}
    with sharing.own_random_numbers():
        for obs, _, info in islice(sharing.random_play(spare, 0, mask_key), PROBE_STEPS):
            if INFO not in info:  # It is a reset.
                continue
            for function in functions:
                for goal in (ACHIEVED, DESIRED):
                    with suppress(Exception):  # Sampling will name a real fault.
                        function(obs[ACHIEVED], obs[goal], _WatchedInfo(info[INFO], read))
            for key, value in info[INFO].items():
                if key in read or np.isscalar(value):
                    sizes[key] = max(sizes.get(key, 0), len(info_entry(key, value)))
    return InfoLayout(tuple(read), 2 * sum(sizes.values()) + SPARE_BYTES) if read else None


class _WatchedInfo(dict):
    """Notes the keys that are asked for, whether it has them or not."""

    def __init__(self, info: dict[str, Any], read: dict[str, None]) -> None:
        super().__init__(info)
        self._read = read

    def __getitem__(self, key: str) -> Any:
        self._read[key] = None
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __contains__(self, key: Any) -> bool:
        self._read[key] = None
        return super().__contains__(key)

    def __iter__(self) -> Iterator[str]:
        self._read.update(dict.fromkeys(self.keys()))
        return super().__iter__()
