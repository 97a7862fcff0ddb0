"""An agent in one line, for its repr."""

from typing import Any

from ..memory.nest import map_leaves
from .networks.encoders import leaf_spaces

SWITCHES = ("double", "dueling", "noisy", "recurrent")


def in_brief(agent: Any) -> str:
    """Such as "obs (4,), 2 actions, 4,610 weights, double, rule Mean, on cpu"."""
    shapes = map_leaves(lambda space: space.shape, leaf_spaces(agent.observation_space))
    weights = sum(parameter.numel() for parameter in agent.online.parameters())
    parts = [
        f"obs {shapes}",
        f"{agent._actions.count:,} actions",
        f"{weights:,} weights",
        *(switch for switch in SWITCHES if getattr(agent.config, switch)),
        f"rule {type(agent.rule).__name__}",
        f"on {agent.device}",
    ]
    return ", ".join(parts)
