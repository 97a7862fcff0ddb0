"""Lets Stable-Baselines3's DQN and SAC keep their experience in a compressed `ReplayMemory`.

model = DQN("CnnPolicy", env, replay_buffer_class=ReliveBuffer)
"""

from typing import Any

import numpy as np
import torch
from gymnasium import Space
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples

from .nest import Nest, map_leaves
from .replay import ReplayMemory


class ReliveBuffer(ReplayBuffer):
    """A replay buffer for Stable-Baselines3's DQN and SAC that keeps its data in a `ReplayMemory`.

    The model passes all the arguments but the last two, which go in `replay_buffer_kwargs`.

    Args:
        n_steps: The steps in an n-step return. Stable-Baselines3 hands its own `n_steps` to no
            buffer class but its own.
        gamma: The model's discount factor, which `n_steps` needs.

    Examples:
        >>> import stable_baselines3 as sb3
        >>> model = sb3.DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=ReliveBuffer)
        >>> len(model.learn(8).replay_buffer.memory)
        8
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: Space,
        action_space: Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_steps: int = 1,
        gamma: float | None = None,
    ) -> None:
        if n_steps > 1 and gamma is None:
            raise ValueError("n_steps needs gamma too, in replay_buffer_kwargs: give the model's")
        # Not ReplayBuffer's own, which allocates every frame.
        BaseBuffer.__init__(self, buffer_size, observation_space, action_space, device, n_envs)
        self.handle_timeout_termination = handle_timeout_termination
        self.optimize_memory_usage = False
        seed = int(np.random.randint(2**31))  # The generator that the model's seed has set.
        gamma = 0.99 if gamma is None else gamma
        self.memory = ReplayMemory(buffer_size, n_step=n_steps, gamma=gamma, seed=seed)

    def size(self) -> int:
        """Return the steps of the whole vector env, as Stable-Baselines3 counts them."""
        return len(self.memory) // self.n_envs

    def reset(self) -> None:
        """Forget every transition."""
        self.memory.clear()

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """Remember one step of every env."""
        timed_out = np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
        truncated = timed_out & self.handle_timeout_termination
        self.memory.add_batch(
            self._as_stored(obs),
            np.asarray(action, self._maybe_cast_dtype(self.action_space.dtype)).reshape(
                self.n_envs, -1
            ),
            reward,
            self._as_stored(next_obs),
            np.asarray(done, bool) & ~truncated,
            truncated,
            rows="parallel",
        )

    def _as_stored(self, obs: Nest) -> Nest:
        def shaped(shape: Any, space: Any, leaf: Any) -> np.ndarray:
            return np.asarray(leaf, space.dtype).reshape(self.n_envs, *shape)

        shapes, space = self.obs_shape, self.observation_space
        if isinstance(shapes, dict):
            return {key: shaped(shapes[key], space[key], obs[key]) for key in shapes}
        return shaped(shapes, space, obs)

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """Draw a batch in Stable-Baselines3's form, normalized by `env` if that is given."""
        is_n_step = self.memory.n_step > 1
        if is_n_step and getattr(env, "norm_reward", False):
            raise ValueError(
                "VecNormalize cannot clip rewards that are already summed. Use n_steps=1."
            )
        batch = self.memory.sample(batch_size)
        fields = (
            self._normalize_obs(batch.obs, env),
            batch.action,
            self._normalize_obs(batch.next_obs, env),
            batch.terminated[:, None].astype(np.float32),
            self._normalize_reward(batch.reward[:, None], env),
            batch.discount[:, None] if is_n_step else None,
        )
        kind = DictReplayBufferSamples if isinstance(batch.obs, dict) else ReplayBufferSamples
        return kind(*map_leaves(lambda array: torch.as_tensor(array, device=self.device), fields))
