"""The settings of the agent, checked against arithmetic that can be done by hand."""

import dataclasses
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from envs import Masked
from gymnasium import spaces
from settings.probes import GREEDY, Corridor, set_values, tiny_run

from relive.agents import DQN
from relive.configs import AgentConfig
from relive.configs.files import to_toml
from relive.memory import ReplayMemory
from relive.training import train

VECTOR = spaces.Box(-10, 10, (2,))
PICTURE = spaces.Box(0, 255, (1, 36, 36), np.uint8)
GRID = spaces.Box(0, 1, (6, 6, 2))
ZERO = np.float32([0, 0])
OUTPUT_BIAS = "advantage.0.bias"
# With so large an epsilon, Adam's first step is the gradient itself.
GRADIENT_STEP = {"learning_rate": 1e6, "optimizer_eps": 1e6}

on_both_paths = pytest.mark.parametrize("fused", [False, True])


def make_agent(space=VECTOR, actions=2, **settings):
    """It has no hidden layer unless it is given one."""
    config = AgentConfig(**{"hidden": (), "loss": "huber"} | settings)
    return DQN(space, spaces.Discrete(actions), config, seed=0)


def one_step(reward=0.0, obs=ZERO, terminated=True, weight=1.0):
    """A batch of one transition, with action 0 and a discount of 0.5 unless it terminates."""
    memory = ReplayMemory(1, gamma=0.5)
    memory.add(obs, 0, reward, obs, terminated, not terminated)
    return dataclasses.replace(memory.transitions(), weight=np.float32([weight]))


def weights(network):
    return {name: tensor.numpy().copy() for name, tensor in network.state_dict().items()}


def shapes(agent):
    """The shape of each weight matrix or kernel, from input to output."""
    return [array.shape for name, array in weights(agent.online).items() if name.endswith("weight")]


def descent(agent, batch):
    """How far one update lowers each weight. With `GRADIENT_STEP`, this is its gradient."""
    before = weights(agent.online)
    agent.learn(batch)
    return {name: before[name] - after for name, after in weights(agent.online).items()}


def example(space):
    space.seed(0)
    return space.sample()


def test_train_hands_the_agent_every_one_of_its_settings():
    settings = {
        "double": True,
        "dueling": True,
        "distribution": "categorical",
        "atoms": 7,
        "value_min": -2.0,
        "value_max": 3.0,
        "noisy": True,
        "noise_sigma": 0.2,
        "noise_truncated": True,
        "layer_norm": True,
        "target_tau": 0.3,
        "loss": "squared",
        "huber_threshold": 2.0,
        "optimizer": "rmsprop",
        "learning_rate": 0.02,
        "optimizer_eps": 0.1,
        "rmsprop_decay": 0.5,
        "max_grad_norm": 4.0,
        "hidden": (5, 6),
        "convolutions": ((2, 3, 1),),
        "same_padding": True,
        "pixel_offset": 9.0,
        "pixel_scale": 8.0,
        "frame_differences": 3,
        "muon": True,
        "init": "xavier",
        "shared_bias": True,
        "encoder_grad_scale": 0.5,
        "mask_key": "legal",
        "fused": False,
        "bfloat16": True,
    }
    stored = dataclasses.replace(tiny_run().agent.config, **settings | {"mask_key": ""})
    Path("all.toml").write_text(to_toml(stored))  # Typed, some would be refused as idle.
    config = train(Corridor, "all.toml").agent.config
    assert {name: getattr(config, name) for name in settings} == settings | {"mask_key": ""}


# The learning target and the loss


@pytest.mark.setting("double")
@on_both_paths
@pytest.mark.parametrize(("double", "next_value"), [(False, 10), (True, 4)])
def test_double_lets_the_online_network_choose_the_next_action(fused, double, next_value):
    agent = make_agent(double=double, fused=fused)
    set_values(agent.online, [1, 2])
    set_values(agent.target, [10, 4])
    error = agent.learn(one_step(reward=3, terminated=False))
    assert abs(error.item()) == pytest.approx(3 + 0.5 * next_value - 1)


@pytest.mark.setting("loss", "huber_threshold")
@on_both_paths
@pytest.mark.parametrize(
    ("loss", "error", "gradient"),
    [
        ("huber", 1.5, 0.5 * 1.5),
        ("huber", 10, 0.5 * 2),
        ("squared", 10, 0.5 * 2 * 10),
        ("clipped", 3, 0.5 * 3),
        ("clipped", 10, 2),
    ],
)
def test_each_loss_has_its_gradient(fused, loss, error, gradient):
    agent = make_agent(loss=loss, huber_threshold=2, fused=fused, **GRADIENT_STEP)
    set_values(agent.online, [error, 0])
    moved = descent(agent, one_step(weight=0.5))
    assert moved[OUTPUT_BIAS] == pytest.approx([gradient, 0], rel=1e-3)


@pytest.mark.setting("distribution", "atoms", "value_min", "value_max")
def test_a_categorical_agent_learns_the_chances_of_evenly_spaced_atoms():
    agent = make_agent(
        distribution="categorical", atoms=3, value_min=-1, value_max=7, **GRADIENT_STEP
    )
    chances = np.array([[0.5, 0.25, 0.25], [0.1, 0.1, 0.8]])
    set_values(agent.online, np.log(chances))
    assert agent.values(ZERO) == pytest.approx(chances @ [-1, 3, 7])
    # A return of 4 is shared between the atoms at 3 and 7, three parts to one.
    moved = descent(agent, one_step(reward=4))
    assert moved[OUTPUT_BIAS][:3] == pytest.approx(chances[0] - [0, 0.75, 0.25], abs=1e-4)


@pytest.mark.setting("distribution", "atoms", "huber_threshold")
@pytest.mark.parametrize(("threshold", "slopes"), [(0, [1, 1]), (2, [2, 0.5])])
def test_a_quantile_agent_pulls_each_quantile_by_its_level(threshold, slopes):
    agent = make_agent(distribution="quantile", atoms=2, huber_threshold=threshold, **GRADIENT_STEP)
    set_values(agent.online, [[-3, 0.5], [2, 6]])
    assert agent.values(ZERO) == pytest.approx([-1.25, 4])
    # The quantile of level 1/4 lies below the return of 0, and that of level 3/4 above it.
    moved = descent(agent, one_step(reward=0))
    assert moved[OUTPUT_BIAS][:2] == pytest.approx([-slopes[0] / 4, slopes[1] / 4], rel=1e-3)


@pytest.mark.setting("target_tau")
@on_both_paths
@pytest.mark.parametrize(("tau", "expected"), [(1, [8, 4]), (0.25, [2, 7])])
def test_a_target_update_moves_tau_of_the_way(fused, tau, expected):
    agent = make_agent(target_tau=tau, fused=fused)
    set_values(agent.online, [8, 4])
    set_values(agent.target, [0, 8])
    agent.update_target()
    assert weights(agent.target)[OUTPUT_BIAS].tolist() == expected


# The optimizer


@pytest.mark.setting("optimizer", "learning_rate", "optimizer_eps", "rmsprop_decay")
@on_both_paths
@pytest.mark.parametrize(
    ("optimizer", "divisor"),
    [
        # After one gradient of 0.5, RMSprop's variance is 0.5**2 * 0.8 * (1 - 0.8), or 0.04.
        ("adam", 0.5 + 0.05),
        ("rmsprop", math.sqrt(0.04 + 0.05)),
        ("torch-rmsprop", math.sqrt(0.04) + 0.05),
    ],
)
def test_each_optimizer_takes_its_first_step(fused, optimizer, divisor):
    agent = make_agent(
        optimizer=optimizer, learning_rate=0.1, optimizer_eps=0.05, rmsprop_decay=0.8, fused=fused
    )
    set_values(agent.online, [0.5, 0])
    moved = descent(agent, one_step())
    assert moved[OUTPUT_BIAS] == pytest.approx([0.1 * 0.5 / divisor, 0], rel=1e-4)


@pytest.mark.setting("max_grad_norm")
@on_both_paths
@pytest.mark.parametrize(("limit", "norm"), [(0, 3), (5, 3), (0.6, 0.6)])
def test_the_whole_gradient_is_scaled_down_to_the_limit(fused, limit, norm):
    agent = make_agent(max_grad_norm=limit, fused=fused, **GRADIENT_STEP)
    set_values(agent.online, [1, 0])
    moved = descent(agent, one_step(obs=np.float32([2, 2])))
    gradient = [*moved["advantage.0.weight"][0], moved[OUTPUT_BIAS][0]]
    assert gradient == pytest.approx(np.array([2, 2, 1]) / 3 * norm, rel=1e-3)


# The dense layers


@pytest.mark.setting("hidden")
def test_hidden_gives_the_widths_of_the_dense_layers():
    assert shapes(make_agent(hidden=(5, 7), actions=3)) == [(5, 2), (7, 5), (3, 7)]


@pytest.mark.setting("dueling")
def test_dueling_adds_a_value_stream_to_centred_advantages():
    agent = make_agent(hidden=(5, 7), actions=3, dueling=True)
    state = weights(agent.online)

    def layer(name, inputs):
        return state[f"{name}.weight"] @ inputs + state[f"{name}.bias"]

    obs = example(VECTOR)
    shared = layer("trunk.0", obs).clip(0)
    advantages = layer("advantage.1", layer("advantage.0", shared).clip(0))
    value = layer("value.1", layer("value.0", shared).clip(0))
    assert agent.values(obs) == pytest.approx(value + advantages - advantages.mean(), abs=1e-5)


@pytest.mark.setting("layer_norm")
def test_layer_norm_normalises_the_hidden_layer_and_not_the_outputs():
    agent = make_agent(hidden=(6,), layer_norm=True)
    state = weights(agent.online)
    obs = example(VECTOR)
    hidden = state["advantage.0.weight"] @ obs + state["advantage.0.bias"]
    normalised = (hidden - hidden.mean()) / hidden.std()
    expected = state["advantage.1.weight"] @ normalised.clip(0) + state["advantage.1.bias"]
    assert agent.values(obs) == pytest.approx(expected, abs=1e-4)


@pytest.mark.setting("shared_bias")
@pytest.mark.parametrize(("shared", "moved"), [(True, [True] * 3), (False, [True, False, False])])
def test_a_shared_bias_moves_the_values_of_all_actions(shared, moved):
    agent = make_agent(actions=3, shared_bias=shared)
    before = agent.values(ZERO).copy()
    agent.learn(one_step(reward=5))
    assert (agent.values(ZERO) > before).tolist() == moved


@pytest.mark.setting("init")
@pytest.mark.parametrize("init", ["fan-in", "xavier"])
def test_first_weights_fill_the_range_of_their_rule(init):
    agent = make_agent(GRID, actions=8, convolutions=[[32, 3, 1]], hidden=[64], init=init)
    state = weights(agent.online)
    for layer in ("encoder.layers.0", "advantage.0", "advantage.1"):
        weight = state[f"{layer}.weight"]
        fan_in = weight[0].size
        fan_out = weight[:, 0].size
        bound = math.sqrt(6 / (fan_in + fan_out) if init == "xavier" else 1 / fan_in)
        assert 0.97 * bound < abs(weight).max() <= bound
        assert state[f"{layer}.bias"].any() == (init == "fan-in")


# Noisy layers


def share_of_action_one(lead, **settings):
    """How often noise outweighs action 0's `lead`. On a zero observation, only biases are noisy."""
    agent = make_agent(noisy=True, noise_sigma=math.sqrt(2), **settings)
    set_values(agent.online, [lead, 0])
    assert agent.act(ZERO) == 0
    # The noise of each bias then has a scale of 1. Action 0's is turned off.
    agent.online.load_state_dict({"advantage.0.bias_sigma": torch.tensor([0, 1])}, strict=False)
    return np.mean([agent.act(ZERO, noise=True) for _ in range(1000)])


@pytest.mark.setting("noisy", "noise_truncated")
def test_noise_is_the_signed_root_of_a_normal_draw_which_may_be_cut_off_at_two():
    assert share_of_action_one(lead=1) == pytest.approx(0.159, abs=0.03)
    assert share_of_action_one(lead=math.sqrt(2)) == pytest.approx(0.023, abs=0.012)
    assert share_of_action_one(lead=math.sqrt(2), noise_truncated=True) == 0
    assert share_of_action_one(lead=1, noise_truncated=True) == pytest.approx(0.142, abs=0.03)


@pytest.mark.setting("noisy", "noise_sigma")
def test_the_scale_of_the_noise_starts_at_sigma_and_is_learned():
    agent = make_agent(hidden=(16,), noisy=True, noise_sigma=0.3)
    state = weights(agent.online)
    for kind in ("weight_sigma", "bias_sigma"):
        assert state[f"advantage.0.{kind}"] == pytest.approx(0.3 / math.sqrt(2))
        assert state[f"advantage.1.{kind}"] == pytest.approx(0.3 / math.sqrt(16))
    assert descent(agent, one_step(reward=5))["advantage.1.bias_sigma"][0] != 0


@pytest.mark.setting("noisy")
@pytest.mark.parametrize("noisy", [False, True])
def test_a_run_explores_by_its_noise(noisy):
    # With no update and no random action, only noise can lead away from the greedy action.
    result = tiny_run(noisy=noisy, noise_sigma=20, learning_starts=39, update_every=100, **GREEDY)
    rows = result.memory.transitions()
    greedy = result.agent.values(rows.obs).argmax(axis=1)
    assert np.mean(rows.action != greedy) == pytest.approx(0.5 if noisy else 0, rel=0.5)


# The encoder


@pytest.mark.setting("convolutions", "same_padding")
@pytest.mark.parametrize(("same_padding", "side"), [(False, 3), (True, 5)])
def test_convolutions_have_their_channels_kernels_strides_and_padding(same_padding, side):
    agent = make_agent(PICTURE, convolutions=[[3, 8, 4], [5, 3, 2]], same_padding=same_padding)
    # Unpadded, the sides shrink from 36 to 8 to 3. Padded, only the strides divide them.
    assert shapes(agent) == [(3, 1, 8, 8), (5, 3, 3, 3), (2, 5 * side**2)]
    assert agent.values(example(PICTURE)).shape == (2,)


@pytest.mark.setting("convolutions")
def test_the_default_convolutions_follow_the_size_of_the_image():
    assert shapes(make_agent(PICTURE))[:-1] == [(32, 1, 8, 8), (64, 32, 4, 4), (64, 64, 3, 3)]
    assert shapes(make_agent(GRID))[:-1] == [(16, 2, 3, 3)]


@pytest.mark.setting("pixel_offset", "pixel_scale")
@on_both_paths
@pytest.mark.parametrize("space", [PICTURE, spaces.Box(0, 255, (8,), np.uint8)])
def test_pixels_are_shifted_and_then_divided(fused, space):
    settings = {"convolutions": [[16, 4, 4]], "fused": fused}
    scaling = make_agent(space, pixel_offset=100, pixel_scale=2, **settings)
    raw = make_agent(space, pixel_offset=0, pixel_scale=1, **settings)
    levels = example(space) // 4
    assert scaling.values(100 + 2 * levels) == pytest.approx(raw.values(levels), abs=1e-3)


@pytest.mark.setting("frame_differences")
@pytest.mark.parametrize("encoder", [{"fused": True}, {"fused": False}, {"impala_width": 1}])
@pytest.mark.parametrize(
    ("shape", "dtype", "offset", "grey"),
    [
        ((3, 36, 36), np.uint8, 87, 87),
        ((3, 36, 36, 3), np.uint8, 0, 64),
        ((3, 36, 36), "f", 255, 191),
    ],
)
def test_a_stack_is_seen_as_its_changes_and_its_newest_frame(encoder, shape, dtype, offset, grey):
    space = spaces.Box(0, 255, shape, dtype)
    settings = {"convolutions": [[16, 4, 4]], "pixel_offset": offset} | encoder
    stack = example(space)
    first, second, newest = stack.astype(float)
    seen = np.clip([grey + 2 * (second - first), grey + 2 * (newest - second), newest], 0, 255)
    values = make_agent(space, frame_differences=2, **settings).values(stack)
    expected = make_agent(space, **settings).values(seen.astype(dtype))
    assert values == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("shape", [(1, 36, 36), (36, 36), (36, 36, 3), (4, 6, 6), (4, 8)])
def test_what_is_no_stack_of_pictures_has_no_differences(shape):
    space = spaces.Box(0, 255, shape, np.uint8)
    obs = example(space)
    values = make_agent(space, frame_differences=2).values(obs)
    assert np.array_equal(values, make_agent(space).values(obs))


@pytest.mark.setting("muon")
@on_both_paths
@pytest.mark.parametrize("space", [PICTURE, GRID])
def test_muon_steps_the_kernels_evenly_and_leaves_the_rest_to_adam(fused, space):
    settings = {"convolutions": [[16, 2, 2]], "hidden": [8], "fused": fused, "learning_rate": 0.1}
    batch = one_step(reward=5, obs=example(space))
    adam = descent(make_agent(space, **settings), batch)
    muon = descent(make_agent(space, muon=True, **settings), batch)
    kernel = muon.pop("encoder.layers.0.weight").reshape(16, -1)
    lengths = np.linalg.svd(kernel, compute_uv=False) / (0.1 * 0.3 * math.sqrt(16))
    assert lengths == pytest.approx(np.ones_like(lengths), abs=0.33)
    for name, step in muon.items():
        np.testing.assert_allclose(step, adam[name], atol=1e-3)


@pytest.mark.setting("encoder_grad_scale")
@on_both_paths
@pytest.mark.parametrize("space", [PICTURE, GRID])
def test_only_the_gradient_of_the_convolutions_is_scaled(fused, space):
    settings = {"convolutions": [[16, 4, 2]], "hidden": [8], "fused": fused} | GRADIENT_STEP
    batch = one_step(reward=5, obs=example(space))
    plain = descent(make_agent(space, **settings), batch)
    scaled = descent(make_agent(space, encoder_grad_scale=0.25, **settings), batch)
    for name, gradient in plain.items():
        scale = 0.25 if name.startswith("encoder.") else 1
        assert abs(gradient).max() > 1e-3
        np.testing.assert_allclose(scaled[name], scale * gradient, atol=1e-5)


@pytest.mark.setting("bfloat16")
@pytest.mark.parametrize("bfloat16", [False, True])
def test_bfloat16_rounds_the_outputs_of_the_convolutions(bfloat16):
    agent = make_agent(PICTURE, convolutions=[[2, 36, 1]], bfloat16=bfloat16)
    state = {
        "encoder.layers.0.weight": torch.zeros(2, 1, 36, 36),
        "encoder.layers.0.bias": torch.tensor([1.001, 0]),
        "advantage.0.weight": torch.eye(2),
        "advantage.0.bias": torch.tensor([0, 1.001]),
    }
    agent.online.load_state_dict(state)
    # The nearest bfloat16 to 1.001 is 1. The dense layer keeps its precision.
    assert agent.values(example(PICTURE)) == pytest.approx([1 if bfloat16 else 1.001, 1.001])


@pytest.mark.setting("network")
def test_a_run_trains_the_encoder_that_network_names():
    Path("mine.py").write_text(
        "import torch\ndef encoder(space):\n    return torch.nn.Linear(space.shape[0], 11)\n"
    )
    untrained = tiny_run(network="mine.py:encoder", steps=1).agent
    trained = tiny_run(network="mine.py:encoder").agent
    assert shapes(trained) == [(11, 2), (2, 11)]
    name = "encoder.module.weight"
    assert not np.array_equal(weights(trained.online)[name], weights(untrained.online)[name])


# Masks and the compiled path


@pytest.mark.setting("mask_key")
@on_both_paths
@pytest.mark.parametrize(("key", "best"), [("legal", 1), ("action_mask", 0), ("", 2)])
def test_the_mask_key_names_the_part_of_obs_that_limits_actions(fused, key, best):
    space = spaces.Dict(legal=spaces.MultiBinary(3), action_mask=spaces.MultiBinary(3))
    obs = {"legal": np.int8([1, 1, 0]), "action_mask": np.int8([1, 0, 0])}
    agent = make_agent(space, actions=3, mask_key=key, fused=fused)
    set_values(agent.online, [0, 2, 4])
    agent.update_target()
    assert agent.act(obs) == best
    error = agent.learn(one_step(obs=obs, terminated=False))
    assert abs(error.item()) == pytest.approx(0.5 * [0, 2, 4][best])


class MaskUnderAnotherKey(Masked):
    def observe(self):
        obs, info = super().observe()
        return obs, {"legal": info["action_mask"]}


@pytest.mark.setting("mask_key")
def test_a_run_reads_its_mask_from_info_under_that_key():
    rows = tiny_run(MaskUnderAnotherKey, mask_key="legal").memory.transitions()
    assert rows.extras["legal"][np.arange(40), rows.action].all()
    with pytest.raises(Exception, match="illegal action"):
        tiny_run(Masked, mask_key="")


@pytest.mark.setting("fused")
@pytest.mark.parametrize("optimizer", ["adam", "rmsprop"])
def test_the_compiled_path_learns_the_weights_that_torch_does(optimizer):
    settings = {"hidden": [16], "optimizer": optimizer, "target_every": 10, "learning_rate": 0.01}
    compiled = weights(tiny_run(fused=True, **settings).agent.online)
    plain = weights(tiny_run(fused=False, **settings).agent.online)
    for name in plain:
        np.testing.assert_allclose(compiled[name], plain[name], atol=1e-5)
