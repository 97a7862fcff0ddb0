"""A burst of `DQN._update` in one compiled call, for a plain network of dense layers on a CPU.

Such a network is so small that torch spends most of an update between its operations. Read the
learning rule in dqn.py: the tests hold this file to it.

All weights lie in one flat array, each layer's matrix followed by its biases. Activations have a
row per unit and a column per transition.
"""

from typing import Any

import numpy as np

from ..memory.compiled import kernel, vectorized
from .tiles import COLUMNS, ROWS, tile

ZERO, ONE = np.float32(0), np.float32(1)


@vectorized
def _matrix(array: np.ndarray) -> tuple:
    return np.int64(array.ctypes.data), array.strides[0], np.int64(4)


@vectorized
def _multiply(c: Any, a: Any, b: Any, rows: int, columns: int, depth: int) -> None:
    """c = a @ b. The rows of c and b must have room up to the next multiple of COLUMNS."""
    for column in range(0, columns, COLUMNS):
        for row in range(0, rows, ROWS):
            corner = c[0] + row * c[1] + 4 * column, c[1], c[2]
            left, right = (a[0] + row * a[1], a[1], a[2]), (b[0] + 4 * column, b[1], b[2])
            tile(corner, left, right, rows - row, depth)


@vectorized
def _forward(weights: np.ndarray, widths: np.ndarray, obs: np.ndarray, units: np.ndarray) -> None:
    at, size = 0, len(obs)
    for i in range(size):
        for j in range(widths[0]):
            units[0, j, i] = obs[i, j]
    for layer in range(1, len(widths)):
        inputs, outputs = widths[layer - 1], widths[layer]
        matrix = np.int64(weights.ctypes.data) + 4 * at, 4 * inputs, np.int64(4)
        _multiply(_matrix(units[layer]), matrix, _matrix(units[layer - 1]), outputs, size, inputs)
        at += outputs * inputs
        floor = ZERO if layer < len(widths) - 1 else np.float32(-np.inf)
        for j in range(outputs):
            row, bias = units[layer, j], weights[at + j]
            for i in range(size):
                row[i] = floor if row[i] + bias < floor else row[i] + bias
        at += outputs


@vectorized
def _backward(
    weights: np.ndarray, widths: np.ndarray, size: int, units: np.ndarray, slopes: np.ndarray,
    flipped: np.ndarray, scratch: np.ndarray, gradient: np.ndarray,
) -> None:  # fmt: skip
    """From the loss's slopes at the last layer to its gradient for every weight."""
    at = len(weights)
    for layer in range(len(widths) - 1, 0, -1):
        inputs, outputs = widths[layer - 1], widths[layer]
        at -= outputs * (inputs + 1)
        for j in range(inputs):
            for i in range(size):
                flipped[i, j] = units[layer - 1, j, i]
        above = _matrix(slopes[layer])
        _multiply(_matrix(scratch), above, _matrix(flipped), outputs, inputs, size)
        for j in range(outputs):
            total, row, target = ZERO, slopes[layer, j], gradient[at + j * inputs :]
            for i in range(size):
                total += row[i]
            gradient[at + outputs * inputs + j] = total
            for i in range(inputs):
                target[i] = scratch[j, i]
        if layer > 1:
            transposed = np.int64(weights.ctypes.data) + 4 * at, np.int64(4), 4 * inputs
            _multiply(_matrix(slopes[layer - 1]), transposed, above, inputs, size, outputs)
            for j in range(inputs):
                row, unit = slopes[layer - 1, j], units[layer - 1, j]
                for i in range(size):
                    row[i] = row[i] if unit[i] > 0 else ZERO


@vectorized
def _adam(state: np.ndarray, gradient: np.ndarray, step: float, settings: np.ndarray) -> None:
    weights, means, squares, square_sum = state[0], state[2], state[3], ZERO
    for i in range(len(gradient)):
        square_sum += gradient[i] * gradient[i]
    scale = np.float32(min(1.0, settings[2] / (np.sqrt(square_sum) + 1e-6)))
    rate, eps = np.float32(settings[0] / (1 - 0.9**step)), np.float32(settings[1])
    correction = np.float32(1 / np.sqrt(1 - 0.999**step))
    for i in range(len(gradient)):
        slope = gradient[i] * scale
        mean = means[i] + np.float32(0.1) * (slope - means[i])
        square = np.float32(0.999) * squares[i] + np.float32(0.001) * slope * slope
        weights[i] -= rate * mean / (np.sqrt(square) * correction + eps)
        means[i], squares[i] = mean, square


@kernel
def burst(
    state: np.ndarray, widths: np.ndarray, steps: float, settings: np.ndarray, size: int,
    units: np.ndarray, flipped: np.ndarray, scratch: np.ndarray, gradient: np.ndarray,
    obs: np.ndarray, action: np.ndarray, reward: np.ndarray, next_obs: np.ndarray,
    discount: np.ndarray, weight: np.ndarray, legal: np.ndarray, errors: np.ndarray,
) -> float:  # fmt: skip
    """One update for each `size` transitions. Fills `errors`, and returns the mean loss.

    `state` is the online weights, the target's, and Adam's means and squares. `settings` is the
    rate, Adam's eps, the norm limit, the Huber threshold, the loss's factor, and double Q.
    """
    threshold, factor, last, loss = settings[3], settings[4], len(widths) - 1, 0.0
    now, following, slopes = units[0], units[1], units[2]
    judge = units[3] if settings[5] else following
    for start in range(0, len(obs), size):
        _forward(state[1], widths, next_obs[start : start + size], following)
        if settings[5]:
            _forward(state[0], widths, next_obs[start : start + size], judge)
        _forward(state[0], widths, obs[start : start + size], now)
        for i in range(size):
            row, best = start + i, -1
            for a in range(widths[last]):
                slopes[last, a, i] = 0
                if (not len(legal) or legal[row, a]) and (
                    best < 0 or judge[last, a, i] > judge[last, best, i]
                ):
                    best = a
            target = reward[row] + discount[row] * following[last, max(best, 0), i]
            errors[row] = error = target - now[last, action[row], i]
            clipped = (
                threshold if error > threshold else -threshold if error < -threshold else error
            )
            loss += factor * weight[row] * clipped * (error - clipped / 2)
            slopes[last, action[row], i] = -factor * weight[row] * clipped / size
        _backward(state[0], widths, size, now, slopes, flipped, scratch, gradient)
        _adam(state, gradient, steps + start // size + 1, settings)
    return loss / len(obs)


@vectorized
def _dense(weights: np.ndarray, x: np.ndarray, y: np.ndarray, rectify: bool) -> None:
    for j in range(len(y)):
        total, row = weights[len(y) * len(x) + j], weights[j * len(x) :]
        for i in range(len(x)):
            total += row[i] * x[i]
        y[j] = ZERO if rectify and total < 0 else total


@kernel
def values(
    weights: np.ndarray, widths: np.ndarray, obs: np.ndarray, units: np.ndarray, out: np.ndarray
) -> None:
    """The forward pass for a few observations, too few to fill a tile."""
    for i in range(len(obs)):
        x, at = obs[i], 0
        for layer in range(1, len(widths)):
            is_hidden = layer < len(widths) - 1
            y = units[layer, : widths[layer]] if is_hidden else out[i]
            _dense(weights[at:], x, y, is_hidden)
            x, at = y, at + (len(x) + 1) * len(y)
