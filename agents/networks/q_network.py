"""The Q-network: an encoder, dense layers, and outputs for each action."""

import dataclasses
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from ...configs import AgentConfig
from ...configs.values import LARGEST
from ...memory import checks
from ...memory.nest import Nest
from ..actions import Actions
from .boards import Places
from .encoders import Custom, example_batch, make_encoder, scaled_parts
from .heads import Head, PartsHead
from .images import Impala, estimate_spectral_norms
from .layers import Core, Dense, Noise, Prior, QuantileEmbedding, even_levels
from .scaling import InputScaling, ValueScaling

# A weight takes four bytes in each network, in the gradient and in the optimizer's two averages.
BYTES_PER_WEIGHT = 20
ROOM_TO_GROW = 1.25  # Moving the atoms disturbs the values, so each move leaves this much room.


class QNetwork(nn.Module):
    """Gives outputs of shape (rows, actions), or (rows, actions, atoms) for a distribution."""

    atoms: Tensor | None
    return_bounds: Tensor | None  # Those that the atoms span, if they follow the rewards.

    def __init__(
        self, space: Space, actions: Actions, config: AgentConfig, encoder: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.encoder = _encoder(space, actions, config, encoder)
        if config.impala_width and not any(isinstance(m, Impala) for m in self.encoder.modules()):
            raise ValueError(f"impala_width needs an image and no network of your own, not {space}")
        self._config = config
        is_implicit = config.distribution == "implicit"  # It has one output, run once an atom.
        has_atoms = config.distribution in ("categorical", "quantile")
        atoms = config.atoms if has_atoms else config.ensemble
        self.head = (PartsHead if actions.has_parts else Head)(actions, atoms)
        widths = (_feature_count(self.encoder, space), *config.hidden)
        _require_room((*widths, self.head.size), config)
        split = max(0, len(widths) - 2)  # Each dueling stream has a last hidden layer of its own.
        # A recurrent state is stored and used again, so no noise may come before it.
        plain = dataclasses.replace(config, noisy=False) if config.recurrent else config
        self.trunk = _layers(widths[: split + 1], plain)
        self.core = Core(widths[split], config.recurrent_units) if config.recurrent else None
        top = (config.recurrent_units if config.recurrent else widths[split], *widths[split + 1 :])
        self.embedding = QuantileEmbedding(top[0]) if is_implicit else None
        outputs = self.head.atoms if config.board_head else self.head.size
        self.advantage = _layers(top, config, outputs)
        self.value = _layers(top, config, self.head.atoms) if config.dueling else None
        is_categorical = config.distribution == "categorical"
        if is_categorical and actions.has_parts:
            raise ValueError(
                "the parts of an action have no common categorical distribution. Set distribution "
                "to 'quantile', or raise max_joint_actions."
            )
        has_values = not (is_categorical or config.cloning)
        self.scaling = (
            ValueScaling(bool(config.ensemble)) if config.scaling and has_values else None
        )
        self.prior = None
        if config.ensemble:
            flat = make_encoder(space, config, is_flat=True)
            self.prior = Prior(flat, _feature_count(flat, space), self.head.size)
        is_fitted = is_categorical and LARGEST in (-config.value_min, config.value_max)
        self.register_buffer("atoms", _atoms(config) if is_categorical else None, is_fitted)
        self.register_buffer("return_bounds", torch.zeros(2) if is_fitted else None)
        dense = [module for module in self.modules() if isinstance(module, Dense)]
        self.noise_sizes = [size for layer in dense for size in layer.noise_sizes]
        if config.init == "xavier":
            _xavier(dense if encoder is not None else self.modules())
            estimate_spectral_norms(self)

    def forward(
        self, obs: Nest, noise: Tensor | None = None, levels: Tensor | None = None
    ) -> Tensor:
        """Return the outputs for a batch of observations.

        `noise` comes from `draw_noise`. Without it, noisy layers use their mean weights.

        An implicit head gives the quantiles at `levels`, which by default are evenly spaced.
        """
        if self.core is not None:
            raise ValueError("a recurrent network needs its state. Call its step(obs, state).")
        draws = self.split_noise(noise)
        outputs = self.outputs_from(self.features(obs, draws), draws, levels)
        if self.prior is None:
            return outputs
        prior = self.head.arranged(self.prior(obs))
        return outputs + (prior * self.scaling.statistics[1] if self.scaling else prior)

    def step(self, obs: Nest, state: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return a recurrent network's outputs, and its next state."""
        assert self.core is not None
        state = self.core.step(self.features(obs), state)
        return self.outputs_from(state, self.split_noise(noise)), state

    def split_noise(self, noise: Tensor | None) -> Noise:
        """Return the noise of one pass, as the layers take it in turn."""
        return None if noise is None else iter(noise.split(self.noise_sizes))

    def features(self, obs: Nest, draws: Noise = None) -> Tensor:
        """Apply the encoder, and all hidden layers but the last."""
        x = self.encoder(obs)
        scale = self._config.encoder_grad_scale
        if scale != 1 and x.requires_grad:
            x.register_hook(lambda gradient: gradient * scale)
        return _through(self.trunk, x, draws)

    def outputs_from(self, x: Tensor, draws: Noise = None, levels: Tensor | None = None) -> Tensor:
        """Apply the last hidden layer, and the output layer."""
        if self.embedding is None:
            return self._streams(x, draws)
        levels = even_levels(self._config.atoms, x.device) if levels is None else levels
        x = self.embedding(x, levels)
        return self._streams(x.flatten(0, 1), draws).unflatten(0, (-1, x.shape[1])).movedim(1, -1)

    def _streams(self, x: Tensor, draws: Noise) -> Tensor:
        advantage = _through(self.advantage, x, draws)
        if self._config.board_head:  # Each action has had features of its own.
            advantage, x = advantage.flatten(1), x.mean(dim=1)
        value = _through(self.value, x, draws) if self.value else None
        outputs = self.head.outputs(advantage, value)
        return self.scaling(outputs) if self.scaling else outputs

    def values(self, outputs: Tensor) -> Tensor:
        """Return the Q-values, of shape (rows, actions): for a distribution, its mean."""
        if self.atoms is not None:
            return (outputs.softmax(dim=2) * self.atoms).sum(dim=2)
        if self._config.distribution != "none" or self._config.ensemble:
            return outputs.mean(dim=-1)
        return outputs

    def input_scalings(self, obs: Nest) -> list[tuple[InputScaling, np.ndarray]]:
        """Return each scaling of the inputs, with the rows of `obs` that it standardises."""
        encoders = [self.encoder, *([self.prior.encoder] if self.prior else [])]
        return [pair for encoder in encoders for pair in scaled_parts(encoder, obs)]

    @torch.no_grad()
    def rescale_outputs(self, factor: float, shift: float) -> None:
        """Change the last layers, so that each of their outputs x becomes factor * x + shift."""
        streams = [self.advantage, *([self.value] if self.value else [])]
        for stream in streams:
            torch._foreach_mul_(list(stream[-1].parameters()), factor)
        last: Any = streams[-1][-1]
        last.bias.add_(shift)

    def cover_returns(self, lowest: float, highest: float) -> None:
        """Widen the atoms, if need be, so that they span these returns."""
        assert self.return_bounds is not None and self.atoms is not None
        low, high = self.return_bounds.tolist()
        if lowest < low or highest > high:
            low = ROOM_TO_GROW * lowest if lowest < low else low
            high = ROOM_TO_GROW * highest if highest > high else high
            self.return_bounds.copy_(torch.tensor([low, high]))
            self.atoms.copy_(_atoms(self._config, low, high))

    @property
    def tensors(self) -> list[Tensor]:
        """All that the target network copies."""
        buffers = [tensor for name, tensor in self.named_buffers() if not name.startswith("head.")]
        return [*self.parameters(), *buffers]

    def training_mode(self) -> AbstractContextManager:
        """Turn on a user's dropout and the like, and lets spectral norms follow the weights."""
        has_modes = isinstance(self.encoder, Custom) or self._config.spectral_norm
        return _training(self.encoder) if has_modes else nullcontext()

    def draw_noise(self, rng: np.random.Generator) -> np.ndarray:
        """Return the noise of all layers for one pass."""
        normal = rng.standard_normal(sum(self.noise_sizes), np.float32)
        while self._config.noise_truncated and (outside := abs(normal) > 2).any():
            normal[outside] = rng.standard_normal(outside.sum(), np.float32)
        return np.copysign(np.sqrt(abs(normal)), normal)


def _encoder(
    space: Space, actions: Actions, config: AgentConfig, users: nn.Module | None
) -> nn.Module:
    if not config.board_head:
        return make_encoder(space, config) if users is None else Custom(users, space)
    if users or actions.has_parts or config.recurrent or config.distribution == "implicit":
        raise ValueError(
            "board_head does not work with your own network, a head for each part, recurrence or "
            "implicit quantiles. Turn it off."
        )
    return Places(space, actions.count, config)


@contextmanager
def _training(module: nn.Module) -> Iterator[None]:
    module.train()
    try:
        yield
    finally:
        module.eval()


def _require_room(widths: tuple[int, ...], config: AgentConfig) -> None:
    weights = sum(inputs * outputs for inputs, outputs in pairwise(widths))
    needed = weights * BYTES_PER_WEIGHT * (2 if config.noisy else 1)
    if needed > 2**28 and needed > checks.free_ram():
        raise MemoryError(
            f"with hidden = {list(config.hidden)} the network has {weights:,} weights, and "
            f"training it needs {checks.in_units(needed)} of RAM. Only "
            f"{checks.in_units(checks.free_ram())} is free. Make the hidden layers narrower."
        )


def _layers(widths: tuple[int, ...], config: AgentConfig, outputs: int = 0) -> nn.ModuleList:
    layers = [Dense(inputs, units, config) for inputs, units in pairwise(widths)]
    if outputs:
        layers.append(Dense(widths[-1], outputs, config, 1 if config.shared_bias else outputs))
    return nn.ModuleList(layers)


def _through(layers: nn.ModuleList, x: Tensor, noise: Noise) -> Tensor:
    for layer in layers:
        x = layer(x) if noise is None else layer(x, noise)
    return x


def _atoms(config: AgentConfig, low: float = -1.0, high: float = 1.0) -> Tensor:
    """Return evenly spaced atoms. `low` and `high` stand in for the ends that are not set."""
    span = high - low
    if config.value_min != -LARGEST:
        low = config.value_min
        high = high if high > low else low + span
    if config.value_max != LARGEST:
        high = config.value_max
        low = low if low < high else high - span
    return torch.linspace(low, high, config.atoms, dtype=torch.float32)


@torch.no_grad()
def _feature_count(encoder: nn.Module, space: Space) -> int:
    return encoder.eval()(example_batch(space)).shape[-1]


def _xavier(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if isinstance(module, Dense | nn.Conv2d | nn.Linear):
            nn.init.xavier_uniform_(_own_weight(module))
            nn.init.zeros_(module.bias)  # type: ignore[arg-type]


def _own_weight(layer: Any) -> Tensor:
    """Return a layer's weight as it is stored, before any spectral norm."""
    is_normalized = hasattr(layer, "parametrizations")
    return layer.parametrizations.weight.original if is_normalized else layer.weight
