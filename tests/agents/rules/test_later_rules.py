"""Munchausen targets, IQN, weight decay and the IMPALA encoder, against plain formulas."""

import copy
import math

import numpy as np
import pytest
import torch
from envs import Drift, Masked
from gymnasium import spaces
from helpers import filled
from torch.nn import functional as F

from relive.agents import DQN
from relive.agents.rules.distributional import project
from relive.configs import AgentConfig
from relive.memory import ReplayMemory
from relive.wrappers import capture

VECTOR = spaces.Box(-1, 1, (3,))
PICTURE = spaces.Box(0, 255, (2, 36, 40), np.uint8)


def agent_and_batch(space=VECTOR, **settings):
    agent = DQN(space, spaces.Discrete(3), AgentConfig(hidden=(8,), **settings), seed=0)
    other = DQN(space, spaces.Discrete(3), agent.config, seed=1)
    agent.target.load_state_dict(other.online.state_dict())
    batch = filled(Drift(space, 5), 12, gamma=0.9).transitions()
    batch.action = np.arange(12) % 3
    return agent, batch.to("cpu")


def munchausen_parts(now, following, action, tau, alpha):
    """The bonus, the next policy and its scaled logarithm, as in the paper's appendix B."""

    def scaled_log_policy(q):
        gap = q - q.amax(1, keepdim=True)
        return gap - tau * (gap / tau).exp().sum(1, keepdim=True).log()

    bonus = alpha * scaled_log_policy(now)[range(len(now)), action].clamp(-1, 0)
    return bonus, (following / tau).softmax(1), scaled_log_policy(following)


@pytest.mark.setting("munchausen", "temperature")
@pytest.mark.parametrize("tau", [0.03, 2.0])
@torch.no_grad()
def test_the_munchausen_target_is_equation_2(tau):
    agent, batch = agent_and_batch(munchausen=0.7, temperature=tau, double=True)
    now, following = agent.target(batch.obs), agent.target(batch.next_obs)
    bonus, policy, logs = munchausen_parts(now, following, batch.action, tau, 0.7)
    goal = batch.reward + bonus + batch.discount * (policy * (following - logs)).sum(1)
    wanted = goal - agent.online(batch.obs)[range(12), batch.action]
    assert (batch.discount == 0).any() and (bonus == -0.7).any() == (tau > 1)
    with torch.enable_grad():
        torch.testing.assert_close(agent.learn(batch), wanted)


@pytest.mark.setting("online_bonus", "absolute_errors")
@torch.no_grad()
def test_btr_takes_its_bonus_from_the_online_network_and_reports_td_errors():
    like_btr = {"munchausen": 0.9, "temperature": 1, "online_bonus": True, "absolute_errors": True}
    agent, batch = agent_and_batch(distribution="quantile", atoms=4, **like_btr)
    now, following = agent.online(batch.obs), agent.target(batch.next_obs)
    bonus, policy, logs = munchausen_parts(now.mean(2), following.mean(2), batch.action, 1, 0.9)
    soft = (policy[..., None] * (following - logs[..., None])).sum(1)
    goals = (batch.reward + bonus)[:, None] + batch.discount[:, None] * soft
    wanted = sum((goals - now[range(12), batch.action, i, None]).abs().mean(1) for i in range(4))
    with torch.enable_grad():
        torch.testing.assert_close(agent.learn(batch), wanted)


def test_the_munchausen_policy_has_only_legal_actions():
    memory = ReplayMemory(9, gamma=1)
    env = capture(Masked(), memory, state_keys=["action_mask"])
    _, info = env.reset(seed=0)
    action = info["action_mask"].argmax()
    env.step(action)
    config = AgentConfig(hidden=(), munchausen=1, temperature=0.5)
    agent = DQN(env.observation_space, env.action_space, config)
    for weight in [*agent.online.parameters(), *agent.target.parameters()]:
        weight.data.zero_()
    # With three equal actions, the bonus of -ln 3 / 2 cancels the next state's entropy.
    assert agent.learn(memory.sample(1)).item() == pytest.approx(action, abs=1e-6)


def test_munchausen_mixes_the_probabilities_of_a_categorical_head():
    head = {"distribution": "categorical", "value_min": -10, "value_max": 10}
    agent, batch = agent_and_batch(munchausen=0.9, temperature=1, **head)
    atoms = torch.linspace(-10, 10, 51)
    with torch.no_grad():
        now, following = (agent.target(obs).softmax(2) for obs in (batch.obs, batch.next_obs))
        bonus, policy, logs = munchausen_parts(now @ atoms, following @ atoms, batch.action, 1, 0.9)
        shift = batch.reward + bonus - batch.discount * (policy * logs).sum(1)
        points = shift[:, None] + batch.discount[:, None] * atoms
        goal = project(points, (policy[:, :, None] * following).sum(1), atoms)
        wanted = F.cross_entropy(
            agent.online(batch.obs)[range(12), batch.action], goal, reduction="none"
        )
    torch.testing.assert_close(agent.learn(batch), wanted)


def plain_quantiles(network, obs, level):
    """Equations 3 and 4, for one observation and one level."""
    w = network.state_dict()
    cosines = torch.tensor([math.cos(math.pi * k * level) for k in range(1, 65)])
    x = obs * (w["embedding.linear.weight"] @ cosines + w["embedding.linear.bias"]).relu()
    x = (w["advantage.0.weight"] @ x + w["advantage.0.bias"]).relu()
    return w["advantage.1.weight"] @ x + w["advantage.1.bias"]


@pytest.mark.parametrize("munchausen", [0, 0.9])
def test_the_iqn_loss_sums_over_random_levels_and_acts_on_even_ones(munchausen):
    agent, batch = agent_and_batch(distribution="implicit", atoms=4, munchausen=munchausen)
    even = [plain_quantiles(agent.online, batch.obs[0], level / 8) for level in (1, 3, 5, 7)]
    np.testing.assert_allclose(agent.values(batch.obs[0].numpy()), sum(even) / 4, atol=1e-5)

    levels, target_levels = copy.deepcopy(agent.rng).random((2, 12, 4), np.float32).tolist()
    wanted = torch.zeros(12)
    for i in range(12):
        now, following = (
            torch.stack([plain_quantiles(agent.target, obs[i], t) for t in target_levels[i]])
            for obs in (batch.obs, batch.next_obs)
        )
        reward, returns = batch.reward[i], following[:, following.mean(0).argmax()]
        if munchausen:
            means = now.mean(0)[None], following.mean(0)[None]
            bonus, policy, logs = munchausen_parts(*means, batch.action[i], 0.03, 0.9)
            reward, returns = reward + bonus[0], (policy * (following - logs)).sum(1)
        for level in levels[i]:
            quantile = plain_quantiles(agent.online, batch.obs[i], level)[batch.action[i]]
            u = reward + batch.discount[i] * returns - quantile
            huber = torch.where(u.abs() <= 1, u**2 / 2, u.abs() - 0.5)
            wanted[i] += ((level - (u < 0).float()).abs() * huber).mean()
    torch.testing.assert_close(agent.learn(batch), wanted, atol=1e-4, rtol=1e-4)


def test_the_projection_keeps_a_nan_and_needs_no_table_of_atoms_by_atoms():
    atoms = torch.linspace(0, 1, 200_000)
    shares = torch.full((2, 200_000), 1 / 200_000)
    goal = project(torch.stack([atoms * 0, atoms * math.nan]), shares, atoms)
    assert goal[0, 0].item() == pytest.approx(1) and goal[1].isnan().all()


@pytest.mark.setting("weight_decay")
def test_weight_decay_is_adamw_on_the_matrices_alone():
    agent, batch = agent_and_batch(weight_decay=5, loss="squared")
    twin = copy.deepcopy(agent.online)
    groups = [[p for p in twin.parameters() if p.ndim == ndim] for ndim in (2, 1)]
    adamw = torch.optim.AdamW(
        [{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], weight_decay=5
    )
    for _ in range(5):
        goal = batch.reward + batch.discount * agent.target(batch.next_obs).amax(1)
        adamw.zero_grad()
        F.mse_loss(twin(batch.obs)[range(12), batch.action], goal).backward()
        adamw.step()
        agent.learn(batch)
    torch.testing.assert_close(agent.online.tensors, twin.tensors)


@pytest.mark.setting("impala_width", "impala_pool")
@pytest.mark.parametrize(("width", "pool", "side"), [(1, 0, 5), (2, 2, 2)])
def test_the_impala_encoder_is_its_figure(width, pool, side):
    agent, batch = agent_and_batch(PICTURE, impala_width=width, impala_pool=pool)
    weights = iter(agent.online.encoder.parameters())

    def convolve(x):
        return F.conv2d(x, next(weights), next(weights), padding=1)

    x = batch.obs / 255
    for channels in (16, 32, 32):
        x = F.max_pool2d(convolve(x), 3, 2, 1)
        for _ in range(2):
            x = x + convolve(convolve(x.relu()).relu())
        assert x.shape[1] == width * channels
    x = F.adaptive_max_pool2d(x.relu(), side)
    torch.testing.assert_close(agent.online.encoder(batch.obs), x.permute(0, 2, 3, 1).flatten(1))


@pytest.mark.setting("spectral_norm")
def test_a_spectral_norm_follows_its_weights_as_they_learn_and_not_as_they_act(tmp_path):
    agent, batch = agent_and_batch(PICTURE, impala_width=1, spectral_norm=True, init="xavier")
    layer = agent.online.encoder.layers[2].first
    layer.parametrizations.weight.original.data[0] *= 30
    agent.learning_rate = 0

    def largest_singular_value():
        return torch.linalg.matrix_norm(layer.weight.flatten(1), 2).item()

    agent.values(batch.obs.numpy())
    assert largest_singular_value() > 1.5
    for _ in range(3):
        agent.learn(batch[:2])
    assert largest_singular_value() == pytest.approx(1, abs=0.01)
    agent.update_target()
    agent.save(tmp_path / "model")
    for network in (agent.target, DQN.load(tmp_path / "model").online):
        torch.testing.assert_close(network(batch.obs), agent.online(batch.obs))


@pytest.mark.setting("noise_bias_by_outputs")
@pytest.mark.parametrize(("by_outputs", "count"), [(False, 3), (True, 8)])
def test_a_noisy_bias_starts_at_sigma_over_the_root_of_either_side(by_outputs, count):
    agent, _ = agent_and_batch(noisy=True, noise_sigma=0.1, noise_bias_by_outputs=by_outputs)
    layer = agent.online.advantage[0]
    assert layer.bias_sigma.tolist() == pytest.approx([0.1 / math.sqrt(count)] * 8)
    assert layer.weight_sigma[0, 0].item() == pytest.approx(0.1 / math.sqrt(3))


@pytest.mark.setting("noise_shared")
@pytest.mark.parametrize("shared", [False, True])
def test_both_passes_of_the_online_network_can_share_their_noise(shared):
    agent, batch = agent_and_batch(noisy=True, double=True, noise_shared=shared)
    noises = []
    agent.online.register_forward_pre_hook(lambda _, arguments: noises.append(arguments[1]))
    agent.learn(batch)
    assert torch.equal(*noises) == shared
