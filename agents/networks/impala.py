"""The residual encoder of IMPALA (Espeholt et al. 2018, figure 3)."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import spectral_norm

from ...configs import AgentConfig
from .images import Pixels

CHANNELS = (16, 32, 32)  # Of the three stages, at a width of 1.
POWER_ITERATIONS = 15  # As many as torch makes for a new layer.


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
    return AdaptiveMaxPool(left, side)


class AdaptiveMaxPool(nn.Module):
    """Equals torch's, which ONNX lacks and whose gradient on a GPU differs from call to call."""

    def __init__(self, size: list[int], side: int) -> None:
        super().__init__()
        self.rows, self.columns = (
            [(i * length // side, math.ceil((i + 1) * length / side)) for i in range(side)]
            for length in size
        )

    def forward(self, x: Tensor) -> Tensor:
        x = torch.stack([x[..., start:end].max(dim=3).values for start, end in self.columns], 3)
        return torch.stack([x[:, :, start:end].max(dim=2).values for start, end in self.rows], 2)


@torch.no_grad()
def estimate_spectral_norms(network: nn.Module) -> None:
    """Bring every spectral norm up to date, after its weights were drawn anew."""
    for layer in network.modules():
        if isinstance(layer, parametrize.ParametrizationList):
            layer.train()  # Each call then takes a step of the power iteration.
            for _ in range(POWER_ITERATIONS):
                layer()
            layer.eval()
