"""Muon (Jordan et al. 2024): momentum, with all its singular values set to about 1.

In a picture, the background has most of the variance, so a gradient says little about a small ball.
Muon steps equally far in every direction of the gradient, and so the weak ones are learned as early
as the strong ones. torch's own Muon takes no convolutions, and works in bfloat16, which is slow on
most CPUs.
"""

import math

import torch
from torch import Tensor

MOMENTUM = 0.9
# The root mean square of a step, in learning rates. It is about that of Adam (Liu et al. 2025).
STEP_SIZE = 0.3
ITERATIONS = 5
LINEAR, CUBIC, QUINTIC = 3.4445, -4.775, 2.0315  # The coefficients of Jordan et al.


def muon(weight: Tensor, gradient: Tensor, mean: Tensor, rate: float) -> None:
    """Take a step, in place. The weight counts as a matrix with a row for each output channel."""
    mean.lerp_(gradient, 1 - MOMENTUM)
    ahead = gradient.lerp(mean, MOMENTUM).flatten(1)  # Nesterov's momentum.
    size = rate * STEP_SIZE * math.sqrt(max(ahead.shape))
    weight.sub_(orthogonalized(ahead).reshape(weight.shape), alpha=size)


def orthogonalized(matrix: Tensor) -> Tensor:
    """Keep the singular vectors, and bring the singular values near 1 (Newton-Schulz iteration)."""
    if matrix.shape[0] > matrix.shape[1]:  # The products below are smaller for a wide matrix.
        return orthogonalized(matrix.T).T
    x = matrix / (matrix.norm() + 1e-12)
    for _ in range(ITERATIONS):
        square = x @ x.T
        polynomial = torch.addmm(square, square, square, beta=CUBIC, alpha=QUINTIC)
        x = torch.addmm(x, polynomial, x, beta=LINEAR)
    return x
