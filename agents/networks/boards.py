"""The encoder for a game whose actions are places on its board."""

import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary, Space
from torch import Tensor

from ...configs import AgentConfig
from ...memory.nest import Nest, leaves
from .encoders import Joined, has_picture, leaf_spaces
from .images import Image, image_axes
from .scaling import InputScaling


def board_axes(space: Space) -> tuple[int, int] | None:
    """Return the axes of height and width, if the space is a grid and no picture."""
    is_array = isinstance(space, Box | MultiBinary) and not has_picture(space)
    return image_axes(space.shape or ()) if is_array else None


def places(size: tuple[int, ...], actions: int) -> np.ndarray | None:
    """Return bools of shape (actions, squares), if there is an action for each square or column.

    One action more than there are squares is a pass.
    """
    height, width = size
    if actions - height * width in (0, 1):
        return np.eye(actions, height * width, dtype=bool)
    return np.tile(np.eye(width, dtype=bool), height) if actions == width else None


class Places(Joined):
    """Gives features of shape (rows, actions, features), so that actions share the dense layers.

    An action's features are those of its own squares, those of the whole board, and the other parts
    of the observation. What is learned of one place then holds for every other.
    """

    pooling: Tensor

    def __init__(self, space: Space, actions: int, config: AgentConfig) -> None:
        spaces = leaf_spaces(space)
        super().__init__(spaces, config, is_flat=False)
        boards = [part for part in self.parts if isinstance(part, Image)]
        own = places(boards[0].size, actions) if len(boards) == 1 else None
        has_strides = any(stride > 1 for *_, stride in config.convolutions)
        if own is None or has_strides or not config.same_padding:
            raise ValueError(
                "board_head needs one grid, an action for each of its squares or columns, and "
                "convolutions with same_padding and strides of 1. Turn it off."
            )
        if config.scaling:  # An empty square then differs from the padding beyond the edge.
            boards[0].scaling = InputScaling(boards[0].channels)
        weights = own / np.sqrt(own.sum(axis=1, keepdims=True).clip(1))
        self.register_buffer("pooling", torch.from_numpy(np.float32(weights)), persistent=False)
        mask = spaces.get(config.mask_key) if isinstance(spaces, dict) else None
        self._is_read = [part is not mask for part in leaves(spaces)]

    def forward(self, obs: Nest) -> Tensor:
        shared = []
        for (encoder, part), is_read in zip(self.pairs(obs), self._is_read, strict=True):
            if isinstance(encoder, Image):
                own = self.pooling @ encoder(part).unflatten(1, (self.pooling.shape[1], -1))
                shared.append(own.mean(dim=1))
            elif is_read:
                shared.append(encoder(part))
        return torch.cat([own, torch.cat(shared, dim=1)[:, None].expand(-1, own.shape[1], -1)], 2)
