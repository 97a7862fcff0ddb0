"""The passes of a small network on a CPU, compiled, and a whole burst of updates by the mean rule.

Such a network is so small that torch spends most of an update between its operations. It has dense
layers, and for a grid one convolution before them. All weights lie in one flat array, in the order
of `parameters()`.

A pass keeps its `units` in an array of shape (2, slots, units, transitions). Slot 0 has the
features, each layer writes the next slot, and the last has the outputs. The second plane keeps what
the gradient of a LayerNorm needs.
"""

from typing import Any, NamedTuple

import numpy as np

from ...memory.compiled import kernel, long_kernel, vectorized
from .conv_kernels import add_for_weights, clear, multiply_patches
from .llvm import COLUMNS, ROWS, address, tile
from .optimizer_kernels import adam, rmsprop

F32 = np.float32
ZERO = F32(0)
NORM_EPS = F32(1e-5)

# Numba takes an array much faster than a named tuple, so these name the places in arrays.
# A row of `layers`: its sizes, where its weights begin, the slot that it reads, and its kind.
INPUTS, OUTPUTS, AT, SOURCE, KIND = range(5)
LINEAR, RELU, NORMED = range(3)
# A `head` is a table of its parts, `Actions.smoothing`, its atoms, and for a dueling network the
# slot of its advantages, or else 0. A part is its first choice, its size, and if it is smoothed.
# Last comes the number of features before those of a grid, in a Dict or Tuple.
PARTS, SMOOTHING, ATOMS, ADVANTAGE, BEFORE_GRID = range(5)
# In `settings`: the optimizer's, and then the mean rule's.
RATE, EPS, NORM_LIMIT, IS_ADAM, DECAY, EPS_INSIDE, THRESHOLD, LOSS_FACTOR, DOUBLE = range(9)


class Workspace(NamedTuple):
    """The arrays in which a gradient is worked out."""

    deltas: np.ndarray  # The gradient for the units of each slot, and a spare slot.
    flipped: np.ndarray
    scratch: np.ndarray
    gradient: np.ndarray


@vectorized
def _matrix(array: np.ndarray) -> tuple:
    return address(array), array.strides[0], np.int64(4)


@vectorized
def _multiply(c: Any, a: Any, b: Any, rows: int, columns: int, depth: int) -> None:
    """Set c = a @ b. The rows of c and b must have room up to the next multiple of COLUMNS."""
    for column in range(0, columns, COLUMNS):
        for row in range(0, rows, ROWS):
            corner = c[0] + row * c[1] + 4 * column, c[1], c[2]
            left, right = (a[0] + row * a[1], a[1], a[2]), (b[0] + 4 * column, b[1], b[2])
            tile(corner, left, right, rows - row, depth)


@vectorized
def _convolve(
    grid: Any, before: int, weights: np.ndarray, obs: np.ndarray, out: np.ndarray
) -> None:
    """Fill `out` with a grid's features, and copy those of other parts to either side."""
    after = len(out) - before - grid.patches.size * len(grid.columns)
    for j in range(before):
        out[j] = obs[j]
    for j in range(1, after + 1):
        out[-j] = obs[-j]
    c = address(out[before:]), address(grid.rows)
    a = address(obs[before:]), address(grid.patches), address(grid.terms)
    bias = address(weights) + len(grid.terms) * grid.rows[1]
    multiply_patches(grid, c, a, address(weights), bias, grid.patches.size)


@vectorized
def _forward(
    grid: Any, layers: np.ndarray, head: tuple, weights: np.ndarray, obs: np.ndarray,
    room: np.ndarray, units: np.ndarray,
) -> None:  # fmt: skip
    size, slots = len(obs), units[0]
    for i in range(size):
        features = obs[i]
        if grid is not None:
            _convolve(grid, head[BEFORE_GRID], weights, obs[i], room[: layers[0, INPUTS]])
            features = room
        for j in range(layers[0, INPUTS]):
            slots[0, j, i] = features[j]
    for number, layer in enumerate(layers):
        inputs, outputs, out = layer[INPUTS], layer[OUTPUTS], slots[number + 1]
        matrix = address(weights) + 4 * layer[AT], 4 * inputs, np.int64(4)
        _multiply(_matrix(out), matrix, _matrix(slots[layer[SOURCE]]), outputs, size, inputs)
        biases = weights[layer[AT] + outputs * inputs :]
        floor = ZERO if layer[KIND] == RELU else F32(-np.inf)
        for j in range(outputs):
            row, bias = out[j], biases[j]
            for i in range(size):
                row[i] = floor if row[i] + bias < floor else row[i] + bias
        if layer[KIND] == NORMED:
            _normalize(out, units[1, number + 1], biases[outputs:], outputs, size)
    _finish(head, slots, len(layers), size)


@vectorized
def _finish(head: tuple, slots: np.ndarray, last: int, size: int) -> None:
    """Fill the slots after the `last` layer's: join a dueling pair, and then smooth."""
    if head[ADVANTAGE]:
        _join_streams(head, slots[head[ADVANTAGE]], slots[last], slots[last + 1], size)
    if len(head[SMOOTHING]):
        _smooth(head, head[SMOOTHING], slots[-2], slots[-1], size)


@vectorized
def _smooth(head: tuple, matrix: np.ndarray, x: np.ndarray, y: np.ndarray, size: int) -> None:
    atoms = head[ATOMS]
    for first, choices, is_smoothed in head[PARTS]:
        for j in range(choices * atoms):
            row = y[first * atoms + j]
            row[:size] = 0
            for k in range(choices) if is_smoothed else range(j // atoms, j // atoms + 1):
                share = matrix[j // atoms, k] if is_smoothed else F32(1)
                other = x[(first + k) * atoms + j % atoms]
                for i in range(size):
                    row[i] += share * other[i]


@vectorized
def _normalize(x: np.ndarray, normed: np.ndarray, gains: np.ndarray, width: int, size: int) -> None:
    """Apply LayerNorm and ReLU in place. The last row of `normed` gets 1 / deviation."""
    mean, scale = normed[-2], normed[-1]
    mean[:size] = scale[:size] = 0
    for j in range(width):
        row = x[j]
        for i in range(size):
            mean[i] += row[i]
    for i in range(size):
        mean[i] /= F32(width)
    for j in range(width):
        row = x[j]
        for i in range(size):
            scale[i] += (row[i] - mean[i]) * (row[i] - mean[i])
    for i in range(size):
        scale[i] = F32(1) / np.sqrt(scale[i] / F32(width) + NORM_EPS)
    for j in range(width):
        row, kept, gain, shift = x[j], normed[j], gains[j], gains[width + j]
        for i in range(size):
            kept[i] = (row[i] - mean[i]) * scale[i]
        for i in range(size):
            row[i] = ZERO if kept[i] * gain + shift < 0 else kept[i] * gain + shift


@vectorized
def _join_streams(
    head: tuple, advantage: np.ndarray, value: np.ndarray, out: np.ndarray, size: int
) -> None:
    atoms, shift = head[ATOMS], out[-1]
    for first, choices, _ in head[PARTS]:
        for atom in range(atoms):
            rows = range(first * atoms + atom, (first + choices) * atoms, atoms)
            shift[:size] = 0
            for j in rows:
                for i in range(size):
                    shift[i] += advantage[j, i]
            for i in range(size):
                shift[i] = value[atom, i] - shift[i] / F32(choices)
            for j in rows:
                for i in range(size):
                    out[j, i] = advantage[j, i] + shift[i]


@vectorized
def _split_streams(
    head: tuple, joined: np.ndarray, advantage: np.ndarray, value: np.ndarray, size: int
) -> None:
    """Take a gradient back through `_join_streams`."""
    atoms, total = head[ATOMS], joined[-1]
    value[:atoms, :size] = 0
    for first, choices, _ in head[PARTS]:
        for atom in range(atoms):
            rows = range(first * atoms + atom, (first + choices) * atoms, atoms)
            total[:size] = 0
            for j in rows:
                for i in range(size):
                    total[i] += joined[j, i]
            for i in range(size):
                value[atom, i] += total[i]
            for j in rows:
                for i in range(size):
                    advantage[j, i] = joined[j, i] - total[i] / F32(choices)


@vectorized
def _through_norm(
    delta: np.ndarray, normed: np.ndarray, gains: np.ndarray, gradient: np.ndarray, width: int,
    size: int,
) -> None:  # fmt: skip
    """Take a gradient back through a LayerNorm in place, and write that of its gains and shifts."""
    mean, along, scale = delta[-2], delta[-1], normed[-1]
    mean[:size] = along[:size] = 0
    for j in range(width):
        row, kept, for_gain, for_shift = delta[j], normed[j], ZERO, ZERO
        for i in range(size):
            for_gain += row[i] * kept[i]
            for_shift += row[i]
        gradient[j], gradient[width + j], gain = for_gain, for_shift, gains[j] / F32(width)
        for i in range(size):
            mean[i] += row[i] * gain
        for i in range(size):
            along[i] += row[i] * gain * kept[i]
    for j in range(width):
        row, kept, gain = delta[j], normed[j], gains[j]
        for i in range(size):
            row[i] = (row[i] * gain - mean[i] - kept[i] * along[i]) * scale[i]


@vectorized
def _through_relu(delta: np.ndarray, units: np.ndarray, width: int, size: int) -> None:
    for j in range(width):
        row, unit = delta[j], units[j]
        for i in range(size):
            row[i] = row[i] if unit[i] > 0 else ZERO


@vectorized
def _backward(
    grid: Any, layers: np.ndarray, head: tuple, weights: np.ndarray, obs: np.ndarray,
    units: np.ndarray, work: Any,
) -> None:  # fmt: skip
    """Work out the gradient for every weight, from that for the outputs in `deltas[-2]`."""
    size, slots = len(obs), units[0]
    deltas, flipped, scratch, gradient = work
    (_, smoothing, _, advantage, before), last = head, len(layers)
    if len(smoothing):
        _smooth(head, smoothing.T, deltas[-2], deltas[-3], size)
    if advantage:
        _split_streams(head, deltas[last + 1], deltas[advantage], deltas[last], size)
    for number in range(len(layers) - 1, -1, -1):
        layer, delta = layers[number], deltas[number + 1]
        inputs, outputs, at, source = layer[INPUTS], layer[OUTPUTS], layer[AT], layer[SOURCE]
        if layer[KIND] != LINEAR:
            _through_relu(delta, slots[number + 1], outputs, size)
        if layer[KIND] == NORMED:
            norm = at + outputs * (inputs + 1)
            _through_norm(
                delta, units[1, number + 1], weights[norm:], gradient[norm:], outputs, size
            )
        for j in range(inputs):
            for i in range(size):
                flipped[i, j] = slots[source, j, i]
        _multiply(_matrix(scratch), _matrix(delta), _matrix(flipped), outputs, inputs, size)
        for j in range(outputs):
            total, row, target = ZERO, delta[j], gradient[at + j * inputs :]
            for i in range(size):
                total += row[i]
            gradient[at + outputs * inputs + j] = total
            for i in range(inputs):
                target[i] = scratch[j, i]
        if source or grid is not None:  # There are weights further down.
            # Both streams read one slot. The value stream, which comes first here, has written it.
            is_second = advantage > 0 and source == number == layers[advantage, SOURCE]
            below = deltas[-1] if is_second else deltas[source]
            transposed = address(weights) + 4 * at, np.int64(4), 4 * inputs
            _multiply(_matrix(below), transposed, _matrix(delta), inputs, size, outputs)
            for j in range(inputs if is_second else 0):
                row, more = deltas[source, j], below[j]
                for i in range(size):
                    row[i] += more[i]
    if grid is not None:
        _through_relu(deltas[0], slots[0], layers[0, INPUTS], size)
        _grid_gradient(grid, obs[:, before:], deltas[0, before:], scratch[0], gradient)


@vectorized
def _grid_gradient(
    grid: Any, obs: np.ndarray, delta: np.ndarray, room: np.ndarray, gradient: np.ndarray
) -> None:
    channels, patches = len(grid.columns), grid.patches.reshape(-1)
    total, own = gradient[: (len(grid.terms) + 1) * channels], room[: len(patches) * channels]
    clear(total)
    for i in range(len(obs)):
        for j in range(len(own)):
            own[j] = delta[j, i]
        by_patch, by_term = own.reshape(-1, channels), total.reshape(-1, channels)
        add_for_weights(grid, address(obs[i]), patches, by_patch, by_term)


@vectorized
def _optimize(state: np.ndarray, gradient: np.ndarray, step: float, settings: np.ndarray) -> None:
    square_sum = ZERO
    for i in range(len(gradient)):
        square_sum += gradient[i] * gradient[i]
    scale = F32(min(1.0, settings[NORM_LIMIT] / (np.sqrt(square_sum) + 1e-6)))
    own, rate, eps = (state[0], state[2], state[3]), settings[RATE], settings[EPS]
    if settings[IS_ADAM]:
        adam(own, gradient, scale, rate, eps, step)
    else:
        rmsprop(own, gradient, scale, rate, settings[DECAY], eps, settings[EPS_INSIDE] > 0)


# The three parts of an update, between which any rule can run in torch


@long_kernel
def forward(
    grid: Any, layers: np.ndarray, head: tuple, weights: np.ndarray, obs: np.ndarray,
    room: np.ndarray, units: np.ndarray, out: np.ndarray,
) -> None:  # fmt: skip
    """Fill `out` with a row of outputs for each observation."""
    _forward(grid, layers, head, weights, obs, room, units)
    for j in range(out.shape[1]):
        for i in range(len(obs)):
            out[i, j] = units[0, -1, j, i]


@long_kernel
def backward(
    grid: Any, layers: np.ndarray, head: tuple, weights: np.ndarray, obs: np.ndarray,
    units: np.ndarray, for_outputs: np.ndarray, deltas: np.ndarray, flipped: np.ndarray,
    scratch: np.ndarray, gradient: np.ndarray,
) -> None:  # fmt: skip
    """Fill `gradient`, given that for the outputs of the pass that left these `units`."""
    for j in range(for_outputs.shape[1]):
        for i in range(len(obs)):
            deltas[-2, j, i] = for_outputs[i, j]
    _backward(grid, layers, head, weights, obs, units, (deltas, flipped, scratch, gradient))


@long_kernel
def optimize(state: np.ndarray, gradient: np.ndarray, step: float, settings: np.ndarray) -> None:
    """Take a step. `state` is the online weights, the target's, and the optimizer's averages."""
    _optimize(state, gradient, step, settings)


# All three at once, with the loss of rules/mean.py


@long_kernel
def burst(
    grid: Any, layers: np.ndarray, head: tuple, state: np.ndarray, steps: float,
    settings: np.ndarray, size: int, now: np.ndarray, following: np.ndarray, judge: np.ndarray,
    deltas: np.ndarray, flipped: np.ndarray, scratch: np.ndarray, gradient: np.ndarray,
    obs: np.ndarray, action: np.ndarray, reward: np.ndarray, next_obs: np.ndarray,
    discount: np.ndarray, weight: np.ndarray, legal: np.ndarray, errors: np.ndarray,
) -> float:  # fmt: skip
    """Make an update for each `size` transitions. Fills `errors`, and returns the mean loss."""
    threshold, factor, loss = settings[THRESHOLD], settings[LOSS_FACTOR], 0.0
    room, work, delta = scratch[0], (deltas, flipped, scratch, gradient), deltas[-2]
    values, next_values = now[0, -1], following[0, -1]
    parts, count = head[PARTS], F32(len(head[PARTS]))
    choosing = judge[0, -1] if settings[DOUBLE] else next_values
    for start in range(0, len(obs), size):
        seen, next_seen = obs[start : start + size], next_obs[start : start + size]
        _forward(grid, layers, head, state[1], next_seen, room, following)
        if settings[DOUBLE]:
            _forward(grid, layers, head, state[0], next_seen, room, judge)
        _forward(grid, layers, head, state[0], seen, room, now)
        for i in range(size):
            row, now_total, next_total = start + i, ZERO, ZERO
            for part in range(len(parts)):
                first, choices, best = parts[part, 0], parts[part, 1], -1
                for a in range(first, first + choices):
                    delta[a, i] = 0
                    is_legal = not len(legal) or legal[row, part, a - first]
                    if is_legal and (best < 0 or choosing[a, i] > choosing[best, i]):
                        best = a
                now_total += values[first + action[row, part], i]
                next_total += next_values[max(best, first), i]
            target = reward[row] + discount[row] * (next_total / count)
            errors[row] = error = target - now_total / count
            clipped = (
                threshold if error > threshold else -threshold if error < -threshold else error
            )
            loss += factor * weight[row] * clipped * (error - clipped / 2)
            gradient_of_row = -factor * weight[row] * clipped / size / count
            for part in range(len(parts)):
                delta[parts[part, 0] + action[row, part], i] = gradient_of_row
        _backward(grid, layers, head, state[0], seen, now, work)
        _optimize(state, gradient, steps + start // size + 1, settings)
    return loss / len(obs)


# Acting


@vectorized
def _dense(weights: np.ndarray, x: np.ndarray, y: np.ndarray, kind: int) -> None:
    for j in range(len(y)):
        total, row = weights[len(y) * len(x) + j], weights[j * len(x) :]
        for i in range(len(x)):
            total += row[i] * x[i]
        y[j] = ZERO if kind == RELU and total < 0 else total
    if kind == NORMED:
        mean = square = ZERO
        for j in range(len(y)):
            mean += y[j] / F32(len(y))
        for j in range(len(y)):
            square += (y[j] - mean) * (y[j] - mean)
        scale, gains = (
            F32(1) / np.sqrt(square / F32(len(y)) + NORM_EPS),
            weights[len(y) * (len(x) + 1) :],
        )
        for j in range(len(y)):
            total = (y[j] - mean) * scale * gains[j] + gains[len(y) + j]
            y[j] = ZERO if total < 0 else total


@kernel
def forward_few(
    grid: Any, layers: np.ndarray, head: tuple, weights: np.ndarray, obs: np.ndarray,
    units: np.ndarray, out: np.ndarray,
) -> None:  # fmt: skip
    """Do what `forward` does, for too few observations to fill a tile."""
    for i in range(len(obs)):
        features = obs[i]
        if grid is not None:
            features = units[0, : layers[0, INPUTS]]
            _convolve(grid, head[BEFORE_GRID], weights, obs[i], features)
        for number, layer in enumerate(layers):
            x = units[layer[SOURCE], : layer[INPUTS]] if layer[SOURCE] else features
            _dense(weights[layer[AT] :], x, units[number + 1, : layer[OUTPUTS]], layer[KIND])
        _finish(head, units.reshape(len(units), -1, 1), len(layers), 1)
        for j in range(out.shape[1]):
            out[i, j] = units[-1, j]
