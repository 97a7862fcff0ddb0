"""Adam and centred RMSprop, each stepping all parameters in one go.

The classes of torch.optim import the compiler, which takes a second, and spend longer in Python
on a step than a small network spends on arithmetic.
"""

import torch
from torch import Tensor

from ..configs import AgentConfig
from .fused_optimizers import rmsprop_on_tensors


class Optimizer:
    def __init__(self, parameters: list[Tensor], config: AgentConfig) -> None:
        self._parameters, self._config = parameters, config
        self.means = [torch.zeros_like(p) for p in parameters]
        self.squares = [torch.zeros_like(p) for p in parameters]
        self.steps = torch.zeros((), device=parameters[0].device)

    def minimize(self, loss: Tensor) -> None:
        for parameter in self._parameters:
            parameter.grad = None
        loss.backward()
        self.step([torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters])

    @torch.no_grad()
    def step(self, gradients: list[Tensor]) -> None:
        config = self._config
        if config.max_grad_norm:
            limit_norm(gradients, config.max_grad_norm)
        self.steps += 1
        parameters, rate, eps = self._parameters, config.learning_rate, config.optimizer_eps
        if config.optimizer == "adam":
            return adam(parameters, gradients, self.means, self.squares, self.steps, rate, eps)
        state = parameters, gradients, self.means, self.squares
        settings = rate, config.rmsprop_decay, eps, config.optimizer == "rmsprop"
        if not (config.fused and rmsprop_on_tensors(state, *settings)):
            rmsprop(*state, *settings)


def limit_norm(gradients: list[Tensor], limit: float) -> None:
    norm = torch.stack(torch._foreach_norm(gradients)).norm()
    if not norm.is_cpu or norm.item() > limit:  # On a GPU, asking costs more than scaling by 1.
        torch._foreach_mul_(gradients, (limit / (norm + 1e-6)).clamp(max=1))


def adam(
    parameters: list[Tensor], gradients: list[Tensor], means: list[Tensor], squares: list[Tensor],
    steps: Tensor, rate: float, eps: float,
) -> None:  # fmt: skip
    """Kingma and Ba 2015, by the kernel behind torch.optim.Adam(fused=True)."""
    torch._fused_adam_(
        parameters, gradients, means, squares, [], [steps] * len(parameters),
        lr=rate, beta1=0.9, beta2=0.999, weight_decay=0.0, eps=eps, amsgrad=False, maximize=False,
    )  # fmt: skip


def rmsprop(
    parameters: list[Tensor], gradients: list[Tensor], means: list[Tensor], squares: list[Tensor],
    rate: float, decay: float, eps: float, eps_inside_root: bool,
) -> None:  # fmt: skip
    """Centred, with no momentum (Graves 2013). DeepMind adds eps inside the root, torch outside."""
    torch._foreach_lerp_(means, gradients, 1 - decay)
    torch._foreach_mul_(squares, decay)
    torch._foreach_addcmul_(squares, gradients, gradients, 1 - decay)
    spread = torch._foreach_addcmul(squares, means, means, -1)
    # Rounding can leave a variance just below zero, and MKL is six times slower on the root of 0.
    torch._foreach_clamp_min_(spread, 1e-37)
    if eps_inside_root:
        torch._foreach_add_(spread, eps)
    torch._foreach_sqrt_(spread)
    if not eps_inside_root:
        torch._foreach_add_(spread, eps)
    torch._foreach_addcdiv_(parameters, gradients, spread, -rate)
