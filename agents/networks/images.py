"""The encoders for pictures and grids: plain convolutions, and IMPALA's residual ones."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import spectral_norm

from ...configs import AgentConfig
from .scaling import InputScaling

Layers = tuple[tuple[int, int, int], ...]  # Channels, kernel and stride of each convolution.
Pads = tuple[int, ...]  # Left, right, top, bottom.

NATURE_CNN = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # Mnih et al. 2015.
GRID_CNN = ((16, 3, 1),)  # MinAtar's (Young and Tian 2019).
SMALLEST_GRID = 5
SMALLEST_PICTURE = 36
MOST_FEATURES = 8192


def image_axes(shape: tuple[int, ...]) -> tuple[int, int] | None:
    """Return the axes of height and width, if this is a picture or a grid.

    All others are channels.
    """
    n = len(shape)
    if n < 3:
        return (0, 1) if n == 2 and min(shape) >= SMALLEST_PICTURE else None
    a, b, c = shape[-3:]
    channels_last = a == b if b in (a, c) else c < a
    axes = (n - 3, n - 2) if channels_last else (n - 2, n - 1)
    return axes if min(shape[axis] for axis in axes) >= SMALLEST_GRID else None


def holds_pixels(space: Any) -> bool:
    """Return whether the space's values run from 0 to 255."""
    return isinstance(space, spaces.Box) and space.low.min() == 0 and space.high.max() == 255


def has_units(space: Any, config: AgentConfig) -> bool:
    """Return whether the space's values are to be standardised."""
    if not (config.scaling and isinstance(space, spaces.Box)):
        return False
    are_flags = space.dtype.kind != "f" and space.low.min() == 0 and space.high.max() == 1
    return not are_flags


def with_differences(stacks: Tensor, gain: int, grey: int) -> Tensor:
    """Replace each frame but the newest by its change to the next. Frames lie along axis 1.

    The frames of a stack are nearly equal, and a network takes long to learn to subtract them. The
    result is a picture again: it is `grey` where nothing moved, and is cut off at 0 and 255.
    """
    frames = stacks.float()  # Bytes would wrap around, and ONNX Runtime cannot clip int16.
    changes = (frames[:, 1:] - frames[:, :-1]).mul_(gain).add_(grey).clamp_(0, 255)
    return torch.cat([changes.to(stacks.dtype), stacks[:, -1:]], dim=1)


class Pixels(nn.Module):
    """What all encoders of images share. Channels lie last in memory, which runs faster."""

    def __init__(self, space: Any, axes: tuple[int, int], config: AgentConfig) -> None:
        super().__init__()
        self.shape = space.shape
        self.size = (space.shape[axes[0]], space.shape[axes[1]])
        channel_axes = [axis for axis in range(len(space.shape)) if axis not in axes]
        self.axis_order = (0, *(axis + 1 for axis in (*axes, *channel_axes)))
        self.channels = math.prod(space.shape[axis] for axis in channel_axes)
        self.is_picture = holds_pixels(space) and min(self.size) >= SMALLEST_PICTURE
        # Bytes in a small grid may be pixels, or codes such as MiniGrid's 0 to 10. Both fit a log.
        self.takes_log = holds_pixels(space) and not self.is_picture
        is_stack = self.is_picture and 0 in channel_axes and space.shape[0] > 1
        self.gain = config.frame_differences if is_stack else 0
        # The network reads 0 where nothing moved, unless that would leave the changes no room.
        self.grey = min(max(round(config.pixel_offset), 64), 191)
        self.uses_bfloat16 = config.bfloat16
        is_scaled = has_units(space, config) and not holds_pixels(space)
        self.scaling = InputScaling(self.channels) if is_scaled else None
        self._config = config

    def _prepared(self, obs: Tensor) -> Tensor:
        """Turn observations into floats of shape (rows, channels, height, width)."""
        if self.gain:
            obs = with_differences(obs, self.gain, self.grey)
        return self._scaled(self._channels_last(obs)).permute(0, 3, 1, 2)

    def _channels_last(self, obs: Tensor) -> Tensor:
        return obs.permute(self.axis_order).reshape(-1, *self.size, self.channels)

    def _scaled(self, image: Tensor) -> Tensor:
        if self.scaling:
            return self.scaling(image).contiguous()
        x = image.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        if self.is_picture:
            return (x - self._config.pixel_offset).mul_(1 / self._config.pixel_scale)
        return x.log1p() if self.takes_log else x

    def _precision(self, x: Tensor) -> AbstractContextManager:
        if self.uses_bfloat16:
            return torch.autocast(x.device.type, torch.bfloat16)
        return nullcontext()


class Image(Pixels):
    """Convolutions with ReLUs."""

    def __init__(self, space: Any, axes: tuple[int, int], config: AgentConfig) -> None:
        super().__init__(space, axes, config)
        self.layers, self.pads = _convolutions(self.channels, self.size, config)
        # A faster equal of `convolve`, which returns None when it steps aside.
        self.shortcut: Callable[[Image, Tensor], Tensor | None] | None = None

    def forward(self, obs: Tensor) -> Tensor:
        """Return features of shape (rows, features)."""
        features = self.shortcut(self, obs) if self.shortcut else None
        return self.convolve(obs) if features is None else features

    def convolve(self, obs: Tensor) -> Tensor:
        """Do the same, in plain torch."""
        x = self._prepared(obs)
        with self._precision(x):
            for layer, (left, right, top, bottom) in zip(self.layers, self.pads, strict=True):
                if (left, top) != (right, bottom):  # Conv2d itself pads both ends alike.
                    x = F.pad(x, (0, right - left, 0, bottom - top))
                x = layer(x).relu()
        return x.permute(0, 2, 3, 1).flatten(1).float()


def _convolutions(
    channels: int, size: tuple[int, ...], config: AgentConfig
) -> tuple[nn.ModuleList, list[Pads]]:
    """Return the layers, and all the padding of each."""
    layers = nn.ModuleList()
    all_pads: list[Pads] = []
    for width, kernel, stride in config.convolutions or default_convolutions(size):
        pads = [same_padding(side, kernel, stride) * config.same_padding for side in size]
        if min(size) + min(pads) < kernel:
            raise ValueError(
                f"a kernel of {kernel} does not fit in {size}. Use fewer convolutions."
            )
        size = tuple((s + pad - kernel) // stride + 1 for s, pad in zip(size, pads, strict=True))
        top = pads[0] // 2
        left = pads[1] // 2
        layers.append(nn.Conv2d(channels, width, kernel, stride, (top, left), dtype=torch.float32))
        all_pads.append((left, pads[1] - left, top, pads[0] - top))
        channels = width
    return layers.to(memory_format=torch.channels_last), all_pads  # type: ignore[call-overload]


def same_padding(side: int, kernel: int, stride: int) -> int:
    """Return the padding, on both ends together, that leaves ceil(side / stride) outputs."""
    return max(0, (math.ceil(side / stride) - 1) * stride + kernel - side)


def default_convolutions(size: tuple[int, ...]) -> Layers:
    """Return the usual ones, and then as many halvings as a large image needs."""
    layers: Layers = NATURE_CNN if min(size) >= SMALLEST_PICTURE else GRID_CNN
    while True:
        sides = size
        for _, kernel, stride in layers:
            sides = tuple((side - kernel) // stride + 1 for side in sides)
        if layers[-1][0] * math.prod(sides) <= MOST_FEATURES or min(sides) < 3:
            return layers
        layers = (*layers, (64, 3, 2))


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
        """Return features of shape (rows, features)."""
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
