"""From an observation to a vector of features, by a rule for each kind of space."""

import math
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.nn import functional as F

from ..configs import AgentConfig
from ..memory.nest import Nest, leaves, map_leaves
from . import convolutions
from .convolutions import Pads
from .shortcuts import channels_last_pixels

NATURE_CNN = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # Channels, kernel, stride (Mnih et al. 2015).
GRID_CNN = ((16, 3, 1),)  # MinAtar's (Young and Tian 2019).
SMALLEST_GRID, SMALLEST_IMAGE = 5, 36
MOST_FEATURES = 8192
Layers = tuple[tuple[int, int, int], ...]


def leaf_spaces(space: Space) -> Nest:
    if isinstance(space, spaces.Dict):
        return {key: leaf_spaces(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(leaf_spaces, space))
    if not isinstance(
        space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
    ):
        raise ValueError(f"DQN cannot read a {type(space).__name__} observation. Make it a Box.")
    return space


def make_encoder(space: Space, config: AgentConfig) -> nn.Module:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return Joined(leaf_spaces(space), config)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return OneHot(space)
    axes = image_axes(leaf_spaces(space).shape)
    return Image(space, axes, config) if axes else Flat(space, config)


def has_image(space: Space) -> bool:
    shapes = [(leaf.shape, image_axes(leaf.shape)) for leaf in leaves(leaf_spaces(space))]
    return any(axes and min(shape[a] for a in axes) >= SMALLEST_IMAGE for shape, axes in shapes)


def image_axes(shape: tuple[int, ...]) -> tuple[int, int] | None:
    """The axes of height and width, if this is an image or a grid. All others are channels."""
    n = len(shape)
    if n < 3:
        return (0, 1) if n == 2 and min(shape) >= SMALLEST_IMAGE else None
    a, b, c = shape[-3:]
    channels_last = a == b if b in (a, c) else c < a
    axes = (n - 3, n - 2) if channels_last else (n - 2, n - 1)
    return axes if min(shape[axis] for axis in axes) >= SMALLEST_GRID else None


def _holds_pixels(space: Any) -> bool:
    return isinstance(space, spaces.Box) and space.low.min() == 0 and space.high.max() == 255


class Flat(nn.Module):
    def __init__(self, space: Space, config: AgentConfig) -> None:
        super().__init__()
        self.pixels = (config.pixel_offset, config.pixel_scale) if _holds_pixels(space) else None

    def forward(self, obs: Tensor) -> Tensor:
        x = (obs if obs.ndim == 2 else obs.reshape(len(obs), -1)).float()
        return (x - self.pixels[0]) / self.pixels[1] if self.pixels else x


class OneHot(nn.Module):
    offsets: Tensor

    def __init__(self, space: Any) -> None:
        super().__init__()
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(int)
        self._width = int(sizes.sum())
        offsets = np.cumsum(sizes) - sizes - np.ravel(space.start).astype(int)
        self.register_buffer("offsets", torch.as_tensor(offsets), persistent=False)

    def forward(self, obs: Tensor) -> Tensor:
        ones = obs.reshape(len(obs), -1).long() + self.offsets
        return torch.zeros(len(obs), self._width, device=obs.device).scatter_(1, ones, 1.0)


class Image(nn.Module):
    """Convolutions, with channels last in memory: processors run that layout faster."""

    def __init__(self, space: Any, axes: tuple[int, int], config: AgentConfig) -> None:
        super().__init__()
        self.size = (space.shape[axes[0]], space.shape[axes[1]])
        channel_axes = [axis for axis in range(len(space.shape)) if axis not in axes]
        self._order = (0, *(axis + 1 for axis in (*axes, *channel_axes)))
        channels = math.prod(space.shape[axis] for axis in channel_axes)
        self.layers, pads = _convolutions(channels, self.size, config)
        # Conv2d pads both ends alike, which can leave an odd row and column to add first.
        self._odd_pads = [(0, right - left, 0, bottom - top) for left, right, top, bottom in pads]
        self._config, self._compiled = config, None
        self.is_picture = _holds_pixels(space) and min(self.size) >= SMALLEST_IMAGE
        # Bytes in a small grid may be pixels, or codes such as MiniGrid's 0 to 10. Both fit a log.
        self._takes_log = _holds_pixels(space) and not self.is_picture
        if self.is_picture:
            self._compiled = convolutions.compiled(self.layers, pads, self.size, config)

    def forward(self, obs: Tensor) -> Tensor:
        image = obs.permute(self._order).reshape(len(obs), *self.size, -1)
        if self._compiled and (features := self._compiled.features(image)) is not None:
            return features  # The same as below, but faster.
        x, halved = self._scaled(image).permute(0, 3, 1, 2), self._config.bfloat16
        with torch.autocast(x.device.type, torch.bfloat16) if halved else nullcontext():
            for layer, pads in zip(self.layers, self._odd_pads, strict=True):
                x = layer(F.pad(x, pads) if any(pads) else x).relu_()
        return x.permute(0, 2, 3, 1).flatten(1).float()

    def _scaled(self, image: Tensor) -> Tensor:
        if self.is_picture:
            return channels_last_pixels(image, self._config.pixel_offset, self._config.pixel_scale)
        grid = image.float().contiguous()
        return grid.log1p() if self._takes_log else grid

    def grid_rows(self, obs: np.ndarray) -> np.ndarray:
        """What the first layer reads of a grid, for fused.py: a row for each observation."""
        rows = np.array(obs.transpose(self._order), np.float32, order="C").reshape(len(obs), -1)
        return np.log1p(rows) if self._takes_log else rows


def _convolutions(
    channels: int, size: tuple[int, ...], config: AgentConfig
) -> tuple[nn.ModuleList, list[Pads]]:
    """The layers, and all the padding of each."""
    layers, all_pads = nn.ModuleList(), list[Pads]()
    for width, kernel, stride in config.convolutions or default_convolutions(size):
        pads = [same_padding(side, kernel, stride) * config.same_padding for side in size]
        if min(size) + min(pads) < kernel:
            raise ValueError(
                f"a kernel of {kernel} does not fit in {size}. Use fewer convolutions."
            )
        size = tuple((s + pad - kernel) // stride + 1 for s, pad in zip(size, pads, strict=True))
        top, left = pads[0] // 2, pads[1] // 2
        layers.append(nn.Conv2d(channels, width, kernel, stride, (top, left)))
        all_pads.append((left, pads[1] - left, top, pads[0] - top))
        channels = width
    return layers.to(memory_format=torch.channels_last), all_pads  # type: ignore[call-overload]


def same_padding(side: int, kernel: int, stride: int) -> int:
    """The padding, on both ends together, that leaves ceil(side / stride) outputs."""
    return max(0, (math.ceil(side / stride) - 1) * stride + kernel - side)


def default_convolutions(size: tuple[int, ...]) -> Layers:
    """The usual ones, and then as many halvings as a large image needs."""
    layers: Layers = NATURE_CNN if min(size) >= SMALLEST_IMAGE else GRID_CNN
    while True:
        sides = size
        for _, kernel, stride in layers:
            sides = tuple((side - kernel) // stride + 1 for side in sides)
        if layers[-1][0] * math.prod(sides) <= MOST_FEATURES or min(sides) < 3:
            return layers
        layers = (*layers, (64, 3, 2))


class Joined(nn.Module):
    """The features of each part of a Dict or a Tuple, side by side."""

    def __init__(self, parts: Nest, config: AgentConfig) -> None:
        super().__init__()
        self._spaces = parts
        self.parts = nn.ModuleList(make_encoder(space, config) for space in leaves(parts))

    def forward(self, obs: Nest) -> Tensor:
        inputs = leaves(
            map_leaves(lambda _, leaf: leaf, self._spaces, obs)
        )  # By key, not by order.
        return torch.cat([part(x) for part, x in zip(self.parts, inputs, strict=True)], dim=1)


class Custom(nn.Module):
    """A user's encoder. It gets discrete parts as int64, and all others as unscaled float32."""

    def __init__(self, module: nn.Module, space: Space) -> None:
        super().__init__()
        self.module, self._spaces = module, leaf_spaces(space)

    def forward(self, obs: Nest) -> Tensor:
        return self.module(map_leaves(_as_input, self._spaces, obs)).flatten(1)


def _as_input(space: Space, leaf: Tensor) -> Tensor:
    return (
        leaf.long() if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) else leaf.float()
    )
