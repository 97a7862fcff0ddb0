"""The residual encoder of IMPALA (Espeholt et al. 2018, figure 3)."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from ...configs import AgentConfig
from .images import Pixels

CHANNELS = (16, 32, 32)  # Of the three stages, at a width of 1.


class Impala(Pixels):
    """Three stages, each a convolution, a pooling that halves the image, and residual blocks."""

    def __init__(self, space: Any, axes: tuple[int, int], config: AgentConfig) -> None:
        super().__init__(space, axes, config)
        layers: list[nn.Module] = []
        inputs = self.channels
        for channels in (config.impala_width * channels for channels in CHANNELS):
            layers += [_convolution(inputs, channels), nn.MaxPool2d(3, stride=2, padding=1)]
            layers += [Residual(channels, config.spectral_norm) for _ in range(2)]
            inputs = channels
        layers.append(nn.ReLU())
        if config.impala_pool:
            layers.append(_pooling(self.size, config.impala_pool))
        self.layers = nn.Sequential(*layers)

    def forward(self, obs: Tensor) -> Tensor:
        """From observations to features of shape (rows, features)."""
        x = self._prepared(obs)
        with self._precision(x):
            x = self.layers(x)
        return x.permute(0, 2, 3, 1).flatten(1).float()


class Residual(nn.Module):
    """Adds two convolutions of its input to that input.

    With `normalized`, each has its weights divided by their largest singular value (Miyato et al.
    2018), as in Beyond The Rainbow (Clark et al. 2024).
    """

    def __init__(self, channels: int, normalized: bool) -> None:
        super().__init__()
        wrap: Any = spectral_norm if normalized else lambda layer: layer
        self.first = wrap(_convolution(channels, channels))
        self.second = wrap(_convolution(channels, channels))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(self.first(x.relu()).relu())


def _convolution(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1, dtype=torch.float32)


def _pooling(size: tuple[int, int], side: int) -> nn.Module:
    left = [math.ceil(length / 2 ** len(CHANNELS)) for length in size]
    if min(left) < side:
        raise ValueError(f"the IMPALA encoder leaves {left} of {size}. Lower impala_pool to fit.")
    return nn.AdaptiveMaxPool2d(side)
