"""Faster equals of what torch would do. Nothing here changes what is learned.

`choose` is the only way in. Each path lists what it knows, and steps aside for anything else, even
in the middle of a run.
"""

from typing import Any

from .fusing import FusedPath, is_small
from .graphs import GraphPath, PinnedPath
from .large import LargePath
from .plain import Path

__all__ = ["choose", "is_small"]


def choose(agent: Any) -> Path:
    """The path that suits a DQN's settings, network and device."""
    config = agent.config
    if agent.device.type == "cuda":
        if config.cuda_graph:
            return GraphPath(agent)
        return PinnedPath() if config.cuda_pinned else Path("the device is a GPU")
    if not config.fused:
        return Path("fused is off")
    return FusedPath(agent) if is_small(agent.online, config) else LargePath(agent)
