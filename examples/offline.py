"""Log a hand-written policy on CartPole, and learn from the log alone.

python examples/offline.py
"""

import gymnasium as gym

from relive.memory import ReplayMemory
from relive.training import evaluate, train
from relive.wrappers import capture


def log_an_expert(path, steps=10_000):
    memory = ReplayMemory(steps)
    env = capture(gym.make("CartPole-v1"), memory)
    obs, _ = env.reset(seed=0)
    for _ in range(steps):
        push_right = obs @ [0.1, 0.5, 10, 2] > 0
        obs, _, terminated, truncated, _ = env.step(int(push_right))
        if terminated or truncated:
            obs, _ = env.reset()
    memory.save(path)


if __name__ == "__main__":
    log_an_expert("expert.relive")
    result = train(offline=True, preload="expert.relive", steps=4_000)  # It meets no env.
    print(evaluate(result.agent, "CartPole-v1", episodes=10))
