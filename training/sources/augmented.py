"""DrQ's augmentation (Kostrikov et al. 2020): pictures moved, and made lighter or darker."""

import math
from typing import Any

import numpy as np
from gymnasium import Space

from ...agents.networks.encoders import leaf_spaces
from ...agents.networks.images import SMALLEST_PICTURE, holds_pixels, image_axes
from ...configs import Config
from ...memory import Batch
from ...memory.compiled import long_kernel
from ...memory.nest import Nest, leaves, map_leaves
from ..errors import RunError
from ..randomness import AUGMENTATION, generator
from .plain import Source

ONE = 4096  # A gain of 1. Gains are whole numbers, so that pictures stay bytes.


class Augmented(Source):
    """Each obs and each next_obs gets a draw of its own, for all the frames of its stack."""

    def __init__(self, inner: Source, config: Config, space: Space) -> None:
        super().__init__(inner, config)
        self._rng = generator(config, AUGMENTATION)
        self._spaces = leaf_spaces(space)
        if not any(map(_picture_axes, leaves(self._spaces))):
            raise RunError(
                f"augment_shift and augment_intensity need a picture: uint8 pixels from 0 to 255, "
                f"at least {SMALLEST_PICTURE} on each side. The observation is {space}."
            )

    def draw(self, rows: int, step: int) -> Batch:
        batch = self._inner.draw(rows, step)
        batch.obs = map_leaves(self._augment, self._spaces, batch.obs)
        batch.next_obs = map_leaves(self._augment, self._spaces, batch.next_obs)
        return batch

    def _augment(self, space: Any, pictures: np.ndarray) -> Nest:
        axes = _picture_axes(space)
        if not axes:
            return pictures
        reach = self._config.augment_shift
        moves = self._rng.integers(-reach, reach + 1, (len(pictures), 2))
        gains = 1 + self._config.augment_intensity * self._rng.normal(size=len(pictures)).clip(
            -2, 2
        )
        height, width = space.shape[axes[0]], space.shape[axes[1]]
        colours = math.prod(space.shape[axes[1] + 1 :])
        planes = np.ascontiguousarray(pictures).reshape(len(pictures), -1, height, width * colours)
        out = np.empty_like(planes)
        move_and_scale(planes, colours, moves, np.rint(gains * ONE).astype(np.int32), out)
        return out.reshape(pictures.shape)

    def state_dict(self) -> dict[str, Any]:
        return {"generator": self._rng.bit_generator.state, "inner": self._inner.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rng.bit_generator.state = state["generator"]
        self._inner.load_state_dict(state["inner"])


def _picture_axes(space: Any) -> tuple[int, int] | None:
    axes = image_axes(space.shape)
    is_large = axes and min(space.shape[axis] for axis in axes) >= SMALLEST_PICTURE
    return axes if is_large and holds_pixels(space) and space.dtype == np.uint8 else None


@long_kernel
def move_and_scale(
    planes: np.ndarray, colours: int, moves: np.ndarray, gains: np.ndarray, out: np.ndarray
) -> None:
    """Fill `out` with each row's planes, moved with their edges repeated, times the row's gain."""
    rows, depth, height, width = planes.shape
    for row in range(rows):
        down = moves[row, 0]
        across = moves[row, 1] * colours
        gain = np.int32(gains[row])
        for plane in range(depth):
            for y in range(height):
                source = planes[row, plane, min(max(y + down, 0), height - 1)]
                target = out[row, plane, y]
                inside, moved = target[max(0, -across) :], source[max(0, across) :]
                for x in range(width - abs(across)):
                    inside[x] = moved[x]
                for x in range(-across):
                    target[x] = source[x % colours]
                for x in range(width - max(0, across), width):
                    target[x] = source[width - colours + x % colours]
        pixels = out[row].reshape(-1)
        for i in range(len(pixels) if gain != ONE else 0):
            pixels[i] = min(np.int32(np.int32(pixels[i]) * gain + ONE // 2) // ONE, 255)
