"""Ten demonstrations of MountainCar, kept as a quarter of every batch.

python examples/demonstrations.py
"""

import gymnasium as gym

from relive.memory import ReplayMemory
from relive.training import train
from relive.wrappers import capture


def demonstrate(path, steps=1_200):
    memory = ReplayMemory(steps)
    env = capture(gym.make("MountainCar-v0"), memory)
    obs, _ = env.reset(seed=0)
    for _ in range(steps):
        with_the_swing = 2 if obs[1] >= 0 else 0
        obs, _, terminated, truncated, _ = env.step(with_the_swing)
        if terminated or truncated:
            obs, _ = env.reset()
    memory.save(path)


def learn(path, **settings):
    return train("MountainCar-v0", preload=path, demonstration_share=0.25, **settings)


if __name__ == "__main__":
    demonstrate("shown.relive")
    learn("shown.relive", steps=60_000)
