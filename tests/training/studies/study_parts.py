"""Rows and envs for the tests of sweeps and reports. Workers import the envs by this path."""

import os
import sys
import time
from pathlib import Path

import gymnasium as gym

from relive.training.studies.rows import Row

HOLD = Path("hold")


def row(env="ALE/Freeway-v5", seed=0, score=14.8, **changes):
    finished = Row("der", env, 100_000, seed, "finished", "last", score, 1.0, (1.0, 2.0))
    return finished._replace(**changes)


class Held(gym.Wrapper):
    """If made while the file `hold` exists, it crawls from its step `after` on.

    It then leaves a file named after its process, so a test can stop that process in mid-run.
    """

    def __init__(self, env, after):
        super().__init__(env)
        self.steps_to_go = after if HOLD.exists() else float("inf")

    def step(self, action):
        self.steps_to_go -= 1
        if self.steps_to_go < 0 and any(Path().glob("**/config.toml")):  # Not in the first probe.
            Path(f"{os.getpid()}.held").touch()
            time.sleep(0.3)
        return super().step(action)


def held_processes():
    return [int(path.stem) for path in Path().glob("*.held")]


class Exits(gym.Wrapper):
    def step(self, action):
        sys.exit()


def held_after(steps):
    """The wrappers of a run that can be held."""
    return [{"name": f"{__file__}:Held", "after": steps}]
