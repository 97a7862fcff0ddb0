"""The dense layer, the GRU, and IQN's embedding of quantiles."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...configs import AgentConfig
from ...memory.nest import Nest

FEW_ROWS = 16
PRIOR_UNITS = 64
PRIOR_SIZE = 1.0  # In deviations of the values.
Noise = Iterator[Tensor] | None


class Dense(nn.Module):
    """A linear layer, which may be noisy (Fortunato et al. 2018), normalised and rectified.

    An output layer names its number of `biases`. Any other is a hidden layer, with a ReLU.
    """

    def __init__(
        self, inputs: int, outputs: int, config: AgentConfig, biases: int | None = None
    ) -> None:
        super().__init__()
        self.is_hidden = biases is None
        bound = 1 / math.sqrt(inputs)
        self.weight = nn.Parameter(_floats(outputs, inputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(_floats(biases or outputs).uniform_(-bound, bound))
        has_norm = config.layer_norm and self.is_hidden
        self.norm = nn.LayerNorm(outputs, dtype=torch.float32) if has_norm else None
        self.noise_sizes = [inputs, outputs] if config.noisy else []
        if config.noisy:
            sigma = config.noise_sigma * bound
            self.weight_sigma = nn.Parameter(_floats(outputs, inputs).fill_(sigma))
            if config.noise_bias_by_outputs:  # Kaixhin/Rainbow does so. The paper does not.
                sigma = config.noise_sigma / math.sqrt(outputs)
            self.bias_sigma = nn.Parameter(_floats(outputs).fill_(sigma))

    def forward(self, x: Tensor, noise: Noise = None) -> Tensor:
        """Apply the layer.

        A noisy layer takes two vectors from `noise`: one for its inputs, one for its outputs.
        """
        y = F.linear(x, self.weight, self.bias) if noise is None else self._noisy(x, noise)
        if not self.is_hidden:
            return y
        return y.relu_() if self.norm is None else self.norm(y).relu()

    def _noisy(self, x: Tensor, noise: Iterator[Tensor]) -> Tensor:
        into = next(noise)
        out_of = next(noise)
        if len(x) < FEW_ROWS:  # A second product then costs less than forming the noisy weights.
            extra = F.linear(x * into, self.weight_sigma, self.bias_sigma)
            return torch.addcmul(F.linear(x, self.weight, self.bias), extra, out_of)
        weight = torch.addcmul(self.weight, self.weight_sigma, torch.outer(out_of, into))
        bias = torch.addcmul(self.bias, self.bias_sigma, out_of)
        return F.linear(x, weight, bias)


class Prior(nn.Module):
    """A fixed random function, which an ensemble's members must cancel wherever they have data.

    Elsewhere it makes them disagree, and so explore (Osband et al. 2018).
    """

    first: Tensor
    second: Tensor

    def __init__(self, encoder: nn.Module, features: int, outputs: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.register_buffer("first", _floats(features, PRIOR_UNITS).normal_())
        self.register_buffer("second", _floats(PRIOR_UNITS, outputs).normal_())

    def forward(self, obs: Nest) -> Tensor:
        hidden = F.layer_norm(self.encoder(obs) @ self.first, (PRIOR_UNITS,)).relu()
        return hidden @ self.second * (PRIOR_SIZE * math.sqrt(2 / PRIOR_UNITS))


def _floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32)


class Core(nn.GRU):
    """One GRU layer (Cho et al. 2014). Its output at a step is also its next state."""

    weight_ih_l0: Tensor
    weight_hh_l0: Tensor
    bias_ih_l0: Tensor
    bias_hh_l0: Tensor

    def __init__(self, inputs: int, units: int) -> None:
        super().__init__(inputs, units, batch_first=True, dtype=torch.float32)

    def unroll(self, features: Tensor, state: Tensor) -> Tensor:
        """Return the state after each step, from (rows, steps, features) and (rows, units)."""
        # cuDNN gives a gradient only in training mode, which changes nothing else in one layer.
        return self.train()(features, state[None].contiguous())[0]

    def step(self, features: Tensor, state: Tensor) -> Tensor:
        """Take one step of `unroll`, in a way that can be exported for any number of rows."""
        reset, keep, new = F.linear(features, self.weight_ih_l0, self.bias_ih_l0).chunk(3, dim=1)
        recalled = F.linear(state, self.weight_hh_l0, self.bias_hh_l0).chunk(3, dim=1)
        reset = torch.sigmoid(reset + recalled[0])
        keep = torch.sigmoid(keep + recalled[1])
        return keep * state + (1 - keep) * torch.tanh(new + reset * recalled[2])


COSINES = 64


class QuantileEmbedding(nn.Module):
    """Lets the layers after it give the return's quantile at any level (equation 4)."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.linear = nn.Linear(COSINES, features, dtype=torch.float32)

    def forward(self, features: Tensor, levels: Tensor) -> Tensor:
        """Return (rows, atoms, features), from (rows, features) and (rows or 1, atoms)."""
        frequencies = math.pi * torch.arange(1, COSINES + 1, device=levels.device)
        return features[:, None] * self.linear(torch.cos(levels[:, :, None] * frequencies)).relu()


def even_levels(count: int, device: torch.device) -> Tensor:
    """Return the middles of `count` equal parts of 0 to 1, with shape (1, count)."""
    return (torch.arange(count, device=device)[None] + 0.5) / count
