"""Stable-Baselines3's own DQN, set up from one of our `sb3-*` presets."""

import ale_py
import gymnasium as gym
import stable_baselines3 as sb3
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

from relive.configs import Config

gym.register_envs(ale_py)


def make_game(config: Config) -> VecFrameStack:
    name = config.env.removeprefix("ALE/").replace("-v5", "NoFrameskip-v4")
    return VecFrameStack(make_atari_env(name, seed=config.seed), 4)


def make_model(config: Config) -> sb3.DQN:
    if config.env.startswith("ALE/"):
        policy, env, network = "CnnPolicy", make_game(config), {}
    else:
        policy, env, network = "MlpPolicy", config.env, {"net_arch": list(config.hidden)}
    return sb3.DQN(
        policy,
        env,
        learning_rate=config.learning_rate,
        buffer_size=config.capacity,
        learning_starts=config.learning_starts,
        batch_size=config.batch_size,
        gamma=config.gamma,
        train_freq=config.update_every,
        gradient_steps=config.updates_per_burst,
        target_update_interval=config.target_every,
        exploration_fraction=config.epsilon_steps / config.steps,
        exploration_final_eps=config.epsilon_end,
        max_grad_norm=config.max_grad_norm,
        policy_kwargs=network,
        seed=config.seed,
        device=config.device,
    )
