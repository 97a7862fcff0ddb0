"""The Q-network: an encoder, dense layers, and outputs for each action."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from ..configs import AgentConfig
from ..memory.nest import Nest, map_leaves
from .encoders import Custom, leaf_spaces, make_encoder
from .shortcuts import linear

FEW_ROWS = 16
Noise = Iterator[Tensor] | None


class Dense(nn.Module):
    """A linear layer, which may be noisy (Fortunato et al. 2018), normalised and rectified."""

    def __init__(
        self, inputs: int, outputs: int, config: AgentConfig, biases: int | None = None
    ) -> None:
        """An output layer names its number of `biases`. Any other is a hidden layer."""
        super().__init__()
        self.is_hidden, bound = biases is None, 1 / math.sqrt(inputs)
        self.weight = nn.Parameter(torch.empty(outputs, inputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(biases or outputs).uniform_(-bound, bound))
        self.norm = nn.LayerNorm(outputs) if config.layer_norm and self.is_hidden else None
        self.noise_sizes = [inputs, outputs] if config.noisy else []
        if config.noisy:
            sigma = config.noise_sigma * bound
            self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), sigma))
            self.bias_sigma = nn.Parameter(torch.full((outputs,), sigma))

    def forward(self, x: Tensor, noise: Noise = None) -> Tensor:
        y = linear(x, self.weight, self.bias) if noise is None else self._noisy(x, noise)
        if not self.is_hidden:
            return y
        return (y if self.norm is None else self.norm(y)).relu_()

    def _noisy(self, x: Tensor, noise: Iterator[Tensor]) -> Tensor:
        into, out_of = next(noise), next(noise)
        if len(x) < FEW_ROWS:  # A second product then costs less than forming the noisy weights.
            extra = linear(x * into, self.weight_sigma, self.bias_sigma)
            return torch.addcmul(linear(x, self.weight, self.bias), extra, out_of)
        weight = torch.addcmul(self.weight, self.weight_sigma, torch.outer(out_of, into))
        return linear(x, weight, torch.addcmul(self.bias, self.bias_sigma, out_of))


class QNetwork(nn.Module):
    """Gives (batch, actions), or (batch, actions, atoms) for a distribution."""

    def __init__(
        self, space: Space, actions: int, config: AgentConfig, encoder: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.encoder = make_encoder(space, config) if encoder is None else Custom(encoder, space)
        self._config = config
        self._atoms = () if config.distribution == "none" else (config.atoms,)
        atoms, widths = (
            math.prod(self._atoms),
            (_feature_count(self.encoder, space), *config.hidden),
        )
        split = max(0, len(widths) - 2)  # Each dueling stream has a last hidden layer of its own.
        self.trunk = _layers(widths[: split + 1], config)
        self.advantage = _layers(widths[split:], config, actions * atoms)
        self.value = _layers(widths[split:], config, atoms) if config.dueling else None
        dense = [module for module in self.modules() if isinstance(module, Dense)]
        self.noise_sizes = [size for layer in dense for size in layer.noise_sizes]
        if config.init == "xavier":
            _xavier(dense if encoder is not None else self.modules())

    def forward(self, obs: Nest, noise: Tensor | None = None) -> Tensor:
        x, scale = self.encoder(obs), self._config.encoder_grad_scale
        if scale != 1 and x.requires_grad:
            x.register_hook(lambda gradient: gradient * scale)
        draws = None if noise is None else iter(noise.split(self.noise_sizes))
        x = _through(self.trunk, x, draws)
        outputs = self._by_action(_through(self.advantage, x, draws))
        if self.value is None:
            return outputs
        value = self._by_action(_through(self.value, x, draws))
        return outputs + (value - outputs.mean(dim=1, keepdim=True))  # Wang et al. 2016.

    @cached_property
    def tensors(self) -> list[Tensor]:
        return [*self.parameters(), *self.buffers()]

    def training_mode(self) -> AbstractContextManager:
        """Only a user's encoder can have layers that care, such as dropout."""
        return _training(self.encoder) if isinstance(self.encoder, Custom) else nullcontext()

    def _by_action(self, outputs: Tensor) -> Tensor:
        return outputs.unflatten(1, (-1, *self._atoms)) if self._atoms else outputs

    def draw_noise(self, rng: np.random.Generator) -> np.ndarray:
        """The noise of all layers for one pass."""
        normal = rng.standard_normal(sum(self.noise_sizes), np.float32)
        while self._config.noise_truncated and (outside := abs(normal) > 2).any():
            normal[outside] = rng.standard_normal(outside.sum(), np.float32)
        return np.copysign(np.sqrt(abs(normal)), normal)


@contextmanager
def _training(module: nn.Module) -> Iterator[None]:
    module.train()
    try:
        yield
    finally:
        module.eval()


def _layers(widths: tuple[int, ...], config: AgentConfig, outputs: int = 0) -> nn.ModuleList:
    layers = [Dense(widths[i], widths[i + 1], config) for i in range(len(widths) - 1)]
    if outputs:
        layers.append(Dense(widths[-1], outputs, config, 1 if config.shared_bias else outputs))
    return nn.ModuleList(layers)


def _through(layers: nn.ModuleList, x: Tensor, noise: Noise) -> Tensor:
    for layer in layers:
        x = layer.forward(x, noise)
    return x


@torch.no_grad()
def _feature_count(encoder: nn.Module, space: Space) -> int:
    def example(leaf: Any) -> Tensor:
        return torch.as_tensor(np.full((2, *leaf.shape), getattr(leaf, "start", 0), leaf.dtype))

    return encoder.eval()(map_leaves(example, leaf_spaces(space))).shape[1]


def _xavier(modules: Any) -> None:
    for module in modules:
        if isinstance(module, Dense | nn.Conv2d):
            nn.init.xavier_uniform_(module.weight)
            nn.init.zeros_(module.bias)  # type: ignore[arg-type]
