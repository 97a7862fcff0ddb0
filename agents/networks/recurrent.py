"""The layer that gives a network a state from step to step."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Core(nn.GRU):
    """One GRU layer (Cho et al. 2014). Its output at a step is also its next state."""

    weight_ih_l0: Tensor
    weight_hh_l0: Tensor
    bias_ih_l0: Tensor
    bias_hh_l0: Tensor

    def __init__(self, inputs: int, units: int) -> None:
        super().__init__(inputs, units, batch_first=True, dtype=torch.float32)

    def unroll(self, features: Tensor, state: Tensor) -> Tensor:
        """From (rows, steps, features) and (rows, units), to the state after each step."""
        # cuDNN gives a gradient only in training mode, which changes nothing else in one layer.
        return self.train()(features, state[None].contiguous())[0]

    def step(self, features: Tensor, state: Tensor) -> Tensor:
        """One step of `unroll`, written out so that it can be exported for any number of rows."""
        reset, keep, new = F.linear(features, self.weight_ih_l0, self.bias_ih_l0).chunk(3, dim=1)
        recalled = F.linear(state, self.weight_hh_l0, self.bias_hh_l0).chunk(3, dim=1)
        reset = torch.sigmoid(reset + recalled[0])
        keep = torch.sigmoid(keep + recalled[1])
        return keep * state + (1 - keep) * torch.tanh(new + reset * recalled[2])
