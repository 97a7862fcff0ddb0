"""Adam, centred RMSprop and Muon, for whichever parameters an agent has at each update.

Adam is torch's own, called as a function: the class `torch.optim.Adam` would fix the parameters
once and for all, and takes a second to import the compiler. torch has no RMSprop with epsilon
inside the root, which the published protocols need.

In a picture, the background has most of the variance, so a gradient says little about a small ball.
Muon steps equally far in every direction of the gradient, and so the weak ones are learned as early
as the strong ones. torch's own Muon takes no convolutions, and works in bfloat16, which is slow on
most CPUs.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from ..configs import AgentConfig


class Averages(NamedTuple):
    """The optimizer's state for one parameter."""

    mean: Tensor  # Of its gradient.
    square: Tensor  # Of its squared gradient.
    steps: Tensor


class Optimizer:
    """Takes gradient steps. It knows parameters by name, so they may be frozen or replaced."""

    def __init__(self, config: AgentConfig) -> None:
        self.config = config
        self.learning_rate = config.learning_rate
        # A faster equal of `rmsprop`, which returns False when it steps aside.
        self.rmsprop_shortcut: Callable[..., bool] | None = None
        self._averages: dict[str, Averages] = {}

    def minimize(self, loss: Tensor, parameters: dict[str, Tensor]) -> None:
        """Take one step against the gradient of `loss`."""
        for parameter in parameters.values():
            parameter.grad = None
        loss.backward()
        self.step({name: p for name, p in parameters.items() if p.grad is not None})

    @torch.no_grad()
    def step(self, parameters: dict[str, Tensor]) -> None:
        """Move each parameter by its `grad`."""
        config = self.config
        if config.max_grad_norm:
            gradients: list[Any] = [weight.grad for weight in parameters.values()]
            limit_norm(gradients, config.max_grad_norm)
        if config.weight_decay:  # It is decoupled from the gradient (Loshchilov and Hutter 2019).
            for weight in parameters.values():
                if weight.ndim > 1:
                    weight.mul_(1 - self.learning_rate * config.weight_decay)
        others = {}
        for name, weight in parameters.items():
            if config.muon and weight.ndim > 2:  # It is the kernel of a convolution.
                gradient: Any = weight.grad
                muon(weight, gradient, self.averages_of(name, weight).mean, self.learning_rate)
            else:
                others[name] = weight
        if others:
            self._step_by_element(others)

    def _step_by_element(self, parameters: dict[str, Tensor]) -> None:
        config = self.config
        weights = list(parameters.values())
        gradients: list[Any] = [weight.grad for weight in weights]
        averages = [self.averages_of(name, weight) for name, weight in parameters.items()]
        means, squares, steps = map(list, zip(*averages, strict=True))
        if config.optimizer == "adam":
            adam(
                weights, gradients, means, squares, [], steps,
                lr=self.learning_rate, beta1=0.9, beta2=0.999, eps=config.optimizer_eps,
                weight_decay=0.0, amsgrad=False, maximize=False, fused=True,
            )  # fmt: skip
            return
        arguments = (
            weights, gradients, means, squares, self.learning_rate,
            config.rmsprop_decay, config.optimizer_eps, config.optimizer == "rmsprop",
        )  # fmt: skip
        if not (self.rmsprop_shortcut and self.rmsprop_shortcut(*arguments)):
            rmsprop(*arguments)
        torch._foreach_add_(steps, 1)

    def averages_of(self, name: str, parameter: Tensor) -> Averages:
        """Return the parameter's state, laid out as it is, which fused kernels rely on."""
        old = self._averages.get(name)
        if old and _layout(old.mean) == _layout(parameter):
            return old
        steps = torch.zeros((), dtype=torch.float32, device=parameter.device)
        new = Averages(torch.zeros_like(parameter), torch.zeros_like(parameter), steps)
        if old and old.mean.shape == parameter.shape:
            for new_tensor, old_tensor in zip(new, old, strict=True):
                new_tensor.copy_(old_tensor)
        self._averages[name] = new
        return new

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        """Return the averages of each parameter, by its name."""
        return {name: averages._asdict() for name, averages in self._averages.items()}

    def load_state_dict(self, state: dict[str, Any], parameters: dict[str, Tensor]) -> None:
        """Take back what `state_dict` returned."""
        for name in state.keys() & parameters.keys():
            for field, tensor in self.averages_of(name, parameters[name])._asdict().items():
                tensor.copy_(state[name][field])


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def limit_norm(gradients: list[Tensor], limit: float) -> None:
    """Scale the gradients down, as `clip_grad_norm_` does, but only if they pass the limit."""
    norm = torch.stack(torch._foreach_norm(gradients)).norm()
    if not norm.is_cpu or norm.item() > limit:  # On a GPU, asking costs more than scaling by 1.
        torch._foreach_mul_(gradients, (limit / (norm + 1e-6)).clamp(max=1))


def rmsprop(
    weights: list[Tensor], gradients: list[Tensor], means: list[Tensor], squares: list[Tensor],
    rate: float, decay: float, eps: float, eps_inside_root: bool,
) -> None:  # fmt: skip
    """Take a step of RMSprop.

    Centred, with no momentum (Graves 2013). DeepMind adds eps inside the root, torch outside.
    """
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
    torch._foreach_addcdiv_(weights, gradients, spread, -rate)


MOMENTUM = 0.9
# The root mean square of a step, in learning rates. It is about that of Adam (Liu et al. 2025).
STEP_SIZE = 0.3
ITERATIONS = 5
LINEAR, CUBIC, QUINTIC = 3.4445, -4.775, 2.0315  # The coefficients of Jordan et al.


def muon(weight: Tensor, gradient: Tensor, mean: Tensor, rate: float) -> None:
    """Take a step, in place. The weight counts as a matrix with a row for each output channel."""
    mean.lerp_(gradient, 1 - MOMENTUM)
    ahead = gradient.lerp(mean, MOMENTUM).flatten(1)  # Nesterov's momentum.
    size = rate * STEP_SIZE * math.sqrt(max(ahead.shape))
    weight.sub_(orthogonalized(ahead).reshape(weight.shape), alpha=size)


def orthogonalized(matrix: Tensor) -> Tensor:
    """Keep the singular vectors, and bring the singular values near 1 (Newton-Schulz iteration)."""
    if matrix.shape[0] > matrix.shape[1]:  # The products below are smaller for a wide matrix.
        return orthogonalized(matrix.T).T
    x = matrix / (matrix.norm() + 1e-12)
    for _ in range(ITERATIONS):
        square = x @ x.T
        polynomial = torch.addmm(square, square, square, beta=CUBIC, alpha=QUINTIC)
        x = torch.addmm(x, polynomial, x, beta=LINEAR)
    return x
