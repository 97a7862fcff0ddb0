"""Whether an env suits an agent that was trained on another."""

from typing import Any

from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space

from ...memory.nest import Nest, leaves
from ...wrappers.spaces import bounds, map_space
from ..errors import RunError
from .values import short


def stack_that_fits(env: Any, agent: Any, name: str) -> int:
    """How many of a vector env's observations make one of the agent's. 1 means no stack."""
    if _outline(env.single_action_space) != _outline(agent.action_space):
        raise RunError(
            f"{name} has the actions {short(env.single_action_space)}, but the agent has "
            f"{short(agent.action_space)}. Score it on an env with the same actions."
        )
    space = env.single_observation_space
    wanted = _outline(agent.observation_space)
    if _outline(space) == wanted:
        return 1
    first_shape = leaves(wanted)[0][0]
    if (
        first_shape
        and first_shape[0] > 1
        and _outline(batch_space(space, first_shape[0])) == wanted
    ):
        return first_shape[0]
    raise RunError(
        f"{name} has the observations {short(space)}, but the agent was built for "
        f"{short(agent.observation_space)}. Wrap the env as in training."
    )


def _outline(space: Space) -> Nest:
    """All of a space that a network depends on. The bounds of a Box may differ."""

    def describe(part: Any, name: str) -> list[Any]:
        is_discrete = isinstance(part, spaces.Discrete | spaces.MultiDiscrete)
        return [part.shape, [bound.tolist() for bound in bounds(part)] if is_discrete else None]

    return map_space(describe, space, "obs")
