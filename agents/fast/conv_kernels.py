"""A convolution with its ReLU, and their gradients, compiled.

A convolution is a matrix product whose left side has a row for each patch and a term for each
value in a patch. That matrix is never formed: a value lies at its patch's offset in the images
plus its own offset in the patch. The gradients are products over the same two lists of offsets.

Each thread takes a part of the batch, whose first image is its base. Most of a game's screen is the
same in all images, so only the patches that differ from the base's are listed. The others share the
base's outputs, and add their gradients to the base's.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...memory.compiled import copy, load32, long_kernel, vectorized
from .llvm import NO_FLOOR, PANEL, address, in_parts, listed_product

ZERO = np.float32(0)
Array = np.ndarray


class Plan(NamedTuple):
    """Where a layer's values lie in an image, whose padding is stored too. Offsets are in bytes."""

    kernel: int
    stride: int
    patches: Array  # The offset of each patch, by the row and column of its output.
    terms: Array  # The offset of each value in a patch.
    places: Array  # The pixel of the padded output that each patch gives.
    group: int  # Images whose patches are multiplied together.
    scaling: Array  # What to subtract from bytes and then multiply them by. Empty for floats.
    rows: Array  # Offsets of the rows of any matrix with a column for each output channel.
    columns: Array  # Offsets of its columns.
    zeros: Array  # Offsets that read the same place for every row or term.
    one: Array


class Images(NamedTuple):
    """A batch of images, and where each differs from a base image."""

    values: Array  # A row of bytes for each image, whether they hold pixels or floats.
    differs: Array  # (image, row, column): whether that pixel differs from the base's.


@vectorized
def _bounds(part: int, parts: int, images: Images) -> tuple[int, int]:
    return part * len(images.values) // parts, (part + 1) * len(images.values) // parts


@vectorized
def clear(array: Array) -> None:
    """Set every element to zero."""
    for i in range(len(array)):
        array[i] = 0


@vectorized
def _compare_pixels(images: Images, base: int, image: int) -> None:
    """Mark the pixels that differ from the base image's.

    The base is marked as differing everywhere, so that all its patches are listed.
    """
    differs = images.differs[image].reshape(-1)
    for i in range(len(differs)):
        differs[i] = image == base
    for start in range(0, images.values.shape[1], len(differs)):
        ours, bases = images.values[image, start:], images.values[base, start:]
        for i in range(len(differs)):
            differs[i] |= ours[i] != bases[i]


@vectorized
def _compare_patches(plan: Plan, pixels: Array, outputs: Array) -> None:
    """Mark the outputs that differ from the base image's.

    An output differs if a pixel in its patch does. Its padding never differs.
    """
    marks, (rows, columns) = outputs.reshape(-1), plan.places.shape
    clear(marks)
    for row in range(rows):
        for column in range(columns):
            corner = address(pixels) + plan.stride * (row * pixels.shape[1] + column)
            marks[plan.places[row, column]] = _any_in_square(corner, plan.kernel, pixels.shape[1])


@vectorized
def _any_in_square(corner: int, side: int, width: int) -> bool:
    """Return whether a square has a mark.

    It reads four marks at a time, so up to three bytes past the square.
    """
    found = 0
    for left in range(0, side, 4):
        marks = 0
        for row in range(side):
            marks |= load32(corner + row * width + left)
        found |= marks & ((1 << 8 * min(4, side - left)) - 1)
    return found != 0


@vectorized
def _as_floats(plan: Plan, values: Array, room: Array) -> tuple[int, int]:
    """Pixels become floats only here, in the cache. Returns their address, and an image's bytes."""
    if not len(plan.scaling):
        return address(values), values.shape[1]
    shift, factor = plan.scaling[0], plan.scaling[1]
    for i in range(len(values)):
        source, target = values[i], room[i]
        for j in range(len(source)):
            target[j] = (np.float32(source[j]) - shift) * factor
    return address(room), 4 * values.shape[1]


@vectorized
def _forward(
    part: int, plan: Plan, x: Images, y: Images, weights: Array, bias: Array, rooms: Array,
    lists: Array,
) -> None:  # fmt: skip
    base, end = _bounds(part, len(rooms), x)
    for image in range(base, end):
        if len(plan.scaling):
            _compare_pixels(x, base, image)
        _compare_patches(plan, x.differs[image], y.differs[image])
    clear(y.values[base])  # Its padding stays zero.
    _forward_group(plan, x, y, weights, bias, rooms[part], lists[part], base, base + 1)
    for first in range(base + 1, end, plan.group):
        last = min(first + plan.group, end)
        for image in range(first, last):
            copy(address(y.values[image]), address(y.values[base]), y.values.shape[1])
        _forward_group(plan, x, y, weights, bias, rooms[part], lists[part], first, last)


@vectorized
def _forward_group(
    plan: Plan, x: Images, y: Images, weights: Array, bias: Array, room: Array, lists: Array,
    first: int, last: int,
) -> None:  # fmt: skip
    source, size = _as_floats(plan, x.values[first:last], room)
    count = _list_patches(plan, size, y, first, last, lists)
    a = source, address(lists[0]), address(plan.terms)
    c = address(y.values), address(lists[1])
    multiply_patches(plan, c, a, address(weights), address(bias), count)


@vectorized
def multiply_patches(plan: Plan, c: Any, a: Any, weights: int, bias: int, count: int) -> None:
    """Convolve some patches.

    `c` lists the outputs and `a` the patches, as for `listed_product`.
    """
    for column in range(0, plan.rows[1], 4 * PANEL):
        start, b = (bias + column, address(plan.zeros)), (weights + column, plan.rows[1])
        listed_product((c[0] + column, c[1]), start, a, b, count, len(plan.terms), ZERO)


@vectorized
def _list_patches(plan: Plan, size: int, y: Images, first: int, last: int, lists: Array) -> int:
    """Fills in the offsets of the patches that differ and of their outputs, and counts them."""
    count, patches, places = 0, plan.patches.reshape(-1), plan.places.reshape(-1)
    for image in range(first, last):
        differs = y.differs[image].reshape(-1)
        for i in range(len(places)):
            lists[0, count] = (image - first) * size + patches[i]
            lists[1, count] = image * y.values.shape[1] + places[i] * plan.rows[1]
            count += differs[places[i]]
    return count


@vectorized
def _backward(
    part: int, plan: Plan, x: Images, y: Images, panels: Array, for_y: Array, rooms: Array,
    lists: Array, gradients: Array, for_weights: Array, for_x: Array,
) -> None:  # fmt: skip
    """Work out one part's gradients.

    `for_y` is the gradient at each output, and so on. `gradients` is room to work in.
    """
    base, end = _bounds(part, len(rooms), x)
    _add_to_base(y, for_y, base, end)
    for first in range(base, end, plan.group):
        last = min(first + plan.group, end)
        source, size = _as_floats(plan, x.values[first:last], rooms[part])
        count = _list_patches(plan, size, y, first, last, lists[part])
        _through_relu(y, for_y, lists[part, 1, :count], gradients[part])
        add_for_weights(plan, source, lists[part, 0, :count], gradients[part], for_weights[part])
        if len(for_x):
            _for_inputs(plan, gradients[part], panels, lists[part, 0, :count], for_x[first:last])


@vectorized
def _add_to_base(y: Images, for_y: Array, base: int, end: int) -> None:
    total = for_y[base]
    for image in range(base + 1, end):
        differs, gradients = y.differs[image].reshape(-1), for_y[image]
        for pixel in range(len(differs)):
            if not differs[pixel]:
                for channel in range(total.shape[1]):
                    total[pixel, channel] += gradients[pixel, channel]


@vectorized
def _through_relu(y: Images, for_y: Array, offsets: Array, gradients: Array) -> None:
    outputs, above = y.values.reshape(-1).view(np.float32), for_y.reshape(-1)
    for i in range(len(offsets)):
        output, grad = outputs[offsets[i] // 4 :], above[offsets[i] // 4 :]
        for channel in range(gradients.shape[1]):
            value = grad[channel]
            gradients[i, channel] = value if output[channel] > 0 else ZERO


@vectorized
def add_for_weights(
    plan: Plan, source: int, patches: Array, gradients: Array, total: Array
) -> None:
    """Add some patches' share to the gradient of the weights.

    `total` has a row for each term, and a last one for the bias, whose input is always 1.
    """
    inputs = source, address(plan.terms), address(patches)
    ones = address(plan.one), address(plan.zeros), address(plan.zeros)
    for column in range(0, total.shape[1], PANEL):
        b = address(gradients[0, column:]), gradients.strides[0]
        c = address(total[0, column:]), address(plan.rows)
        listed_product(c, c, inputs, b, len(plan.terms), len(patches), NO_FLOOR)
        c = address(total[-1, column:]), address(plan.rows)
        listed_product(c, c, ones, b, 1, len(patches), NO_FLOOR)


@vectorized
def _for_inputs(plan: Plan, gradients: Array, panels: Array, patches: Array, total: Array) -> None:
    """Work out the gradient of the inputs.

    These inputs have their channels last, so a panel's terms lie side by side.
    """
    clear(total.reshape(-1))
    a = address(gradients), address(plan.rows), address(plan.columns)
    for p in range(len(panels)):
        c = address(total) + plan.terms[p * PANEL], address(patches)
        b = address(panels[p]), 4 * PANEL
        listed_product(c, c, a, b, len(patches), len(plan.columns), NO_FLOOR)


_forward_in_parts, _backward_in_parts = in_parts(_forward), in_parts(_backward)


@long_kernel
def forward(openmp: int, threads: int, parts: int, *arguments: Any) -> None:
    """Run the forward pass in `parts`, on that many of OpenMP's `threads`."""
    _forward_in_parts(openmp, threads, parts, arguments)


@long_kernel
def backward(openmp: int, threads: int, parts: int, *arguments: Any) -> None:
    """Run the backward pass on torch's threads."""
    _backward_in_parts(openmp, threads, parts, arguments)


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
