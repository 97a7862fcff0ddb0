"""The path of any larger network on a CPU: torch, with compiled convolutions and RMSprop."""

from typing import Any

from ..networks.images import Image
from .convolutions import Convolutions, can_compile
from .fused_optimizers import rmsprop_on_tensors
from .plain import Path


class LargePath(Path):
    """The rule and the dense layers run as they are written. Each shortcut guards itself."""

    def __init__(self, agent: Any) -> None:
        super().__init__("the compiled update knows only small, plain networks")
        for encoder in _images(agent.online) + _images(agent.target):
            if can_compile(encoder, agent.config):
                encoder.shortcut = Convolutions(encoder, agent.config)
        agent._optimizer.rmsprop_shortcut = rmsprop_on_tensors

    def describe(self, agent: Any) -> str:
        """Which code the next update will run on, and why."""
        encoders: list[Any] = [encoder for encoder in _images(agent.online) if encoder.shortcut]
        if not encoders:
            return super().describe(agent)
        for encoder in encoders:
            if objection := encoder.shortcut.objection(encoder):
                return f"plain torch, because {objection}"
        return "torch with compiled convolutions, because the network reads pixels on a CPU"


def _images(network: Any) -> list[Image]:
    return [module for module in network.modules() if isinstance(module, Image)]
