"""Many arrays in one block of bytes that crosses to a GPU in one copy."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...memory.nest import Nest, leaves, rebuild
from ..devices import as_tensor

ALIGNMENT = 256  # Bytes. Kernels are chosen by their inputs' alignment, and may round differently.


def pack(arrays: Nest, pinned: bool) -> Tensor:
    """Torch reuses a pinned block only once the copy from it is done."""
    parts = leaves(arrays)
    packed = torch.empty(sum(map(_room, parts)), dtype=torch.uint8, pin_memory=pinned)
    for array, place in zip(parts, _places(packed.numpy(), parts), strict=True):
        place.view(array.dtype).reshape(array.shape)[...] = array
    return packed


def unpack(packed: Tensor, arrays: Nest) -> Nest:
    """Views of `packed`, arranged and typed like the `arrays` that went into it."""
    parts = leaves(arrays)
    views = (
        place.view(as_tensor(np.empty(0, array.dtype)).dtype).view(array.shape)
        for array, place in zip(parts, _places(packed, parts), strict=True)
    )
    return rebuild(arrays, views)


def _room(array: np.ndarray) -> int:
    return -(-array.nbytes // ALIGNMENT) * ALIGNMENT


def _places(packed: Any, parts: list[np.ndarray]) -> Iterator[Any]:
    start = 0
    for array in parts:
        yield packed[start : start + array.nbytes]
        start += _room(array)
