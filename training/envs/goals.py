"""Finding the functions that hindsight needs of an env."""

from contextlib import ExitStack
from typing import Any

import gymnasium as gym

from ...memory.goals import ACHIEVED, DESIRED
from ..errors import EnvError
from .recipe import Recipe

CONVENTION = (
    f"hindsight needs an env whose observation is a Dict with {ACHIEVED!r} and {DESIRED!r}, and "
    "that has a method compute_reward(achieved_goal, desired_goal, info)"
)


def goal_functions(env: Any, recipe: Recipe, stack: ExitStack) -> tuple[Any, Any]:
    """`compute_reward`, and `compute_terminated` or None. `env` is the run's vector env."""
    space = env.single_observation_space
    if not (isinstance(space, gym.spaces.Dict) and {ACHIEVED, DESIRED} <= space.keys()):
        raise EnvError(f"{CONVENTION}. This one's observation is {space}.")
    # Copies in other processes would need a message for each call, so one more is made here.
    is_elsewhere = recipe.config.async_envs
    one = stack.enter_context(recipe.make()) if is_elsewhere else env.unwrapped.envs[0]
    reward, terminated = (
        one.get_wrapper_attr(name) if one.has_wrapper_attr(name) else None
        for name in ("compute_reward", "compute_terminated")
    )
    if reward is None:
        raise EnvError(f"{CONVENTION}. This one has no such method.")
    return reward, terminated
