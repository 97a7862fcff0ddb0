"""The dense layer."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...configs import AgentConfig

FEW_ROWS = 16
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
        """A noisy layer takes two vectors from `noise`: one for its inputs, one for its outputs."""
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


def _floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32)
