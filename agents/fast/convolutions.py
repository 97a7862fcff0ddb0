"""A stack of Conv2d layers with ReLUs on pixels, as one torch operation that convolving.py runs."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from ...configs import AgentConfig
from ..guard import Guard
from ..networks.images import Image, Pads
from ..threads import OPENMP
from . import convolving, known
from .convolving import Images, Plan
from .tiles import PANEL, floats

PATCHES_IN_A_GROUP = 384


class Layer(NamedTuple):
    """One convolution, as the compiled code needs to know it."""

    plan: Plan
    shape: tuple[int, ...]  # Of the output with its padding: height, width, channels.


def can_compile(encoder: Image, config: AgentConfig) -> bool:
    """Whether convolving.py knows layers like these."""
    return all([
        OPENMP and encoder.is_picture and not config.bfloat16,
        all(len(weights) % PANEL == 0 for weights in encoder.parameters()),
        not any(encoder.pads[0]) or config.pixel_offset % 1 == 0,  # That byte pads the pixels.
    ])  # fmt: skip


class Convolutions:
    """The `shortcut` of an `Image` encoder."""

    def __init__(self, encoder: Image, config: AgentConfig) -> None:
        self._built = known.blueprint(encoder)
        self._guard = Guard()
        self._offset = config.pixel_offset
        self._layers: list[Layer] = []
        height, width = _padded(encoder.size, encoder.pads[0])
        strides = (width, 1, height * width)
        scaling = [config.pixel_offset, 1 / config.pixel_scale]
        convs: Any = encoder.layers
        for conv, next_pads in zip(convs, [*encoder.pads[1:], (0, 0, 0, 0)], strict=True):
            weight = conv.weight.data  # Stored by term, it needs no copy for each pass.
            conv.weight.data = by_term(weight.new_empty(weight.numel()), weight.shape).copy_(weight)
            self._layers.append(_layer(conv, (height, width), strides, next_pads, scaling))
            height, width, channels = self._layers[-1].shape
            strides = (width * channels, channels, 1)
            scaling = []

    def objection(self, encoder: Image) -> str:
        """Why torch has to run the layers, if it does."""
        return known.CONVOLVING.replaced() or self._guard.objection(self._examine, encoder, encoder)

    def _examine(self, encoder: Image) -> str:
        edited = known.edited_source("networks/images.py")
        return edited or known.changed_layer(encoder, self._built, "encoder")

    def __call__(self, encoder: Image, image: Tensor) -> Tensor | None:
        """As `encoder.convolve(image)`, or None if torch has to do it."""
        # An export records only torch's own operations.
        if (
            torch.jit.is_tracing()
            or torch.compiler.is_compiling()
            or torch.is_autocast_enabled("cpu")
        ):
            return None
        if not image.is_cpu or image.dtype != torch.uint8 or self.objection(encoder):
            return None
        convs: Any = encoder.layers
        parameters = [tensor for conv in convs for tensor in (conv.weight, conv.bias)]
        pixels = image.permute(0, 3, 1, 2)
        if any(encoder.pads[0]):
            pixels = F.pad(pixels, encoder.pads[0], value=self._offset)
        if torch.is_grad_enabled():
            return _Convolve.apply(self._layers, pixels.contiguous(), *parameters)
        return _features(_forward(self._layers, pixels.contiguous(), parameters))


def by_term(values: Tensor, shape: torch.Size) -> Tensor:
    """Views `values`, with a row for each term as the compiled code has them, as Conv2d weights."""
    channels, inputs, height, width = shape
    return values.view(height, width, inputs, channels).permute(3, 2, 0, 1)


def _terms(weight: Tensor) -> Tensor:
    """The inverse of `by_term`."""
    return weight.detach().permute(2, 3, 1, 0)


def _padded(size: Any, pads: Pads) -> tuple[int, int]:
    return size[0] + pads[2] + pads[3], size[1] + pads[0] + pads[1]


def _layer(conv: nn.Conv2d, size: Any, strides: Any, pads: Pads, scaling: list[float]) -> Layer:
    """`strides` are the input's, in floats, between its rows, columns and channels."""
    (channels, inputs, kernel, _), stride = conv.weight.shape, conv.stride[0]
    row, column = np.indices([(side - kernel) // stride + 1 for side in size])
    height, width = _padded(row.shape, pads)
    terms = np.indices((kernel, kernel, inputs)).reshape(3, -1).T @ strides
    group = max(1, PATCHES_IN_A_GROUP // row.size)
    most = np.arange(max(group * row.size, len(terms), 2))
    plan = Plan(
        kernel=kernel,
        stride=stride,
        patches=4 * stride * (row * strides[0] + column * strides[1]),
        terms=4 * terms,
        places=(row + pads[2]) * width + column + pads[0],
        group=group,
        scaling=np.array(scaling, np.float32),
        rows=4 * channels * most,
        columns=4 * np.arange(channels),
        zeros=0 * most,
        one=np.ones(1, np.float32),
    )
    return Layer(plan, (height, width, channels))


def grid_plan(conv: Any, size: Any) -> Plan:
    """For one layer without padding, on floats with their channels last."""
    strides = size[1] * conv.in_channels, conv.in_channels, 1
    return _layer(conv, size, strides, (0, 0, 0, 0), []).plan


def _images(values: np.ndarray, height: int, width: int) -> Images:
    marks = np.empty((len(values) + 1, height, width), np.uint8)  # Reads run past the end.
    return Images(values.reshape(len(values), -1).view(np.uint8), marks[:-1])


def _workspace(plan: Plan, x: Images, parts: int) -> tuple[np.ndarray, np.ndarray]:
    rooms = floats(parts, plan.group, x.values.shape[1] if len(plan.scaling) else 0)
    return rooms, np.empty((parts, 2, plan.group * plan.places.size), np.int64)


def _parts(count: int) -> int:
    return min(torch.get_num_threads(), count)


def _forward(layers: list[Layer], pixels: Tensor, parameters: Any) -> list[Images]:
    """The pixels, and then each layer's outputs."""
    count, parts = len(pixels), _parts(len(pixels))
    stack = [_images(pixels.numpy(), *pixels.shape[2:])]
    for (plan, shape), weight, bias in zip(layers, parameters[::2], parameters[1::2], strict=True):
        x, y = stack[-1], _images(floats(count, *shape), *shape[:2])
        weights = np.ascontiguousarray(_terms(weight).numpy())
        room = _workspace(plan, x, parts)
        convolving.forward(OPENMP, parts, plan, x, y, weights, bias.detach().numpy(), *room)
        stack.append(y)
    return stack


def _features(stack: list[Images]) -> Tensor:
    return torch.from_numpy(stack[-1].values.view(np.float32))


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, layers: list[Layer], pixels: Tensor, *parameters: Tensor) -> Tensor:
        context.layers, context.stack = layers, _forward(layers, pixels, parameters)
        context.parts, features = _parts(len(pixels)), _features(context.stack)
        # Saving the first two only lets torch refuse a backward pass after they have changed.
        context.save_for_backward(pixels, features, *parameters[::2])
        return features

    @staticmethod
    @once_differentiable
    def backward(context: Any, for_features: Tensor) -> tuple[Tensor | None, ...]:
        for_y = for_features.clone(memory_format=torch.contiguous_format).numpy()
        gradients: list[Tensor] = []
        for i, weight in reversed(list(enumerate(context.saved_tensors[2:]))):
            x, y = context.stack[i : i + 2]
            for_y, *own = _backward(context.layers[i].plan, x, y, weight, for_y, context.parts)
            gradients = own + gradients
        return None, None, *gradients


def _backward(
    plan: Plan, x: Images, y: Images, weight: Tensor, for_y: np.ndarray, parts: int
) -> tuple[Any, Tensor, Tensor]:
    """The slopes for the layer's inputs, weights and biases."""
    channels, count = len(weight), len(for_y)
    panels, for_x = floats(0, 0, 0), floats(0, 0)
    if not len(plan.scaling):
        terms = _terms(weight).reshape(-1, PANEL, channels)
        panels, for_x = terms.mT.contiguous().numpy(), floats(count, x.values.shape[1] // 4)
    slopes = floats(parts, plan.group * plan.places.size, channels)
    sums = weight.new_zeros(parts, len(plan.terms) + 1, channels)
    convolving.backward(
        OPENMP, parts, plan, x, y, panels, for_y.reshape(count, -1, channels),
        *_workspace(plan, x, parts), slopes, sums.numpy(), for_x,
    )  # fmt: skip
    total = sums.sum(0) if parts > 1 else sums[0]
    return for_x, by_term(total[:-1], weight.shape), total[-1]
