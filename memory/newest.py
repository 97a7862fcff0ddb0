"""The newest rows of a compact memory, whose frames are still patches in a heap."""

import numpy as np

from . import codec, packing
from .frames import Frames
from .layout import Layout


class Newest:
    """Its rows have consecutive keys from `first_key`. A row's place is its distance from that."""

    def __init__(self, layout: Layout, size: int, compress: bool, first_key: int) -> None:
        self.first_key = first_key
        self.frames = Frames(layout, size, compress)
        self.ids = np.zeros((size, 2, layout.frames), np.uint32)
        self.episodes = np.zeros(size, np.int32)  # The place of each row's first step in here.
        self.counter = np.zeros(1, np.int64)  # An array, so that compiled code can add to it.

    def __len__(self) -> int:
        return self.counter.item()

    @property
    def nbytes(self) -> int:
        """The bytes of RAM in use."""
        return self.frames.nbytes + self.ids.nbytes + self.episodes.nbytes

    def groups(self, leaf: int) -> tuple[np.ndarray, np.ndarray]:
        """A leaf's frames, each once and episode by episode, as a row of bytes for each group.

        Also returns the frames' numbers in that order, in the shape of the leaf's `ids`.
        """
        frames, nbytes, _, column, _ = self.frames.leaves[leaf].tolist()
        order = self.episodes[: len(self)].argsort(kind="stable")
        ids = self.ids[order, :, column : column + frames]
        distinct, first_uses, inverse = np.unique(ids.ravel(), True, True)
        by_use = first_uses.argsort()
        numbers = np.empty(ids.shape, np.uint16)
        numbers[order] = by_use.argsort()[inverse].reshape(ids.shape)
        size = packing.frames_in_a_group(nbytes)
        padded = np.pad(distinct[by_use], (0, -len(distinct) % size), "edge")
        return self._decoded(leaf, padded).reshape(len(padded) // size, size * nbytes), numbers

    def _decoded(self, leaf: int, ids: np.ndarray) -> np.ndarray:
        """The codec reads pairs, so the first half stand for obs and the rest for next_obs."""
        single = self.frames.leaves[leaf : leaf + 1].copy()
        single["frames"] = 1
        single["column"] = 0
        nbytes = single["nbytes"].item()
        pairs = np.ascontiguousarray(
            np.pad(ids, (0, len(ids) % 2), "edge").reshape(2, -1, 1).swapaxes(0, 1)
        )
        places = np.arange(len(pairs))
        out = np.empty(pairs.size * nbytes + codec.SLACK, np.uint8)
        codec.read_frames(
            self.frames.data, self.frames.shift, single, 0, pairs, places, places, out
        )
        return out[: len(ids) * nbytes]
