import copy
import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from envs import Bandit, Drift
from gymnasium import spaces
from helpers import filled
from naive import stacked

from relive.agents import DQN
from relive.agents.fast import cuda
from relive.agents.networks.images import image_axes
from relive.configs import AgentConfig, load
from relive.memory import ReplayMemory
from relive.memory.nest import map_leaves
from relive.wrappers import capture

BOX, THREE = spaces.Box(-1, 1, (1,)), spaces.Discrete(3)
STATE = np.zeros(1, np.float32)
both_paths = pytest.mark.parametrize("fused", [True, False])
MIXED = spaces.Dict(a=spaces.Box(-1, 1, (3,), np.float64), b=spaces.Discrete(4))


def with_values(online, target=None, **settings):
    """An agent whose Q-values are the same in every state."""
    agent = DQN(BOX, THREE, AgentConfig(hidden=(), **settings), seed=0)
    for network, values in ((agent.online, online), (agent.target, target or online)):
        network.advantage[0].weight.data.zero_()
        network.advantage[0].bias.data.copy_(torch.tensor(values))
    return agent


def target_of(agent, mask=None, terminated=False):
    memory, extras = ReplayMemory(1, gamma=0.5), None if mask is None else {"action_mask": mask}
    memory.add(STATE, 2, 1, STATE, terminated, next_extras=extras)
    return agent.values(STATE)[2] + agent.learn(memory.sample(1)).item()


@both_paths
def test_targets(fused):
    agent = lambda *values, **more: with_values(*values, fused=fused, **more)  # noqa: E731
    assert target_of(agent([9, 2, 1])) == 5.5
    assert target_of(agent([9, 2, 1]), mask=[0, 1, 1]) == 2
    assert target_of(agent([9, 2, 1]), mask=[0, 0, 0], terminated=True) == 1
    assert target_of(agent([9, 2, 1]), mask=[0, 0, 0]) == 1
    assert target_of(agent([0, 5, 1], [9, 2, 4], double=True)) == 2
    assert target_of(agent([0, 5, 1], [9, 2, 4], double=True), mask=[1, 0, 1]) == 3


def test_a_mask_binds_random_and_greedy_actions():
    agent, masks = with_values([9, 2, 1]), np.tile([0, 1, 1], (99, 1))
    assert agent.act(STATE, mask=[0, 1, 1]) == 1
    assert set(agent.act(np.zeros((99, 1)), 1.0, mask=masks)) == {1, 2}
    with pytest.raises(ValueError, match="allows no action"):
        agent.act(STATE, mask=[0, 0, 0])


@pytest.mark.parametrize("mask", [(np.int8([0, 1]), np.int8([1, 0, 1])), np.int8([0, 1, 1, 0, 1])])
def test_multidiscrete_masks(mask):
    agent = DQN(BOX, spaces.MultiDiscrete([2, 3], start=[5, -1]), seed=0)
    assert {tuple(agent.act(STATE, 1.0, mask=mask)) for _ in range(40)} == {(6, -1), (6, 1)}


def test_each_env_draws_its_own_coin():
    agent = with_values([1, 0, 0])
    explored = np.array([agent.act(np.zeros((8, 1)), 0.5) != 0 for _ in range(2000)])
    assert explored.mean() == pytest.approx(1 / 3, abs=0.02)
    assert abs(np.corrcoef(explored.T) - np.eye(8)).max() < 0.1


@pytest.mark.parametrize(
    ("space", "best"),
    [(spaces.Discrete(3, start=-1), -1), (spaces.MultiDiscrete([2, 3], start=[1, -1]), [2, 0])],
)
def test_learns_which_action_pays(space, best):
    env = capture(Bandit(space, best), ReplayMemory(200, seed=0))
    agent = DQN(env.observation_space, space, seed=0)
    for seed in range(150):
        env.step(agent.act(env.reset(seed=seed)[0], 1.0))
        agent.learn(env.memory.sample(16))
    assert np.array_equal(agent.act(STATE), best)


@both_paths
def test_soft_and_hard_target_updates(fused):
    for tau, expected in ((0.25, [1, 2, 3]), (1, [4, 8, 0])):
        agent = with_values([4, 8, 0], [0, 0, 4], target_tau=tau, fused=fused)
        agent.update_target()
        assert agent.target.advantage[0].bias.tolist() == expected


def test_dueling_subtracts_the_mean_advantage():
    agent = with_values([1, 2, 6], dueling=True)
    agent.online.value[0].bias.data.fill_(10)
    assert agent.values(STATE).tolist() == [8, 9, 13]


def test_a_shared_bias_moves_every_action_alike():
    agent = DQN(BOX, THREE, AgentConfig(shared_bias=True), seed=0)
    before, bias = agent.values(STATE), agent.online.advantage[-1].bias
    bias.data += 2
    assert bias.numel() == 1 and agent.values(STATE) == pytest.approx(before + 2)


def test_noise_is_the_signed_root_of_a_normal_and_only_on_when_asked():
    agent = DQN(BOX, THREE, AgentConfig(noisy=True, noise_sigma=5, hidden=(3000,)), seed=0)
    normal = agent.online.draw_noise(np.random.default_rng(0)) ** 2
    assert (normal**2).mean() == pytest.approx(1, abs=0.05)
    assert (
        len({agent.act(STATE) for _ in range(20)})
        == 1
        < len({agent.act(STATE, noise=True) for _ in range(20)})
    )
    agent = DQN(BOX, THREE, AgentConfig(noisy=True, noise_truncated=True), seed=0)
    assert 1.3 < abs(agent.online.draw_noise(np.random.default_rng(0))).max() <= 2**0.5


def thirds(batch):
    return [batch.map(lambda x, i=i: np.split(x, 3)[i]) for i in range(3)]


def chain_memory():
    """Two steps that each pay 0 or 2 with even odds. With gamma 1/2 the return is 0, 1, 2 or 3."""
    memory = ReplayMemory(8, gamma=0.5)
    for first, second in itertools.product([0, 2], repeat=2):
        memory.add(0, 0, first, 1)
        memory.add(1, 0, second, 0, terminated=True)
    return memory


def learnt_on_the_chain(**settings):
    agent = DQN(
        spaces.Discrete(2), spaces.Discrete(1), AgentConfig(hidden=(), atoms=4, **settings), seed=0
    )
    batch = chain_memory().transitions()
    for _ in range(700):
        agent.learn(batch)
        agent.update_target()
    return agent.online(torch.arange(2))[:, 0].detach()


def test_the_categorical_head_learns_a_known_distribution():
    logits = learnt_on_the_chain(
        distribution="categorical", value_min=0, value_max=3, learning_rate=0.05
    )
    np.testing.assert_allclose(logits.softmax(1), [[0.25] * 4, [0.5, 0, 0.5, 0]], atol=0.01)


def test_the_quantile_head_learns_a_known_distribution():
    quantiles = learnt_on_the_chain(distribution="quantile", huber_threshold=0, learning_rate=0.01)
    np.testing.assert_allclose(quantiles, [[0, 1, 2, 3], [0, 0, 2, 2]], atol=0.06)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"double": True, "loss": "squared", "hidden": (33, 7, 65), "max_grad_norm": 0.1},
        {"hidden": (), "huber_threshold": 0.3, "optimizer_eps": 1e-3},
        {"optimizer": "rmsprop", "optimizer_eps": 1e-3, "convolutions": [(32, 2, 2)]},
        {"optimizer": "torch-rmsprop", "optimizer_eps": 0.01, "max_grad_norm": 0.1},
        {"optimizer": "torch-rmsprop", "optimizer_eps": 0.01, "rmsprop_decay": 0.5},
    ],
)
@pytest.mark.parametrize(
    ("space", "size"),
    [
        (MIXED, 1),
        (MIXED, 50),
        (spaces.Box(0, 1, (6, 7, 3), bool), 9),
        (spaces.Box(0, 255, (2, 5, 8), np.uint8), 2),
    ],
)
def test_the_fused_burst_makes_the_same_updates_as_torch(settings, space, size):
    if space.dtype == np.uint8:  # A slope there is all but zero, and Adam magnifies its rounding.
        settings = {"optimizer_eps": 1e-5} | settings
    memory = filled(Drift(space, 9), 90, n_step=2, prioritized=True)
    fused, plain = (
        DQN(space, THREE, AgentConfig(fused=f, **settings), seed=0) for f in (True, False)
    )
    fused = copy.deepcopy(fused)
    assert "compiled update" in fused.learning_path and "fused is off" in plain.learning_path
    for _ in range(4):
        batch = memory.sample(3 * size)
        batch.next_extras["action_mask"] = np.random.default_rng(0).integers(2, size=(3 * size, 3))
        errors = [plain.learn(part) for part in thirds(batch)]
        torch.testing.assert_close(fused.learn(batch, 3), torch.cat(errors), atol=1e-4, rtol=0)
        memory.update_priorities(batch.key, torch.cat(errors))
        for agent in (fused, plain):
            agent.update_target()
    torch.testing.assert_close(
        fused.online.state_dict(), plain.online.state_dict(), atol=2e-5, rtol=0
    )
    np.testing.assert_allclose(fused.values(batch.obs), plain.values(batch.obs), atol=1e-4)


@pytest.mark.parametrize("noisy", [False, True])
def test_a_burst_equals_its_updates_one_by_one(noisy):
    memory, config = filled(Drift(BOX, 9), 50), AgentConfig(dueling=True, double=True, noisy=noisy)
    (together, apart), batch = (
        (DQN(BOX, THREE, config, seed=0) for _ in range(2)),
        memory.sample(24),
    )
    errors = [apart.learn(part) for part in thirds(batch)]
    torch.testing.assert_close(together.learn(batch, 3), torch.cat(errors))


def test_arrays_come_out_of_a_packet_as_they_went_in():
    odd = np.arange(12.0).reshape(3, 4)[::-1].T
    arrays = ({"a": odd, "b": None, "c": odd > 5}, (np.ones((2, 0), np.int16), np.arange(3)))
    wanted = map_leaves(lambda array: torch.tensor(array.copy()), arrays)
    torch.testing.assert_close(cuda.unpack(cuda.pack(arrays, pinned=False), arrays), wanted)


IMAGES = [(4, 84, 84), (50, 70, 3), (40, 40), (2, 48, 48, 3), (10, 10, 7), (210, 160, 3), (3, 3, 2)]
SPACES = [spaces.Box(0, 255, shape, np.uint8) for shape in IMAGES] + [
    spaces.Box(-1, 1, ()),
    spaces.Discrete(4, start=-2),
    spaces.Tuple(
        [spaces.MultiDiscrete([[2, 3]]), spaces.Dict({"a.b": spaces.MultiBinary(2), "": BOX})]
    ),
]


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_any_space_learns_saves_and_loads(space):
    agent = DQN(space, THREE, AgentConfig(hidden=(8,)), seed=0)
    batch = filled(Drift(space, 5), 4).sample(4)
    before = agent.values(batch.obs)
    agent.learn(batch)
    agent.save("agent.safetensors")
    loaded = DQN.load("agent.safetensors")
    assert loaded.observation_space == space and loaded.act(space.sample()) in THREE
    np.testing.assert_array_equal(loaded.values(batch.obs), agent.values(batch.obs))
    assert not np.array_equal(before, agent.values(batch.obs))


def test_finds_the_axes_of_an_image():
    assert [image_axes(s) for s in IMAGES] == [(1, 2), (0, 1), (0, 1), (1, 2), (0, 1), (0, 1), None]


@pytest.mark.parametrize(
    ("preset", "features", "weights"),
    [("nature", 3136, 1_687_206), ("dopamine", 7744, 4_046_502), ("der", 576, 828_842)],
)
def test_published_networks_have_their_published_size(preset, features, weights):
    network = DQN(SPACES[0], spaces.Discrete(6), load(preset)).online
    assert network.advantage[0].weight.shape[1] == features
    assert sum(p.numel() for p in network.parameters()) == weights


def test_bfloat16_stays_close():
    exact, halved = (DQN(SPACES[0], THREE, AgentConfig(bfloat16=b), seed=0) for b in (False, True))
    batch = filled(Drift(SPACES[0], 5), 4).sample(4)
    torch.testing.assert_close(halved.learn(batch), exact.learn(batch), atol=0.01, rtol=0)


SWITCHES = {
    "double": [False, True], "dueling": [False, True], "noisy": [False, True],
    "layer_norm": [False, True], "distribution": ["none", "categorical", "quantile"],
}  # fmt: skip


@pytest.mark.parametrize("values", list(itertools.product(*SWITCHES.values())), ids=str)
def test_every_combination_learns_the_best_legal_action(values):
    space = spaces.Dict(x=BOX, action_mask=spaces.MultiBinary(3))
    config = AgentConfig(
        **dict(zip(SWITCHES, values, strict=True)),
        hidden=(16,),
        atoms=11,
        learning_rate=0.02,
        target_tau=0.5,
    )
    agent, memory = (
        DQN(space, THREE, config, seed=0),
        ReplayMemory(3, gamma=0.5, prioritized=True, seed=0),
    )
    obs = {"action_mask": np.int8([1, 1, 0]), "x": STATE}
    for action, reward in enumerate([0, 1, 4]):
        memory.add(obs, action, reward, obs, truncated=True)
    for _ in range(60):
        memory.update_priorities(np.arange(3), agent.learn(memory.transitions()))
        agent.update_target()
    assert agent.act(stacked([obs])).tolist() == [1]
    assert agent.values(obs)[1] == pytest.approx(2, abs=0.7)  # It would be 5 without the mask.


def test_your_own_network():
    def make(space):
        return torch.nn.Sequential(
            torch.nn.Linear(1, 5), torch.nn.BatchNorm1d(5), torch.nn.Dropout()
        )

    agent = DQN(BOX, THREE, network=make, seed=0)
    agent.learn(filled(Drift(BOX, 5), 9).sample(9))
    agent.update_target()
    agent.save("agent.safetensors")
    assert agent.target.encoder.module[1].num_batches_tracked == 1
    np.testing.assert_array_equal(
        DQN.load("agent.safetensors", network=make).values(STATE), agent.values(STATE)
    )
    with pytest.raises(ValueError, match="your own network"):
        DQN.load("agent.safetensors")


def test_building_an_agent_leaves_torchs_generator_alone():
    before = torch.get_rng_state()
    DQN(BOX, THREE, seed=0)
    assert torch.equal(before, torch.get_rng_state())


def test_bad_input():
    with pytest.raises(ValueError, match="no bounds"):
        DQN(BOX, spaces.Box(-np.inf, np.inf, (1,)))
    with pytest.raises(ValueError, match="was built for"):
        DQN(BOX, THREE).act(np.zeros(4))
    with pytest.raises(ValueError, match="not in Discrete"):
        memory = ReplayMemory(1)
        memory.add(STATE, 7, 0, STATE)
        DQN(BOX, THREE).learn(memory.sample(1))


def test_a_damaged_or_newer_model_is_named():
    DQN(BOX, THREE).save("agent.safetensors")
    data = Path("agent.safetensors").read_bytes()
    newer = data.replace(b'version\\": 3', b'version\\": 9')
    for content, message in (
        (data[:-9], "damaged"),
        (data[:-4] + b"1234", "checksum"),
        (newer, "newer"),
    ):
        Path("agent.safetensors").write_bytes(content)
        with pytest.raises(ValueError, match=message):
            DQN.load("agent.safetensors")


@pytest.mark.parametrize("space", [BOX, spaces.Box(0, 1, (6, 6, 2), bool)])
def test_a_frozen_layer_stays_as_it_is(space):
    agent = DQN(space, THREE, seed=0)
    next(agent.online.parameters()).requires_grad_(False)
    agent.learn(filled(Drift(space, 9), 20).sample(9))
    same = map(torch.equal, agent.online.parameters(), agent.target.parameters())
    assert "frozen" in agent.learning_path and list(same) == [True] + [False] * (
        len(agent.online.tensors) - 1
    )


def test_a_fused_agent_ignores_torchs_default_dtype():
    batch = filled(Drift(BOX, 9), 20).sample(9)
    torch.set_default_dtype(torch.float64)
    try:
        agent, plain = DQN(BOX, THREE, seed=0), DQN(BOX, THREE, AgentConfig(fused=False), seed=0)
        errors = agent.learn(batch)
    finally:
        torch.set_default_dtype(torch.float32)
    values = plain.online.float()(torch.from_numpy(batch.obs))[range(9), batch.action]
    wanted = batch.reward + batch.discount * plain.values(batch.next_obs).max(axis=1)
    np.testing.assert_allclose(errors, wanted - values.detach().numpy(), atol=1e-5)


def test_a_fused_agent_follows_its_tensors_when_they_move():
    batch, agent = filled(Drift(BOX, 9), 20).sample(9), DQN(BOX, THREE, seed=0)
    for moved in (pickle.loads(pickle.dumps(agent)), agent):
        moved.online.share_memory()
        moved.learn(batch)
        expected = moved.online(torch.from_numpy(batch.obs)).detach()
        np.testing.assert_allclose(moved.values(batch.obs), expected, atol=1e-6)


@pytest.mark.parametrize("shape", [(2, 2), (3, 4)], ids=["board", "stack"])
def test_masks_with_two_axes_in_the_observation(shape):
    agent = DQN(spaces.Dict(action_mask=spaces.MultiBinary(shape)), spaces.Discrete(4))
    mask = np.zeros(shape, np.int8)
    mask[-1, -1] = 1
    assert {agent.act({"action_mask": mask}, 0.5) for _ in range(9)} == {3}
