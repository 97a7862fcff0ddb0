"""All that an agent needs to go on learning exactly where it stopped."""

from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from .dqn import DQN
from .model_file import to_bytes


def _tensors(agent: DQN) -> dict[str, Tensor]:
    optimizer = agent._optimizer
    groups: dict[str, Any] = {
        "online": agent.online.state_dict().items(),
        "target": agent.target.state_dict().items(),
        "means": enumerate(optimizer.means),
        "squares": enumerate(optimizer.squares),
        "optimizer": [("steps", optimizer.steps)],
    }
    return {f"{group}.{name}": tensor for group, named in groups.items() for name, tensor in named}


def state_of(agent: DQN) -> tuple[bytes, Any]:
    """Its tensors as safetensors, with torch's generators for dropout, and its own generator."""
    tensors = _tensors(agent) | {"torch_generator": torch.get_rng_state()}
    if agent.device.type == "cuda":
        tensors["cuda_generator"] = torch.cuda.get_rng_state(agent.device)
    return to_bytes(tensors), agent._rng.bit_generator.state


def restore(agent: DQN, tensors: bytes, generator: Any) -> None:
    saved, own = safetensors.torch.load(tensors), _tensors(agent)
    torch.set_rng_state(saved.pop("torch_generator"))
    if (on_gpu := saved.pop("cuda_generator", None)) is not None and agent.device.type == "cuda":
        torch.cuda.set_rng_state(on_gpu, agent.device)
    if {k: t.shape for k, t in saved.items()} != {k: t.shape for k, t in own.items()}:
        raise ValueError("its weights belong to another network")
    for name, tensor in own.items():
        tensor.copy_(saved[name])
    agent._rng.bit_generator.state = generator
