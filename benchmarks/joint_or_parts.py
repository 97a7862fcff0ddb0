"""From how many combinations a head for each part beats one joint head.

Each part of the action has three choices, and its own right one. Neighbouring parts also earn a
bonus that neither can earn alone. A score of 1 is the best action in every state.
"""

import itertools
import tempfile

import numpy as np
import tasks
from gymnasium import spaces

from relive.training import train


class Knobs(tasks.Simulation):
    length, observation_space = 20, tasks.unbounded(3)

    def __init__(self, parts):
        self.action_space = spaces.MultiDiscrete([3] * parts)
        self.weights = np.random.default_rng(0).normal(size=(3, parts, 3))
        self.bonuses = np.random.default_rng(1).normal(size=(parts - 1, 3, 3))
        self.all = np.array(list(itertools.product(range(3), repeat=parts)))

    def begin(self, rng):
        self.signal = rng.normal(size=3)

    def observe(self):
        return self.signal

    def pay(self, actions):
        parts = np.arange(actions.shape[1])
        own = np.tensordot(self.signal, self.weights, 1)[parts, actions].sum(axis=1)
        return own + self.bonuses[parts[:-1], actions[:, :-1], actions[:, 1:]].sum(axis=1)

    def advance(self, action, rng):
        every = self.pay(self.all)
        reward = (self.pay(action[None])[0] - every.mean()) / (every.max() - every.mean())
        self.begin(rng)
        return reward / self.length, False


if __name__ == "__main__":
    print("| Combinations | Joint | A head for each part |\n|---|---|---|")
    for parts in range(3, 8):
        scores = []
        for limit in (2**16, 1):
            with tempfile.TemporaryDirectory() as out:
                settings = {"max_joint_actions": limit, "env_kwargs": {"parts": parts}}
                result = train(Knobs, steps=20_000, out=out, threads=1, quiet=True, **settings)
            scores.append(result.summary["score"])
        print(f"| {3**parts} | {scores[0]:.2f} | {scores[1]:.2f} |", flush=True)
