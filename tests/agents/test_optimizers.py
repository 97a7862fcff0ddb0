import math

import pytest
import torch

from relive.agents.optimizers import Optimizer
from relive.configs import AgentConfig


def after_steps(gradients, **settings):
    weight = torch.zeros(gradients.shape[1])
    optimizer = Optimizer(AgentConfig(learning_rate=0.1, optimizer_eps=0.01, **settings))
    for gradient in gradients:
        weight.grad = gradient.clone()
        optimizer.step({"weight": weight})
    return weight


def test_deepminds_rmsprop_has_eps_inside_the_root_and_no_momentum():
    mean = square = weight = 0.0
    for gradient in (2, -1, 0, 0):
        mean, square = 0.95 * mean + 0.05 * gradient, 0.95 * square + 0.05 * gradient**2
        weight -= 0.1 * gradient / math.sqrt(square - mean**2 + 0.01)
    assert after_steps(
        torch.tensor([[2.0], [-1], [0], [0]]), optimizer="rmsprop"
    ).item() == pytest.approx(weight, abs=1e-6)


def test_rmsprop_survives_a_constant_gradient():
    assert after_steps(torch.full((600, 9), 1234.567), optimizer="torch-rmsprop").isfinite().all()


@pytest.mark.parametrize("name", ["adam", "torch-rmsprop"])
def test_against_torchs_optimizers_with_a_norm_limit(name):
    gradients = torch.randn(9, 5, generator=torch.Generator().manual_seed(0))
    weight, options = torch.zeros(5), {"lr": 0.1, "eps": 0.01}
    if name == "adam":
        theirs = torch.optim.Adam([weight], **options)
    else:
        theirs = torch.optim.RMSprop([weight], alpha=0.95, centered=True, **options)
    for gradient in gradients:
        weight.grad = gradient.clone()
        torch.nn.utils.clip_grad_norm_([weight], 2)
        theirs.step()
    torch.testing.assert_close(after_steps(gradients, optimizer=name, max_grad_norm=2), weight)
