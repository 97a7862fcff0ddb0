"""From an observation to a vector of features, with an encoder for each kind of space."""

import copy
import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from ...configs import AgentConfig
from ...memory.nest import Nest, leaves, map_leaves
from .images import SMALLEST_PICTURE, Image, Impala, Pixels, has_units, holds_pixels, image_axes
from .scaling import InputScaling

READABLE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def leaf_spaces(space: Space) -> Nest:
    """Return the array spaces within `space`, arranged as its values are."""
    if isinstance(space, spaces.Dict):
        return {key: leaf_spaces(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(leaf_spaces, space))
    if not isinstance(space, READABLE):
        raise ValueError(f"DQN cannot read a {type(space).__name__} observation. Make it a Box.")
    return space


def example_batch(space: Space) -> Nest:
    """Return two observations as tensors, for finding shapes."""

    def example(leaf: Any) -> Tensor:
        return torch.as_tensor(np.full((2, *leaf.shape), getattr(leaf, "start", 0), leaf.dtype))

    return map_leaves(example, leaf_spaces(space))


def random_batch(space: Space, rng: np.random.Generator, rows: int) -> Nest:
    """Return random observations, for comparing two ways to compute on them."""

    def draw(leaf: Any) -> np.ndarray:
        if leaf.dtype.kind == "f":
            return rng.normal(size=(rows, *leaf.shape)).clip(leaf.low, leaf.high).astype(leaf.dtype)
        leaf = copy.deepcopy(leaf)
        leaf.seed(int(rng.integers(2**31)))
        return np.array([leaf.sample() for _ in range(rows)], leaf.dtype)

    return map_leaves(draw, leaf_spaces(space))


def make_encoder(space: Space, config: AgentConfig, is_flat: bool = False) -> nn.Module:
    """Return the encoder that suits the space. With `is_flat`, it has no weights."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return Joined(leaf_spaces(space), config, is_flat)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return OneHot(space)
    axes = image_axes(leaf_spaces(space).shape)
    if is_flat or not axes:
        return Flat(space, config)
    return Impala(space, axes, config) if config.impala_width else Image(space, axes, config)


def scaled_parts(encoder: nn.Module, obs: Nest) -> Iterator[tuple[InputScaling, np.ndarray]]:
    """Yield each scaling in an encoder, with the rows of `obs` that it standardises."""
    if isinstance(encoder, Joined):
        for part, own in encoder.pairs(obs):
            yield from scaled_parts(part, own)
    elif isinstance(encoder, Flat) and encoder.scaling:
        yield encoder.scaling, obs.reshape(len(obs), -1)
    elif isinstance(encoder, Pixels) and encoder.scaling:
        yield encoder.scaling, obs.transpose(encoder.axis_order).reshape(-1, encoder.channels)


def has_picture(space: Space) -> bool:
    """Return whether any part of the space is an image that is larger than a grid."""
    shapes = [(leaf.shape, image_axes(leaf.shape)) for leaf in leaves(leaf_spaces(space))]
    return any(axes and min(shape[a] for a in axes) >= SMALLEST_PICTURE for shape, axes in shapes)


class Flat(nn.Module):
    """Passes on the observation's own numbers, standardised or, if they are bytes, scaled."""

    def __init__(self, space: Any, config: AgentConfig) -> None:
        super().__init__()
        self.width = math.prod(space.shape)
        self.pixels = (config.pixel_offset, config.pixel_scale) if holds_pixels(space) else None
        self.scaling = InputScaling(self.width) if has_units(space, config) else None

    def forward(self, obs: Tensor) -> Tensor:
        if self.scaling:
            return self.scaling(obs.reshape(obs.shape[0], self.width))
        x = obs.reshape(obs.shape[0], self.width).float()
        return (x - self.pixels[0]) / self.pixels[1] if self.pixels else x


class OneHot(nn.Module):
    """A one-hot vector for each discrete value, side by side."""

    offsets: Tensor

    def __init__(self, space: Any) -> None:
        super().__init__()
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(int)
        self.width = int(sizes.sum())
        offsets = np.cumsum(sizes) - sizes - np.ravel(space.start).astype(int)
        self.register_buffer("offsets", torch.as_tensor(offsets), persistent=False)

    def forward(self, obs: Tensor) -> Tensor:
        ones = obs.reshape(obs.shape[0], len(self.offsets)).long() + self.offsets
        zeros = obs.new_zeros((obs.shape[0], self.width), dtype=torch.float32)
        return zeros.scatter(1, ones, 1.0)


class Joined(nn.Module):
    """The features of each part of a Dict or a Tuple, side by side."""

    def __init__(self, parts: Nest, config: AgentConfig, is_flat: bool) -> None:
        super().__init__()
        self._spaces = parts
        self.parts = nn.ModuleList(make_encoder(space, config, is_flat) for space in leaves(parts))

    def pairs(self, obs: Nest) -> Iterator[tuple[nn.Module, Any]]:
        """Yield each part's encoder and observation."""
        in_order = map_leaves(lambda _, leaf: leaf, self._spaces, obs)  # By key, in our order.
        return zip(self.parts, leaves(in_order), strict=True)

    def forward(self, obs: Nest) -> Tensor:
        return torch.cat([encoder(part) for encoder, part in self.pairs(obs)], dim=1)


class Custom(nn.Module):
    """A user's encoder. It gets discrete parts as int64, and all others as unscaled float32."""

    def __init__(self, module: nn.Module, space: Space) -> None:
        super().__init__()
        self.module = module
        self._spaces = leaf_spaces(space)
        self._given_in_eval = {name for name, layer in module.named_modules() if not layer.training}

    def forward(self, obs: Nest) -> Tensor:
        features = self.module(map_leaves(_as_input, self._spaces, obs))
        if not isinstance(features, Tensor):
            raise ValueError(
                f"your network returns a {type(features).__name__}, and must return one tensor of "
                "shape (rows, features). It sees one step at a time, so in place of an LSTM or a "
                "GRU that remembers earlier steps, set recurrent=True."
            )
        return features.flatten(1)

    def train(self, mode: bool = True) -> Self:
        """Set the mode, but leave in eval mode the layers that are frozen or were given in it."""
        super().train(mode)
        for name, layer in self.module.named_modules() if mode else ():
            learns = [parameter.requires_grad for parameter in layer.parameters()]
            if learns and not any(learns):
                layer.eval()
            elif name in self._given_in_eval:
                layer.training = False
        return self


def _as_input(space: Space, leaf: Tensor) -> Tensor:
    is_discrete = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
    return leaf.long() if is_discrete else leaf.float()
