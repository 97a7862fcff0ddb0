"""The updates of published presets, against their algorithms written out plainly."""

import copy
from collections import namedtuple

import numpy as np
import torch
from envs import Drift
from gymnasium import spaces
from helpers import filled
from torch.nn import functional as F

from relive.agents import DQN
from relive.configs import load
from relive.training.pieces import new_memory
from relive.wrappers import atari

ATOMS = torch.linspace(-10, 10, 51)
Step = namedtuple("Step", "obs action reward lost_a_life next_obs")


def plain_logits(weights, frames, noise):
    x = torch.as_tensor(frames) / 255
    for layer in ("encoder.layers.0", "encoder.layers.1"):
        x = F.conv2d(x, weights[f"{layer}.weight"], weights[f"{layer}.bias"], stride=5).relu()
    features, draws = x.permute(0, 2, 3, 1).flatten(1), iter(noise.tolist())

    def noisy(layer, x):
        w, b, w_sigma, b_sigma = (
            weights[f"{layer}.{name}"] for name in ("weight", "bias", "weight_sigma", "bias_sigma")
        )
        into, out_of = (torch.tensor([next(draws) for _ in range(n)]) for n in w.shape[::-1])
        return x @ (w + w_sigma * out_of[:, None] * into).T + b + b_sigma * out_of

    advantage, value = (
        noisy(f"{stream}.1", noisy(f"{stream}.0", features).relu()).view(len(x), -1, 51)
        for stream in ("advantage", "value")
    )
    return value + advantage - advantage.mean(1, keepdim=True)


def plain_target(reward, discount, probabilities):
    target = torch.zeros(52)
    for atom, probability in zip(ATOMS.tolist(), probabilities, strict=True):
        below, past = divmod((min(max(reward + discount * atom, -10), 10) + 10) / 0.4, 1)
        target[int(below)] += probability * (1 - past)
        target[int(below) + 1] += probability * past
    return target[:51]


def plain_window(steps, first):
    """Its return, discount and last observation."""
    total, discount = 0, 1
    for step in steps[first : first + 20]:
        total, discount = total + discount * np.sign(step.reward), discount * 0.99
        if step.lost_a_life:
            return float(total), 0, step.next_obs
    return float(total), discount, step.next_obs


def played(memory):
    env = atari("ms_pacman", memory, sticky_actions=0, fire_on_reset=False)
    (obs, info), steps = env.reset(seed=0), []
    for action in np.random.default_rng(0).integers(9, size=(300, 1)):
        lives = info["lives"][0]
        next_obs, reward, _, _, info = env.step(action)
        lost_a_life = info["lives"][0] < lives
        steps.append(Step(obs[0].copy(), action[0], reward[0], lost_a_life, next_obs[0].copy()))
        obs = next_obs
    return env, steps


def test_the_der_preset_makes_the_updates_of_the_plain_algorithm():
    config = load("der")
    env, steps = played(memory := new_memory(config))
    assert any(step.reward for step in steps) and any(step.lost_a_life for step in steps)
    agent = DQN(env.single_observation_space, env.single_action_space, config, seed=0)
    online = {k: w.clone().requires_grad_() for k, w in agent.online.state_dict().items()}
    target, adam = copy.deepcopy(online), torch.optim.Adam(online.values(), 1e-4, eps=1.5e-4)
    for _ in range(6):
        batch, rng = memory.sample(32), copy.deepcopy(agent.rng)
        for_target, for_now = (agent.online.draw_noise(rng) for _ in range(2))
        obs, actions = (np.stack([steps[key][i] for key in batch.key]) for i in (0, 1))
        windows = [plain_window(steps, key) for key in batch.key]
        rewards, discounts, next_obs = map(np.stack, zip(*windows, strict=True))
        with torch.no_grad():
            judged = plain_logits(online, next_obs, for_now).softmax(2) @ ATOMS
            following = plain_logits(target, next_obs, for_target)[range(32), judged.argmax(1)]
        wanted = torch.stack(list(map(plain_target, rewards, discounts, following.softmax(1))))
        now = plain_logits(online, obs, for_now)[range(32), actions]
        losses = F.cross_entropy(now, wanted, reduction="none")
        adam.zero_grad()
        (losses * torch.tensor(batch.weight)).mean().backward()
        torch.nn.utils.clip_grad_norm_(online.values(), 10)
        adam.step()
        errors = agent.learn(batch)
        torch.testing.assert_close(errors, losses)
        unequal = errors.numpy() * (1 + batch.key % 5)  # Or all weights would be near 1.
        memory.update_priorities(batch.key, unequal)
    torch.testing.assert_close(dict(agent.online.state_dict()), online, atol=2e-6, rtol=0)


def test_the_minatar_preset_makes_the_updates_of_torchs_own_classes():
    space, nn = spaces.Box(0, 1, (10, 10, 7), bool), torch.nn
    agent = DQN(space, spaces.Discrete(3), load("minatar"), seed=0)
    memory = filled(Drift(space, 9), 90)
    conv, hidden, last = nn.Conv2d(7, 16, 3), nn.Linear(1024, 128), nn.Linear(128, 3)
    online = nn.ModuleList([conv, hidden, last])
    online.load_state_dict(dict(zip(online.state_dict(), agent.online.tensors, strict=True)))
    optimizer = torch.optim.RMSprop(online.parameters(), 2.5e-4, 0.95, eps=0.01, centered=True)

    def values(layers, obs):
        features = layers[0](obs.float().permute(0, 3, 1, 2)).relu().permute(0, 2, 3, 1)
        return layers[2](layers[1](features.flatten(1)).relu())

    for _ in range(3):
        agent.update_target()
        target = copy.deepcopy(online).requires_grad_(False)
        for _ in range(10):
            batch = memory.sample(32).to("cpu")
            wanted = batch.reward + batch.discount * values(target, batch.next_obs).amax(dim=1)
            optimizer.zero_grad()
            now = values(online, batch.obs)[range(32), batch.action]
            nn.functional.smooth_l1_loss(now, wanted).backward()
            optimizer.step()
            agent.learn(batch)
    assert "compiled update" in agent.learning_path
    torch.testing.assert_close(agent.online.tensors, list(online.parameters()), atol=1e-5, rtol=0)
