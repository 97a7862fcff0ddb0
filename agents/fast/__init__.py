"""Faster equals of what torch would do. Nothing here changes what is learned.

`choose` is the only way in. Each path checks itself against torch, and steps aside for anything
that it does not know, even in the middle of a run.
"""

from typing import TYPE_CHECKING

from .conv import ConvPath
from .cuda import GraphPath, PinnedPath
from .mlp import MlpPath, is_small
from .plain import TorchPath

if TYPE_CHECKING:
    from ..dqn import DQN

__all__ = ["choose", "is_small"]


def choose(agent: "DQN") -> TorchPath:
    """Return the path that suits an agent's settings, network and device."""
    config = agent.config
    if agent.device.type == "cuda":
        if config.cuda_graph:
            return GraphPath(agent)
        return PinnedPath() if config.cuda_pinned else TorchPath("the device is a GPU")
    if not config.fused:
        return TorchPath("fused is off")
    return MlpPath(agent) if is_small(agent.online, config) else ConvPath(agent)
