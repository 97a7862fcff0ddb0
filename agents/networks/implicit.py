"""IQN (Dabney et al. 2018, "Implicit quantile networks for distributional RL")."""

import math

import torch
from torch import Tensor, nn

COSINES = 64


class QuantileEmbedding(nn.Module):
    """Lets the layers after it give the return's quantile at any level (equation 4)."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.linear = nn.Linear(COSINES, features, dtype=torch.float32)

    def forward(self, features: Tensor, levels: Tensor) -> Tensor:
        """From (rows, features) and (rows or 1, atoms), to (rows, atoms, features)."""
        frequencies = math.pi * torch.arange(1, COSINES + 1, device=levels.device)
        return features[:, None] * self.linear(torch.cos(levels[:, :, None] * frequencies)).relu()


def even_levels(count: int, device: torch.device) -> Tensor:
    """The middles of `count` equal parts of 0 to 1, with shape (1, count)."""
    return (torch.arange(count, device=device)[None] + 0.5) / count
