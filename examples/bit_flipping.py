"""Bit flipping, a task whose reward random play almost never finds, learned with hindsight.

python examples/bit_flipping.py
"""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from relive.training import train


class BitFlipping(gym.Env):
    """Flip one bit a step to reach a random goal, in as many steps as there are bits."""

    def __init__(self, bits=15):
        self.bits = bits
        self.action_space = spaces.Discrete(bits)
        parts = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict({part: spaces.MultiBinary(bits) for part in parts})

    def compute_reward(self, achieved_goal, desired_goal, info):
        """It takes one step or a batch of them."""
        return (achieved_goal == desired_goal).all(axis=-1) - 1.0

    def observe(self):
        state = self.state.copy()
        return {"observation": state, "achieved_goal": state, "desired_goal": self.goal.copy()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.state[action] ^= 1
        self.steps += 1
        reward = float(self.compute_reward(self.state, self.goal, {}))
        success = reward == 0
        return self.observe(), reward, success, self.steps == self.bits, {"is_success": success}


SETTINGS = {
    "hindsight": True,
    "log_info": ["is_success"],
    "num_envs": 16,
    "update_every": 16,
    "n_step": 1,
    "gamma": 0.95,
    "hidden": [256],
    "learning_rate": 1e-3,
    "validate_every": 10_000,
    "validation_episodes": 100,
}

if __name__ == "__main__":
    result = train(BitFlipping, env_kwargs={"bits": 15}, steps=40_000, **SETTINGS)
