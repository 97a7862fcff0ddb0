"""The path of any larger network on a CPU: torch, with compiled convolutions and RMSprop."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from ...configs import AgentConfig
from ..devices import OPENMP, compiled_threads
from ..networks.images import Image, Pads
from ..snapshot import Verdict
from . import conv_kernels, guard
from .conv_kernels import Images, Plan, with_differences
from .llvm import PANEL, floats
from .optimizer_kernels import rmsprop_on_tensors
from .plain import TorchPath


class ConvPath(TorchPath):
    """The rule and the dense layers run as they are written. Each shortcut guards itself."""

    def __init__(self, agent: Any) -> None:
        super().__init__("the compiled update knows only small, plain networks")
        for encoder in _image_encoders(agent.online) + _image_encoders(agent.target):
            if can_compile(encoder, agent.config):
                encoder.shortcut = Convolutions(encoder, agent.config)
        agent.optimizer.rmsprop_shortcut = rmsprop_on_tensors

    def describe(self, agent: Any) -> str:
        """Return which code the next update will run on, and why."""
        encoders: list[Any] = [
            encoder for encoder in _image_encoders(agent.online) if encoder.shortcut
        ]
        if not encoders:
            return super().describe(agent)
        for encoder in encoders:
            if objection := encoder.shortcut.objection(encoder):
                return f"plain torch, because {objection}"
        return "torch with compiled convolutions, because the network reads pixels on a CPU"


def _image_encoders(network: Any) -> list[Image]:
    return [module for module in network.modules() if isinstance(module, Image)]


PATCHES_IN_A_GROUP = 384


class Layer(NamedTuple):
    """One convolution, as the compiled code needs to know it."""

    plan: Plan
    shape: tuple[int, ...]  # Of the output with its padding: height, width, channels.


def can_compile(encoder: Image, config: AgentConfig) -> bool:
    """Return whether conv_kernels.py knows layers like these."""
    return all([
        OPENMP and encoder.is_picture and not config.bfloat16,
        all(len(weights) % PANEL == 0 for weights in encoder.parameters()),
        not any(encoder.pads[0]) or config.pixel_offset % 1 == 0,  # That byte pads the pixels.
    ])  # fmt: skip


class Convolutions:
    """The `shortcut` of an `Image` encoder."""

    def __init__(self, encoder: Image, config: AgentConfig) -> None:
        self._built = guard.blueprint(encoder)
        self._guard = Verdict()
        self._offset = config.pixel_offset
        self._layers: list[Layer] = []
        self._parameters: list[Tensor] = []  # Each layer's weight and bias.
        self._arrays: list[np.ndarray] = []  # Views of them, since each call of torch takes time.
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
        """Return why torch has to run the layers, if it does."""
        return guard.CONVOLVING.replaced() or self._guard.objection(self._examine, encoder, encoder)

    def _examine(self, encoder: Image) -> str:
        if objection := guard.changed_layer(encoder, self._built, "encoder"):
            return objection
        self._parameters = [p for conv in encoder.layers for p in conv.parameters()]
        arrays = [parameter.detach().numpy() for parameter in self._parameters]
        self._arrays = [a.transpose(2, 3, 1, 0) if a.ndim == 4 else a for a in arrays]
        rng = np.random.default_rng(0)
        obs = torch.from_numpy(rng.integers(256, size=(2, *encoder.shape), dtype=np.uint8))
        fast, plain = (torch.no_grad()(run) for run in (self._run, type(encoder).convolve))
        return guard.self_check(
            self._built, lambda: [fast(encoder, obs)], lambda: [plain(encoder, obs)]
        )

    def __call__(self, encoder: Image, obs: Tensor) -> Tensor | None:
        """Return `encoder.convolve(obs)`, or None if torch has to do it."""
        # An export records only torch's own operations.
        if (
            torch.jit.is_tracing()
            or torch.compiler.is_compiling()
            or torch.is_autocast_enabled("cpu")
        ):
            return None
        if not obs.is_cpu or obs.dtype != torch.uint8 or self.objection(encoder):
            return None
        return self._run(encoder, obs)

    def _run(self, encoder: Image, obs: Tensor) -> Tensor:
        if encoder.gain:
            obs = with_differences(obs, encoder.gain, encoder.grey)
        pixels = encoder._channels_last(obs).permute(0, 3, 1, 2)
        if any(encoder.pads[0]):
            pixels = F.pad(pixels, encoder.pads[0], value=self._offset)
        arguments = self._layers, self._arrays, pixels.contiguous()
        if torch.is_grad_enabled():
            return _Convolve.apply(*arguments, *self._parameters)
        return _features(_forward(*arguments))


def by_term(values: Tensor, shape: torch.Size) -> Tensor:
    """Views `values`, with a row for each term as the compiled code has them, as Conv2d weights."""
    channels, inputs, height, width = shape
    return values.view(height, width, inputs, channels).permute(3, 2, 0, 1)


def _padded(size: Any, pads: Pads) -> tuple[int, int]:
    return size[0] + pads[2] + pads[3], size[1] + pads[0] + pads[1]


def _layer(conv: nn.Conv2d, size: Any, strides: Any, pads: Pads, scaling: list[float]) -> Layer:
    """Plan one convolution.

    `strides` are the input's, in floats, between its rows, columns and channels.
    """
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
    """Plan one layer without padding, on floats with their channels last."""
    strides = size[1] * conv.in_channels, conv.in_channels, 1
    return _layer(conv, size, strides, (0, 0, 0, 0), []).plan


def _images(values: np.ndarray, height: int, width: int) -> Images:
    marks = np.empty((len(values) + 1, height, width), np.uint8)  # Reads run past the end.
    return Images(values.reshape(len(values), -1).view(np.uint8), marks[:-1])


def _workspace(plan: Plan, x: Images, parts: int) -> tuple[np.ndarray, np.ndarray]:
    rooms = floats(parts, plan.group, x.values.shape[1] if len(plan.scaling) else 0)
    return rooms, np.empty((parts, 2, plan.group * plan.places.size), np.int64)


def _team(parts: int) -> tuple[int, int, int]:
    return OPENMP, min(compiled_threads(), parts), parts


def _forward(layers: list[Layer], arrays: list[np.ndarray], pixels: Tensor) -> list[Images]:
    """Return the pixels, and then each layer's outputs."""
    count = len(pixels)
    parts = min(torch.get_num_threads(), count)
    stack = [_images(pixels.numpy(), *pixels.shape[2:])]
    for (plan, shape), weight, bias in zip(layers, arrays[::2], arrays[1::2], strict=True):
        x, y = stack[-1], _images(floats(count, *shape), *shape[:2])
        weights = np.ascontiguousarray(weight), np.ascontiguousarray(bias)
        conv_kernels.forward(*_team(parts), plan, x, y, *weights, *_workspace(plan, x, parts))
        stack.append(y)
    return stack


def _features(stack: list[Images]) -> Tensor:
    return torch.from_numpy(stack[-1].values.view(np.float32))


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, layers: Any, arrays: Any, pixels: Tensor, *learned: Tensor) -> Tensor:
        stack = _forward(layers, arrays, pixels)
        features = _features(stack)
        context.steps = list(zip(layers, arrays[::2], stack, stack[1:], strict=False))
        context.parts = min(torch.get_num_threads(), len(pixels))
        context.save_for_backward(pixels, features, *learned[::2])
        return features

    @staticmethod
    @once_differentiable
    def backward(context: Any, for_features: Tensor) -> tuple[Tensor | None, ...]:
        _ = context.saved_tensors  # Here torch refuses to go on if any has changed since.
        for_y = np.array(for_features.numpy(), order="C")
        gradients: list[np.ndarray] = []
        for layer, weight, x, y in reversed(context.steps):
            for_y, *own = _backward(layer.plan, x, y, weight, for_y, context.parts)
            gradients = own + gradients
        return None, None, None, *map(torch.from_numpy, gradients)


def _backward(
    plan: Plan, x: Images, y: Images, weight: np.ndarray, for_y: np.ndarray, parts: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the gradients for the layer's inputs, weights and biases."""
    channels, count = weight.shape[-1], len(for_y)
    panels, for_x = floats(0, 0, 0), floats(0, 0)
    if not len(plan.scaling):
        panels = floats(len(plan.terms) // PANEL, channels, PANEL)
        panels[:] = weight.reshape(-1, PANEL, channels).mT
        for_x = floats(count, x.values.shape[1] // 4)
    gradients = floats(parts, plan.group * plan.places.size, channels)
    sums = floats(parts, len(plan.terms) + 1, channels)
    sums.fill(0)
    conv_kernels.backward(
        *_team(parts), plan, x, y, panels, for_y.reshape(count, -1, channels),
        *_workspace(plan, x, parts), gradients, sums, for_x,
    )  # fmt: skip
    total = sums.sum(0) if parts > 1 else sums[0]
    return for_x, total[:-1].reshape(weight.shape).transpose(3, 2, 0, 1), total[-1]
