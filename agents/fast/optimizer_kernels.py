"""The steps of optimizers.py, compiled, each as one pass over flat arrays.

`state` is the weights, their means and their squares. `scale` multiplies the gradient.
"""

import functools
from typing import Any

import numpy as np
import torch

from ...memory.compiled import long_kernel, vectorized
from .. import optimizers
from . import guard

F32 = np.float32


@vectorized
def adam(
    state: Any, gradient: np.ndarray, scale: Any, rate: float, eps: float, step: float
) -> None:
    """Take one step of Adam, in place, on the gradient times `scale`."""
    weights, means, squares = state
    size, correction = F32(rate / (1 - 0.9**step)), F32(1 / np.sqrt(1 - 0.999**step))
    for i in range(len(gradient)):
        grad = gradient[i] * scale
        mean = means[i] + F32(0.1) * (grad - means[i])
        square = F32(0.999) * squares[i] + F32(0.001) * grad * grad
        weights[i] -= size * mean / (np.sqrt(square) * correction + F32(eps))
        means[i], squares[i] = mean, square


@vectorized
def rmsprop(
    state: Any, gradient: np.ndarray, scale: Any,
    rate: float, decay: float, eps: float, eps_inside_root: bool,
) -> None:  # fmt: skip
    """Take one step of centred RMSprop, in place, on the gradient times `scale`."""
    weights, means, squares = state
    inside, outside = F32(eps * eps_inside_root), F32(eps * (not eps_inside_root))
    for i in range(len(weights)):
        grad = gradient[i] * scale
        mean = means[i] + F32(1 - decay) * (grad - means[i])
        square = F32(decay) * squares[i] + F32(1 - decay) * grad * grad
        variance = max(square - mean * mean, F32(1e-37))
        weights[i] -= F32(rate) * grad / (np.sqrt(variance + inside) + outside)
        means[i], squares[i] = mean, square


def rmsprop_on_tensors(*arguments: Any) -> bool:
    """Do what `optimizers.rmsprop` does, or return False if torch has to do it."""
    return not (guard.RMSPROP.replaced() or _objection()) and _rmsprop_on_tensors(*arguments)


@functools.cache
def _objection() -> str:
    def by(function: Any) -> list[torch.Tensor]:
        tensors = list(torch.rand(4, 64, generator=torch.Generator().manual_seed(0)))
        tensors[3] += 1  # A mean of squares is never below the square of the mean.
        for eps_inside_root in (True, False):
            function(*([tensor] for tensor in tensors), 1.0, 0.9, 0.1, eps_inside_root)
        return tensors

    return guard.self_check(
        "rmsprop", lambda: by(_rmsprop_on_tensors), lambda: by(optimizers.rmsprop)
    )


def _rmsprop_on_tensors(*arguments: Any) -> bool:
    groups = list(zip(*arguments[:4], strict=True))
    settings = arguments[4:]
    for group in groups:
        # The last was made by zeros_like, so it has no gaps, and nor has one with its strides.
        wanted = True, torch.float32, group[-1].shape, group[-1].stride()
        if any((t.is_cpu, t.dtype, t.shape, t.stride()) != wanted for t in group):
            return False
    for group in groups:
        weights, gradient, means, squares = (t.detach().numpy().ravel("K") for t in group)
        _rmsprop_kernel((weights, means, squares), gradient, *settings)
    return True


@long_kernel
def _rmsprop_kernel(state: Any, gradient: np.ndarray, *settings: Any) -> None:
    rmsprop(state, gradient, F32(1), *settings)
