"""`images.with_differences` for bytes, compiled. It makes one pass, where torch makes seven."""

import numpy as np
import torch
from torch import Tensor

from ...memory.compiled import long_kernel

I32 = np.int32


def with_differences(stacks: Tensor, gain: int, grey: int) -> Tensor:
    """Replace each frame but the newest by its change to the next."""
    frames = stacks.contiguous().flatten(2).numpy()
    out = np.empty_like(frames)
    _fill(frames, I32(gain), I32(grey), out)
    return torch.from_numpy(out).view(stacks.shape)


@long_kernel
def _fill(frames: np.ndarray, gain: np.int32, grey: np.int32, out: np.ndarray) -> None:
    for row in range(len(frames)):
        for age in range(frames.shape[1] - 1):
            before, after, target = frames[row, age], frames[row, age + 1], out[row, age]
            for i in range(len(target)):
                change = I32(gain * I32(I32(after[i]) - I32(before[i])))
                target[i] = min(max(I32(grey + change), I32(0)), I32(255))
        newest, target = frames[row, -1], out[row, -1]
        for i in range(len(target)):
            target[i] = newest[i]
