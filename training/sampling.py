"""Where the next batch comes from: the memory, and then a list of transforms."""

import io
import math
from typing import Any, Protocol

import numpy as np
from gymnasium import Space
from torch import Tensor

from ..agents.networks.encoders import leaf_spaces
from ..agents.networks.images import SMALLEST_PICTURE, holds_pixels, image_axes
from ..agents.policy import SEAT
from ..configs import Config
from ..memory import Batch, Hindsight, ReplayMemory, Sequences
from ..memory.compiled import long_kernel
from ..memory.nest import Nest, leaves, map_leaves
from . import schedules
from .envs.goals import GoalFunctions
from .errors import RunError
from .schedules import AUGMENTATION, generator

BURST_BYTES = 2**20  # Of observations sampled at once: more would fall out of the cache.
ONE = 4096  # A gain of 1. Gains are whole numbers, so that pictures stay bytes.


class Transform(Protocol):
    """Changes each batch after it has been drawn."""

    def __call__(self, batch: Batch) -> Batch: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Sampler:
    """Draws a run's batches, and hands their errors back as priorities.

    Attributes:
        memories: The run's own and, if there are demonstrations, one that fills a fixed share of
            each batch. `preload` fills the last.
    """

    def __init__(
        self,
        config: Config,
        memories: list[ReplayMemory],
        space: Space,
        goals: GoalFunctions | None = None,
    ) -> None:
        self.memories = memories
        is_augmented = config.augment_shift or config.augment_intensity
        self.transforms: list[Transform] = [Augmentation(config, space)] if is_augmented else []
        self.config = config
        self._goals = goals
        self._views = list(map(self._view_of, memories))
        self._options = {"skip_newest": config.skip_newest} if config.skip_newest else {}

    def _view_of(self, memory: ReplayMemory) -> Any:
        """Return what draws from the memory: its transitions, its sequences or relabelled rows."""
        config, goals = self.config, self._goals
        if goals:
            return Hindsight(memory, goals.reward, goals.terminated, share=config.hindsight_share)
        if config.recurrent:
            return Sequences(memory, config.sequence_length, config.burn_in)
        return memory

    def most_updates(self) -> int:
        """Return how many updates' batches may be drawn at once."""
        if self.config.prioritized or self.config.recurrent:  # Each update changes the next draw.
            return 1
        batch_bytes = self.config.batch_size * self.memories[0].observation_bytes
        return max(1, BURST_BYTES // max(1, batch_bytes))

    def sample(self, updates: int, step: int) -> Batch:
        """Return the batches of that many updates, joined."""
        config = self.config
        if config.anneal_steps:  # A memory makes its windows as it samples, for old rows too.
            for memory in self.memories:
                memory.n_step, memory.gamma = schedules.horizon(config, step)
        options = self._options | {"beta": schedules.beta(config, step)}
        if config.demonstration_share:
            batch = self._with_demonstrations(updates, options)
        else:
            batch = self._views[0].sample(updates * config.batch_size, **options)
        for transform in self.transforms:
            batch = transform(batch)
        return for_the_mover(batch, config)

    def _with_demonstrations(self, updates: int, options: dict[str, Any]) -> Batch:
        """Give each update's part of the rows its own share of demonstrations."""
        rows = updates * self.config.batch_size
        shown = self._views[1].sample(updates * self.config.demonstrations_in_a_batch, **options)
        shown.key = _swapped(shown.key)
        joined = Batch.join([shown, self._views[0].sample(rows - len(shown), **options)])
        places = [part.reshape(updates, -1) for part in np.split(np.arange(rows), [len(shown)])]
        return joined[np.hstack(places).ravel()]

    def report(self, keys: np.ndarray, errors: Tensor) -> None:
        """Turn the errors of a batch into priorities."""
        owners = self._views if self.config.recurrent else self.memories
        owners[0].update_priorities(keys, errors)
        if self.config.demonstration_share:
            owners[1].update_priorities(_swapped(keys), errors)

    def state_dict(self) -> dict[str, Any]:
        """Return all but the run's own memory, which a checkpoint holds anyway."""
        demonstrations = None
        if self.config.demonstration_share:
            self.memories[1].save(file := io.BytesIO())
            demonstrations = np.frombuffer(file.getbuffer(), np.uint8)
        return {
            "demonstrations": demonstrations,
            "hindsight": [view.state_dict() for view in self._views if self._goals],
            "transforms": [transform.state_dict() for transform in self.transforms],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""
        if self.config.demonstration_share:
            self.memories[1] = ReplayMemory.load(io.BytesIO(state["demonstrations"]))
            self._views[1] = self._view_of(self.memories[1])
        pairs = [*zip(self._views, state["hindsight"], strict=True)] if self._goals else []
        for piece, own in (*pairs, *zip(self.transforms, state["transforms"], strict=True)):
            piece.load_state_dict(own)


def for_the_mover(batch: Batch, config: Config) -> Batch:
    """Give a batch the signs of negamax, in a game that is learned that way.

    There the memory holds one stream of both players' moves, with the first seat's rewards. What a
    position is worth to one player it costs the other, so the discount turns negative between them.
    """
    if config.sides == "negamax":
        sign, next_sign = (np.float32(1 - 2 * obs[SEAT]) for obs in (batch.obs, batch.next_obs))
        batch.reward, batch.discount = sign * batch.reward, sign * next_sign * batch.discount
    return batch


def _swapped(keys: np.ndarray) -> np.ndarray:
    """Mirror keys about -1, which is no row. A memory skips negative keys, so it finds its own."""
    return -2 - keys


class Augmentation:
    """Shifts and dims pictures. Each obs and next_obs gets one draw, for all of its frames."""

    def __init__(self, config: Config, space: Space) -> None:
        self._config = config
        self._rng = generator(config, AUGMENTATION)
        self._spaces = leaf_spaces(space)
        if not any(map(_picture_axes, leaves(self._spaces))):
            raise RunError(
                f"augment_shift and augment_intensity need a picture: uint8 pixels from 0 to 255, "
                f"at least {SMALLEST_PICTURE} on each side. The observation is {space}."
            )

    def __call__(self, batch: Batch) -> Batch:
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
        return {"generator": self._rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rng.bit_generator.state = state["generator"]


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
