"""A task that needs a memory, learned by a recurrent agent, which then plays in a loop of our own.

python examples/hidden_state.py
"""

import gymnasium as gym
from gymnasium import spaces

from relive.training import train


class Recall(gym.Env):
    """Shows one of four cues, then nothing for a while, and at last pays 1 for naming the cue."""

    def __init__(self, delay=8):
        self.delay = delay
        self.observation_space = spaces.Discrete(6)  # A cue, nothing, or the question.
        self.action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(4))
        self.steps = 0
        return self.cue, {}

    def step(self, action):
        self.steps += 1
        if self.steps > self.delay:
            return 4, float(action == self.cue), True, False, {}
        return 5 if self.steps == self.delay else 4, 0.0, False, False, {}


def play(agent, env, seed):
    obs, _ = env.reset(seed=seed)
    state = agent.new_state()  # Each episode starts with a new one, and `act` moves it on.
    while True:
        obs, reward, terminated, truncated, _ = env.step(agent.act(obs, state=state))
        if terminated or truncated:
            return reward


if __name__ == "__main__":
    result = train(Recall, recurrent=True, steps=20_000, epsilon_steps=10_000)
    right = sum(play(result.agent, Recall(), seed) for seed in range(20))
    print(f"It names {right:.0f} cues of 20.")
