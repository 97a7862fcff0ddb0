"""Gymnasium specs from which `gymnasium.make` builds an env that shows what a captured env shows.

The env that it builds remembers nothing. A spec that named the memory would copy it at every look.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, WrapperSpec
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.wrappers import FrameStackObservation, vector
from gymnasium.wrappers.utils import create_zero_array

from ..memory.nest import Nest, leaves, map_leaves
from .base import Stacker

# The vector wrappers that change no observation, action or reward.
WATCHERS = (
    vector.DictInfoToList,
    vector.HumanRendering,
    vector.RecordEpisodeStatistics,
    vector.RecordVideo,
)
# What `gymnasium.make_vec` adds to the arguments in a spec.
VECTOR_ARGUMENTS = ("num_envs", "vectorization_mode", "vector_kwargs", "wrappers")


def with_stacking(spec: EnvSpec | None, stacker: Stacker) -> EnvSpec | None:
    """Return `spec` with Gymnasium's own frame stack in the place of ours."""
    if spec is None or not stacker.depth:
        return spec
    stacking = FrameStackObservation.wrapper_spec(**_arguments(stacker))
    if any(wrapper.name == "Autoreset" for wrapper in spec.additional_wrappers):
        # Gymnasium's stack would run on across a hidden reset. It refuses a spec without arguments.
        stacking = WrapperSpec("capture(frame_stack) over Autoreset", stacking.entry_point, None)
    return replace(spec, additional_wrappers=(*spec.additional_wrappers, stacking))


def _arguments(stacker: Stacker) -> dict[str, Any]:
    return {"stack_size": stacker.depth, "padding_type": _padding_type(stacker)}


def _padding_type(stacker: Stacker) -> str | Nest:
    """Return the name of the padding, or the frame itself where Gymnasium's zero is not ours."""
    if stacker.zeros is None:
        return "reset"
    theirs = create_zero_array(stacker.frame_space)
    if all(leaves(map_leaves(np.array_equal, stacker.zeros, theirs))):
        return "zero"
    return map_leaves(lambda leaf: leaf[()], stacker.zeros)


def of_vector(env: VectorEnv, stacker: Stacker) -> EnvSpec | None:
    """Return the spec for `gymnasium.make_vec`, in which each copy stacks its own frames."""
    spec = env.spec
    if spec is None or not stacker.depth:
        return spec
    if spec.kwargs.get("wrappers"):
        # These are put around all that the spec names, and the stack must be outside them.
        stack = partial(FrameStackObservation, **_arguments(stacker))
        return replace(spec, kwargs=spec.kwargs | {"wrappers": [*spec.kwargs["wrappers"], stack]})
    return with_stacking(spec, stacker)


def of_one_env(env: VectorEnv) -> EnvSpec | None:
    """Return the spec of one copy in a vector env, or None if no spec makes an env like it."""
    while isinstance(env, VectorWrapper):
        if not isinstance(env, WATCHERS):
            return None
        env = env.env
    if isinstance(env, gym.vector.SyncVectorEnv):
        return env.envs[0].spec
    if isinstance(env, gym.vector.AsyncVectorEnv):
        with env.env_fns[0]() as copy:  # A worker would die of a spec that it cannot send.
            return copy.spec
    if env.spec is None:
        return None
    arguments = {k: v for k, v in env.spec.kwargs.items() if k not in VECTOR_ARGUMENTS}
    limit = arguments.pop("max_episode_steps", env.spec.max_episode_steps)
    return replace(env.spec, kwargs=arguments, max_episode_steps=limit)
