"""A burst of `DQN._update` in one compiled call, for a small plain network on a CPU.

Such a network is so small that torch spends most of an update between its operations. Read the
learning rule in rules/mean.py: the tests hold this file to it.

The network has dense layers, and for a grid one convolution before them. `grid` is that layer's
plan, or None. All weights lie in one flat array, each layer's matrix followed by its biases.
Activations have a row per unit and a column per transition.
"""

from typing import Any

import numpy as np

from ...configs import AgentConfig
from ...memory.compiled import kernel, long_kernel, vectorized
from ..rules.mean import Mean
from .convolving import add_for_weights, clear, multiply_patches
from .fused_optimizers import adam, rmsprop
from .tiles import COLUMNS, ROWS, address, tile

ZERO = np.float32(0)
# Positions in `settings`. Numba takes an array much faster than a named tuple.
RATE, EPS, NORM_LIMIT, THRESHOLD, LOSS_FACTOR, DOUBLE, IS_ADAM, DECAY, EPS_INSIDE = range(9)


def settings_of(rule: Mean, config: AgentConfig) -> np.ndarray:
    """The rule's and the optimizer's settings, as `burst` takes them."""
    is_squared = rule.shape == "squared"
    named = {
        RATE: config.learning_rate,
        EPS: config.optimizer_eps,
        NORM_LIMIT: config.max_grad_norm or np.inf,
        THRESHOLD: np.inf if is_squared else rule.threshold,
        LOSS_FACTOR: 2 if is_squared else 1,
        DOUBLE: rule.double_q,
        IS_ADAM: config.optimizer == "adam",
        DECAY: config.rmsprop_decay,
        EPS_INSIDE: config.optimizer == "rmsprop",
    }
    return np.array([named[position] for position in range(len(named))], float)


@vectorized
def _matrix(array: np.ndarray) -> tuple:
    return address(array), array.strides[0], np.int64(4)


@vectorized
def _multiply(c: Any, a: Any, b: Any, rows: int, columns: int, depth: int) -> None:
    """c = a @ b. The rows of c and b must have room up to the next multiple of COLUMNS."""
    for column in range(0, columns, COLUMNS):
        for row in range(0, rows, ROWS):
            corner = c[0] + row * c[1] + 4 * column, c[1], c[2]
            left, right = (a[0] + row * a[1], a[1], a[2]), (b[0] + 4 * column, b[1], b[2])
            tile(corner, left, right, rows - row, depth)


@vectorized
def _convolve(grid: Any, weights: np.ndarray, obs: np.ndarray, out: np.ndarray) -> int:
    """The features of one grid. Returns the number of weights that it used."""
    c = address(out), address(grid.rows)
    a = address(obs), address(grid.patches), address(grid.terms)
    bias = address(weights) + len(grid.terms) * grid.rows[1]
    multiply_patches(grid, c, a, address(weights), bias, grid.patches.size)
    return (len(grid.terms) + 1) * len(grid.columns)


@vectorized
def _grid_gradient(
    grid: Any, obs: np.ndarray, slopes: np.ndarray, room: np.ndarray, gradient: np.ndarray
) -> None:
    channels, patches = len(grid.columns), grid.patches.reshape(-1)
    total, own = gradient[: (len(grid.terms) + 1) * channels], room[: len(patches) * channels]
    clear(total)
    for i in range(len(obs)):
        for j in range(len(own)):
            own[j] = slopes[j, i]
        by_patch, by_term = own.reshape(-1, channels), total.reshape(-1, channels)
        add_for_weights(grid, address(obs[i]), patches, by_patch, by_term)


@vectorized
def _forward(
    grid: Any, weights: np.ndarray, widths: np.ndarray, obs: np.ndarray, room: np.ndarray,
    units: np.ndarray,
) -> None:  # fmt: skip
    at, size = 0, len(obs)
    for i in range(size):
        features = obs[i]
        if grid is not None:
            at, features = _convolve(grid, weights, obs[i], room), room
        for j in range(widths[0]):
            units[0, j, i] = features[j]
    for layer in range(1, len(widths)):
        inputs, outputs = widths[layer - 1], widths[layer]
        matrix = address(weights) + 4 * at, 4 * inputs, np.int64(4)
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
    """From the loss's slopes at the last layer to its gradient for every dense weight."""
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
        if at:  # There are weights further down.
            transposed = address(weights) + 4 * at, np.int64(4), 4 * inputs
            _multiply(_matrix(slopes[layer - 1]), transposed, above, inputs, size, outputs)
            for j in range(inputs):
                row, unit = slopes[layer - 1, j], units[layer - 1, j]
                for i in range(size):
                    row[i] = row[i] if unit[i] > 0 else ZERO


@vectorized
def _optimize(state: np.ndarray, gradient: np.ndarray, step: float, settings: np.ndarray) -> None:
    square_sum = ZERO
    for i in range(len(gradient)):
        square_sum += gradient[i] * gradient[i]
    scale = np.float32(min(1.0, settings[NORM_LIMIT] / (np.sqrt(square_sum) + 1e-6)))
    own, rate, eps = (state[0], state[2], state[3]), settings[RATE], settings[EPS]
    if settings[IS_ADAM]:
        adam(own, gradient, scale, rate, eps, step)
    else:
        rmsprop(own, gradient, scale, rate, settings[DECAY], eps, settings[EPS_INSIDE] > 0)


@long_kernel
def burst(
    grid: Any, state: np.ndarray, widths: np.ndarray, steps: float, settings: np.ndarray, size: int,
    units: np.ndarray, flipped: np.ndarray, scratch: np.ndarray, gradient: np.ndarray,
    obs: np.ndarray, action: np.ndarray, reward: np.ndarray, next_obs: np.ndarray,
    discount: np.ndarray, weight: np.ndarray, legal: np.ndarray, errors: np.ndarray,
) -> float:  # fmt: skip
    """One update for each `size` transitions. Fills `errors`, and returns the mean loss.

    `state` is the online weights, the target's, and the optimizer's means and squares.
    """
    threshold, factor, last, loss = settings[THRESHOLD], settings[LOSS_FACTOR], len(widths) - 1, 0.0
    now, following, slopes, room = units[0], units[1], units[2], scratch[0]
    judge = units[3] if settings[DOUBLE] else following
    for start in range(0, len(obs), size):
        _forward(grid, state[1], widths, next_obs[start : start + size], room, following)
        if settings[DOUBLE]:
            _forward(grid, state[0], widths, next_obs[start : start + size], room, judge)
        _forward(grid, state[0], widths, obs[start : start + size], room, now)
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
        if grid is not None:
            _grid_gradient(grid, obs[start : start + size], slopes[0], room, gradient)
        _optimize(state, gradient, steps + start // size + 1, settings)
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
    grid: Any, weights: np.ndarray, widths: np.ndarray, obs: np.ndarray, units: np.ndarray,
    out: np.ndarray,
) -> None:  # fmt: skip
    """The forward pass for a few observations, too few to fill a tile."""
    for i in range(len(obs)):
        x, at = obs[i], 0
        if grid is not None:
            x, at = units[0, : widths[0]], _convolve(grid, weights, obs[i], units[0])
        for layer in range(1, len(widths)):
            is_hidden = layer < len(widths) - 1
            y = units[layer, : widths[layer]] if is_hidden else out[i]
            _dense(weights[at:], x, y, is_hidden)
            x, at = y, at + (len(x) + 1) * len(y)
