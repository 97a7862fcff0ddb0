import math

import pytest
import torch

from relive.agents.optimizers import Optimizer, orthogonalized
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


def with_even_singular_values(matrix):
    """Muon's five iterations, applied to each singular value by itself."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return ((left * values) @ right).float()


@pytest.mark.parametrize("shape", [(3, 8), (8, 3)])
def test_weak_and_strong_directions_come_out_about_as_long(shape):
    matrix = torch.zeros(shape)
    matrix[range(3), range(3)] = torch.tensor([500.0, -30, 5])
    result = orthogonalized(matrix)
    assert torch.equal(result.sign(), matrix.sign())
    assert result.diagonal().abs().tolist() == pytest.approx([1, 1, 1], abs=0.33)
    assert not orthogonalized(torch.zeros(shape)).any()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_muon_against_its_formula(layout):
    gradients = torch.randn(4, 3, 2, 2, 2, generator=torch.Generator().manual_seed(0))
    kernel = torch.ones(3, 2, 2, 2).contiguous(memory_format=layout)
    optimizer = Optimizer(AgentConfig(muon=True, learning_rate=0.1, weight_decay=0.5))
    mean = torch.zeros(3, 8)
    expected = torch.ones(3, 8)
    for gradient in gradients:
        kernel.grad = gradient.clone()
        optimizer.step({"kernel": kernel})
        mean = 0.9 * mean + 0.1 * gradient.flatten(1)
        direction = with_even_singular_values(0.9 * mean + 0.1 * gradient.flatten(1))
        expected = (1 - 0.1 * 0.5) * expected - 0.1 * 0.3 * math.sqrt(8) * direction
    torch.testing.assert_close(kernel.flatten(1), expected, atol=1e-4, rtol=0)
