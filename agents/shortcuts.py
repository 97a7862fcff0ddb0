"""Faster ways to do two things on a CPU. Each gives what the plain torch line beside it gives."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..memory.compiled import kernel

SMALLEST_ONEDNN_PRODUCT = 3_000_000  # Multiplications. A call costs 25 microseconds to set up.


def may_bypass_torch(x: Tensor) -> bool:
    """An export to another format records only torch's own operations."""
    return x.is_cpu and not (torch.jit.is_tracing() or torch.compiler.is_compiling())


def channels_last_pixels(image: Tensor, offset: float, scale: float) -> Tensor:
    """`(image - offset) / scale` as dense float32, for (batch, height, width, channels)."""
    planes = image.permute(0, 3, 1, 2)
    if (
        may_bypass_torch(image)
        and image.dtype == torch.uint8
        and image.shape[3] == 4
        and planes.is_contiguous()
    ):
        out = torch.empty(image.shape, dtype=torch.float32)
        _interleave(planes.flatten(2).numpy(), out.flatten(1).numpy(), offset, 1 / scale)
        return out
    out = image.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    return out.sub_(offset).mul_(1 / scale)


@kernel
def _interleave(planes: np.ndarray, out: np.ndarray, offset: float, factor: float) -> None:
    """Torch takes twenty times as long over a stack of four frames."""
    shift, scale = np.float32(offset), np.float32(factor)
    for i in range(len(planes)):
        source, target = planes[i], out[i]
        for pixel in range(planes.shape[2]):
            for frame in range(4):
                target[4 * pixel + frame] = (np.float32(source[frame, pixel]) - shift) * scale


def _onednn_is_faster() -> bool:
    """Torch multiplies matrices with MKL, which leaves AVX-512 unused on AMD processors."""
    cpu = Path("/proc/cpuinfo")
    has_kernel = torch.backends.mkldnn.is_available() and hasattr(
        torch.ops.mkldnn, "_linear_pointwise"
    )
    if not (has_kernel and cpu.exists() and torch.backends.cpu.get_cpu_capability() == "AVX512"):
        return False
    with cpu.open() as lines:
        return "AuthenticAMD" in lines.read(200)


USE_ONEDNN = _onednn_is_faster()


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    is_large = len(x) > 1 and len(x) * math.prod(weight.shape) >= SMALLEST_ONEDNN_PRODUCT
    if USE_ONEDNN and is_large and may_bypass_torch(x) and bias.shape == weight.shape[:1]:
        return _Linear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        return _onednn(x, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        x, weight = context.saved_tensors
        for_x = _onednn(gradient, weight.t()) if context.needs_input_grad[0] else None
        return for_x, _onednn(gradient.t(), x.t()), gradient.sum(0)
