"""The independent streams of random numbers that a run draws from its seed."""

import numpy as np

from ..configs import Config

ENVS, MEMORY, AGENT, VALIDATION, EVALUATION, CALLBACKS, ACTING, DEMONSTRATIONS = range(8)
AUGMENTATION, RESETS, ACTORS, BASELINE, PLAY_OFF = range(8, 13)


def generator(config: Config, *stream: int) -> np.random.Generator:
    """A new generator, at the start of a stream."""
    return np.random.default_rng(np.random.SeedSequence(config.seed, spawn_key=stream))


def seed_of(config: Config, *stream: int) -> int:
    """A seed for a part that makes its own generator."""
    return int(generator(config, *stream).integers(2**63))
