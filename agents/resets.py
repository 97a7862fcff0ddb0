"""Shrink and perturb (Ash and Adams 2020), with which BBF keeps a network able to learn."""

import copy
from typing import Any

import torch
from torch import nn

from .dqn import DQN
from .networks import QNetwork
from .networks.encoders import Custom
from .networks.images import estimate_spectral_norms

HEADS = ("advantage", "value")


@torch.no_grad()
def shrink_and_perturb(agent: DQN, keep: float, seed: int) -> None:
    """Start the heads afresh, and keep only that share of each earlier weight.

    Each network is mixed with a new draw of its own, as in BBF (Schwarzer et al. 2023). Frozen
    layers stay as they are. The optimizer forgets its averages for the heads alone.
    """
    learned = [name for name, weight in agent.online.named_parameters() if weight.requires_grad]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        for network in (agent.online, agent.target):
            fresh = dict(_fresh_network(agent).named_parameters())
            weights = dict(network.named_parameters())
            for name in learned:
                if name not in fresh or fresh[name].shape != weights[name].shape:
                    raise ValueError(f"{name} was changed, so no reset can draw it anew")
                kept = 0.0 if name.startswith(HEADS) else keep
                weights[name].lerp_(fresh[name].to(agent.device), 1 - kept)
            estimate_spectral_norms(network)
    for name, averages in agent.optimizer.state_dict().items():
        if name.removeprefix("online.").startswith(HEADS):
            torch._foreach_zero_(list(averages.values()))


def _fresh_network(agent: DQN) -> QNetwork:
    encoder = agent.online.encoder
    own = _drawn_anew(encoder.module) if isinstance(encoder, Custom) else None
    return QNetwork(agent.observation_space, agent.actions, agent.config, own)


def _drawn_anew(module: nn.Module) -> nn.Module:
    """Return a copy of a user's module with new weights.

    A user's layer that has no `reset_parameters` keeps its weights.
    """
    twin: Any = copy.deepcopy(module).cpu()
    for layer in twin.modules():
        if hasattr(layer, "reset_parameters"):
            layer.reset_parameters()
    return twin
