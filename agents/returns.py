"""Three ways for a network's outputs to describe the return of an action.

Each turns outputs into Q-values, and turns the outputs for one action, now and next, into a loss
and an error per transition. The error sets the transition's priority.
"""

import torch
from torch import Tensor

from ..configs import AgentConfig
from . import losses

LARGEST_PRIORITY = 100.0  # dqn_zoo's cap on a cross-entropy that is used as a priority.


class Mean:
    """One output per action."""

    def __init__(self, config: AgentConfig, device: torch.device) -> None:
        self._config = config

    def values(self, outputs: Tensor) -> Tensor:
        return outputs

    def loss(
        self, now: Tensor, following: Tensor, reward: Tensor, discount: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        target, threshold = (
            losses.td_target(reward, discount, following),
            self._config.huber_threshold,
        )
        if self._config.loss == "huber":
            loss = losses.huber_loss(now, target, threshold)
        elif self._config.loss == "squared":
            loss = losses.squared_loss(now, target)
        else:
            loss = losses.clipped_loss(now, target, weight, threshold)
        return loss, target - now.detach()


class Categorical:
    """The logits of fixed atoms."""

    def __init__(self, config: AgentConfig, device: torch.device) -> None:
        self.atoms = torch.linspace(config.value_min, config.value_max, config.atoms, device=device)

    def values(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(dim=2) @ self.atoms

    def loss(
        self, now: Tensor, following: Tensor, reward: Tensor, discount: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        moved = losses.td_target(reward, discount, self.atoms[None])
        loss = losses.categorical_loss(now, losses.project(moved, following.softmax(1), self.atoms))
        return loss, loss.detach().clamp(max=LARGEST_PRIORITY)


class Quantile:
    """Evenly spaced quantiles."""

    def __init__(self, config: AgentConfig, device: torch.device) -> None:
        self._threshold = config.huber_threshold

    def values(self, outputs: Tensor) -> Tensor:
        return outputs.mean(dim=2)

    def loss(
        self, now: Tensor, following: Tensor, reward: Tensor, discount: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        targets = losses.td_target(reward, discount, following)
        loss = losses.quantile_loss(now, targets, self._threshold)
        return loss, loss.detach()


def make_returns(config: AgentConfig, device: torch.device) -> Mean | Categorical | Quantile:
    if config.distribution == "none":
        return Mean(config, device)
    return (Categorical if config.distribution == "categorical" else Quantile)(config, device)
