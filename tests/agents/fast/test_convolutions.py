"""The compiled convolutions give what torch's give, whichever parts of the images are the same."""

import copy

import numpy as np
import pytest
import torch
from envs import Drift
from gymnasium import spaces
from helpers import filled
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from relive.agents import DQN, devices
from relive.agents.fast.conv import Convolutions, can_compile
from relive.agents.networks.encoders import make_encoder
from relive.configs import AgentConfig, load
from relive.training.system import torch_settings

pytestmark = pytest.mark.skipif(not devices.OPENMP, reason="this torch has no GNU-style OpenMP")
ATARI = (4, 84, 84)


@pytest.fixture(autouse=True, scope="module")
def without_onednn():
    """In torch 2.13, its gradient of a strided 1x1 convolution can crash the process."""
    torch.backends.mkldnn.enabled = False
    yield
    torch.backends.mkldnn.enabled = True


def both(shape, **settings):
    space = spaces.Box(0, 255, shape, np.uint8)
    config = AgentConfig(**settings)
    # With some seeds a unit lies within rounding of 0, and only one side's ReLU lets it through.
    with torch_settings(1, seed=0):
        ours = make_encoder(space, config)
    plain = copy.deepcopy(ours)
    ours.shortcut = Convolutions(ours, config) if can_compile(ours, config) else None
    return ours, plain


def scenes(count, shape, changes):
    """One background, with a few single bytes changed in each image."""
    rng = np.random.default_rng(0)
    images = np.repeat(rng.integers(256, size=(1, *shape), dtype=np.uint8), count, axis=0)
    for image in images.reshape(count, -1):
        image[rng.integers(image.size, size=changes)] ^= 128
        image[rng.choice([0, -1])] ^= 128 * bool(changes)
    return torch.from_numpy(images)


def assert_same(ours, plain, images, parts):
    with torch_settings(parts, seed=0):
        got, wanted = ours(images), plain(images)
        slopes = torch.randn(wanted.shape)
        gradients = torch.autograd.grad(got, list(ours.parameters()), slopes)
        expected = torch.autograd.grad(wanted, list(plain.parameters()), slopes)
        with torch.no_grad():
            assert torch.equal(ours(images), got)
    assert "Convolve" in got.grad_fn.name()
    for a, b in zip((got, *gradients), (wanted, *expected), strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=2e-5 * b.abs().max().item())


def nearest_to_zero(encoder, images):
    encoder = copy.deepcopy(encoder)
    sizes = []
    for layer in encoder.layers:
        layer.register_forward_hook(lambda _, inputs, units: sizes.append(units.abs().min()))
    encoder(images)
    return min(sizes)


@pytest.mark.parametrize("preset", ["sb3-atari", "dopamine", "der", "pong-fast"])
@pytest.mark.parametrize("changes", [0, 5, 10**5])
def test_the_presets_networks(preset, changes):
    names = "convolutions", "same_padding", "pixel_offset", "pixel_scale"
    encoders = both(ATARI, **{name: getattr(load(preset), name) for name in names})
    assert_same(*encoders, scenes(5, ATARI, changes), parts=2)


LAYERS = st.tuples(st.sampled_from([16, 48]), st.integers(1, 5), st.integers(1, 2))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    shape=st.sampled_from([(37, 41), (3, 36, 50), (45, 38, 3), (2, 40, 40, 3)]),
    convolutions=st.lists(LAYERS, min_size=1, max_size=3),
    same_padding=st.booleans(),
    count=st.integers(1, 9),
    changes=st.sampled_from([1, 20]),
    parts=st.integers(1, 3),
    gain=st.sampled_from([0, 4, 64]),
)
def test_any_layers(shape, convolutions, same_padding, count, changes, parts, gain):
    layers = {"convolutions": convolutions, "same_padding": same_padding}
    encoders = both(shape, **layers, pixel_offset=87, frame_differences=gain)
    images = scenes(count, shape, changes)
    assume(nearest_to_zero(encoders[1], images) > 2e-8)  # Rounding would decide that unit's ReLU.
    assert_same(*encoders, images, parts)


@pytest.mark.parametrize("optimizer", ["adam", "rmsprop"])
def test_an_agent_makes_the_same_updates(optimizer):
    """Its weights lie in another order in memory, which the optimizer's state has to share."""
    space = spaces.Box(0, 255, (2, 40, 44), np.uint8)
    batch = filled(Drift(space, 5), 8).sample(8)
    config = {"hidden": (8,), "optimizer": optimizer, "optimizer_eps": 1e-3, "max_grad_norm": 0.1}
    ours, plain = (
        DQN(space, spaces.Discrete(3), AgentConfig(**config, fused=f), seed=0)
        for f in (True, False)
    )
    for _ in range(3):
        torch.testing.assert_close(ours.learn(batch), plain.learn(batch))
    torch.testing.assert_close(ours.online.state_dict(), plain.online.state_dict())


def test_features_do_not_depend_on_the_rest_of_the_batch():
    ours, images = both(ATARI)[0], scenes(6, ATARI, 5)
    assert torch.equal(ours(images), torch.cat([ours(image[None]) for image in images]))


def test_a_copy_uses_its_own_weights():
    ours, images = both(ATARI)[0], scenes(2, ATARI, 5)
    other = copy.deepcopy(ours)
    torch.nn.init.constant_(other.layers[-1].bias, torch.nan)
    assert other(images).isnan().all() and ours(images).isfinite().all()


@pytest.mark.filterwarnings("ignore")
def test_torch_runs_what_the_compiled_code_cannot():
    (ours, plain), images = both(ATARI), scenes(2, ATARI, 5)
    torch.testing.assert_close(ours(images.float()), plain(images))
    traced = torch.jit.trace(ours, torch.zeros_like(images))
    torch.testing.assert_close(traced(images), plain(images))
    ours.layers[-1] = plain.layers[-1] = torch.nn.Conv2d(64, 5, 2)
    torch.testing.assert_close(ours(images), plain(images))
    for odd in ({"convolutions": [(5, 8, 4)]}, {"same_padding": True, "pixel_offset": 0.5}):
        ours, plain = both(ATARI, **odd)
        assert torch.equal(ours(images), plain(images))


@pytest.mark.skipif(not devices.OPENMP, reason="this torch has no GNU-style OpenMP")
def test_the_self_check_passes_if_the_agent_acts_before_it_learns():
    space = spaces.Box(0, 255, (3, 37, 41), np.uint8)
    agent = DQN(space, spaces.Discrete(2), AgentConfig(convolutions=[(16, 7, 7)]), seed=0)
    agent.act(space.sample())
    assert "compiled convolutions" in agent.learning_path
