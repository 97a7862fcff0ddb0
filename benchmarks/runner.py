"""One contender of turns.py. It trains until it is killed, and counts its steps in a file.

    python runner.py LIBRARY PRESET SETTINGS_AS_JSON

It uses only what every release of Relive offers, so that it can time an earlier one.
"""

import json
import sys
import time
from typing import Any

import gymnasium as gym
import numpy as np

from relive.configs import load
from relive.memory import ReplayMemory

# A run is timed as it goes for most of its length: learning, with epsilon at its end.
LEARNING = {
    "steps": 10**9,
    "learning_starts": 512,
    "epsilon_steps": 1,
    "epsilon_delay": 0,
    "validation_starts": 10**9,
    "checkpoint_every": 10**9,
}
COMPILING_STEPS = 128  # The first updates may wait for a compiler.


class Slow(gym.Wrapper):
    """Each step takes 5 ms more, as if it asked a simulator in another process."""

    def step(self, action: Any) -> Any:
        time.sleep(0.005)
        return self.env.step(action)


def relive(preset: str, settings: dict[str, Any], steps: np.ndarray) -> None:
    from relive.training import train

    add_batch = ReplayMemory.add_batch

    def counted(memory: ReplayMemory, obs: Any, action: Any, *more: Any, **options: Any) -> None:
        add_batch(memory, obs, action, *more, **options)
        steps[0] += len(action)

    ReplayMemory.add_batch = counted
    if not load(preset).validate_every:
        del settings["validation_starts"]
    train(preset=preset, **settings, out="run", quiet=True)


def sb3(preset: str, settings: dict[str, Any], steps: np.ndarray) -> None:
    import peer
    import torch

    def count(*_: Any) -> bool:
        steps[0] += 1
        return True

    config = load(preset, **settings)
    torch.set_num_threads(config.threads)
    peer.make_model(config).learn(config.steps, callback=count)


def cleanrl_style(preset: str, settings: dict[str, Any], steps: np.ndarray) -> None:
    import compiled_peer

    for _ in compiled_peer.train(load(preset, **settings)):
        steps[0] += 1


def random_play(preset: str, settings: dict[str, Any], steps: np.ndarray) -> None:
    """The rate of the slow env itself."""
    env = Slow(gym.make(load(preset, **settings).env))
    env.reset(seed=0)
    while True:
        if any(env.step(env.action_space.sample())[2:4]):
            env.reset()
        steps[0] += 1


if __name__ == "__main__":
    library, preset, text = sys.argv[1:]
    capacity = min(load(preset).capacity, 100_000)
    settings = LEARNING | {"capacity": capacity} | json.loads(text)
    counter = np.asarray(np.memmap("steps", np.int64, "r+"))
    counter[0] = -settings["learning_starts"] - COMPILING_STEPS
    libraries = {run.__name__: run for run in (relive, sb3, cleanrl_style, random_play)}
    libraries[library](preset, settings, counter)
