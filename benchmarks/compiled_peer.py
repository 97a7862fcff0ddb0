"""A one-file Atari DQN in CleanRL's style, with torch.compile and, on a GPU, CUDA graphs."""

import copy
from collections.abc import Iterator

import numpy as np
import peer
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.vec_env import VecTransposeImage
from torch import Tensor, nn

from relive.configs import Config


def train(config: Config) -> Iterator[None]:
    """Yields after each step, for ever. Epsilon is at its end."""
    torch.set_num_threads(config.threads)
    rng = np.random.default_rng(config.seed)
    env = VecTransposeImage(peer.make_game(config))
    spaces = env.observation_space, env.action_space
    buffer = ReplayBuffer(config.capacity, *spaces, config.device)
    online = nn.Sequential(NatureCNN(env.observation_space), nn.Linear(512, env.action_space.n))
    target = copy.deepcopy(online.to(config.device)).requires_grad_(False)
    optimizer = torch.optim.Adam(online.parameters(), config.learning_rate, fused=True)

    @torch.compile(mode="reduce-overhead")
    def choose(obs: Tensor) -> Tensor:
        return online(obs / 255).argmax(1)

    @torch.compile(mode="reduce-overhead")
    def loss(obs: Tensor, action: Tensor, next_obs: Tensor, done: Tensor, reward: Tensor) -> Tensor:
        goal = reward + config.gamma * (1 - done) * target(next_obs / 255).amax(1, keepdim=True)
        return nn.functional.huber_loss(online(obs / 255).gather(1, action), goal)

    obs = env.reset()
    for step in range(1, config.steps):
        torch.compiler.cudagraph_mark_step_begin()
        action = rng.integers(env.action_space.n, size=1)
        if rng.random() >= config.epsilon_end:
            with torch.no_grad():
                action = choose(torch.as_tensor(obs, device=config.device)).cpu().numpy()
        next_obs, reward, done, info = env.step(action)
        buffer.add(obs, next_obs, action, reward, done, info)
        obs = next_obs
        if step > config.learning_starts and step % config.update_every == 0:
            optimizer.zero_grad()
            loss(*buffer.sample(config.batch_size)[:5]).backward()
            nn.utils.clip_grad_norm_(online.parameters(), config.max_grad_norm)
            optimizer.step()
        if step % config.target_every == 0:
            target.load_state_dict(online.state_dict())
        yield
