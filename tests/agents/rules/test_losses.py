"""Each rule against values worked out by hand, or by a slow loop written from the paper."""

import math

import numpy as np
import pytest
import torch

from relive.agents.networks.layers import Dense
from relive.agents.rules import distributional, mean
from relive.configs import AgentConfig


def tensor(*values):
    return torch.tensor(values, dtype=torch.float32)


def value_and_gradient(function, x):
    x = x.clone().requires_grad_()
    value = function(x)
    return value.tolist(), torch.autograd.grad(value.sum(), x)[0].tolist()


def test_huber_clips_the_gradient_and_not_the_error():
    result = value_and_gradient(lambda q: mean.huber_loss(q, torch.zeros(4)), tensor(0, 0.5, 1, -3))
    assert result == ([0, 0.125, 0.5, 2.5], [0, 0.5, 1, -1])


def test_the_squared_loss_has_no_half():
    assert value_and_gradient(lambda q: mean.squared_loss(q, tensor(1)), tensor(4)) == ([9], [6])


def test_dqn_zoo_clips_weight_times_error():
    weight = tensor(0.25, 0.25, 1, 0.5, 0.5)
    loss = lambda q: weight * mean.clipped_loss(q, torch.zeros(5), weight)  # noqa: E731
    assert value_and_gradient(loss, tensor(2, -8, 3, 2, 0))[1] == [0.5, -1, 1, 1, 0]


@pytest.mark.parametrize(
    ("reward", "discount", "expected"),
    [
        (0, 1, [0.2, 0.3, 0.5]),  # Every point lands exactly on an atom.
        (0, 0.5, [0.1, 0.65, 0.25]),
        (0.25, 0, [0, 0.75, 0.25]),
        (1, 1, [0, 0.2, 0.8]),
        (-9, 1, [1, 0, 0]),
        (1, 0, [0, 0, 1]),
    ],
)
def test_projection_by_hand(reward, discount, expected):
    atoms = tensor(-1, 0, 1)
    moved = reward + discount * atoms[None]
    assert distributional.project(moved, tensor([0.2, 0.3, 0.5]), atoms)[
        0
    ].tolist() == pytest.approx(expected)


def test_projection_against_equation_7_of_the_paper():
    rng, atoms = np.random.default_rng(0), np.linspace(-10, 10, 51)
    points, shares = rng.uniform(-12, 12, (9, 51)), rng.dirichlet(np.ones(51), 9)
    nearness = np.clip(1 - abs(points.clip(-10, 10)[:, None] - atoms[:, None]) / 0.4, 0, 1)
    ours = distributional.project(*map(torch.tensor, (points, shares, atoms)))
    np.testing.assert_allclose(ours, (nearness * shares[:, None]).sum(2), atol=1e-12)


def test_categorical_loss():
    logits = tensor([0, math.log(3)], [0, 1000])
    loss = distributional.cross_entropy(logits, tensor([0.5, 0.5], [0, 1]))
    assert loss.tolist() == pytest.approx([-(math.log(0.25) + math.log(0.75)) / 2, 0])


@pytest.mark.parametrize("threshold", [1, 0])
def test_quantile_loss(threshold):
    # Level 1/4 at 0 misses by +0.5 and +3; level 3/4 at 1 misses by -0.5 and +2.
    sizes = [0.125, 2.5, 0.125, 1.5] if threshold else [0.5, 3, 0.5, 2]
    by_hand = np.dot([0.25, 0.25, 0.25, 0.75], sizes) / 2
    loss = distributional.quantile_loss(tensor([0, 1]), tensor([0.5, 3]), threshold)
    assert loss.item() == pytest.approx(by_hand)


@pytest.mark.parametrize("rows", [2, 32])
def test_a_noisy_layer_equals_its_weights_with_the_noise_added(rows):
    layer = Dense(4, 3, AgentConfig(noisy=True, noise_sigma=0.1), biases=3)
    assert layer.weight_sigma.unique().tolist() == pytest.approx([0.1 / 2])
    x = torch.linspace(-1, 2, 4 * rows).view(rows, 4)
    into, out_of = tensor(1, -2, 0, 0.5), tensor(3, -1, 0.25)
    weight = layer.weight + layer.weight_sigma * torch.outer(out_of, into)
    expected = x @ weight.T + layer.bias + layer.bias_sigma * out_of
    torch.testing.assert_close(layer(x, iter([into, out_of])), expected)
    torch.testing.assert_close(layer(x), x @ layer.weight.T + layer.bias)
