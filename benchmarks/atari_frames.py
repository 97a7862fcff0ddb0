"""Real Atari frames from random play, recorded once and cached for the benchmarks."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ale_py.vector_env import AtariVectorEnv

GAMES = (
    "pong", "breakout", "seaquest", "ms_pacman", "space_invaders",
    "qbert", "riverraid", "battle_zone", "enduro", "zaxxon",
)  # fmt: skip
CACHE = Path(__file__).parent / ".cache"
Step = tuple[np.ndarray, int, float, np.ndarray, bool]


def record(game: str, steps: int) -> dict[str, np.ndarray]:
    """Play at random, and keep each frame with what led to it. `first` marks the resets."""
    env = AtariVectorEnv(game, 1, stack_num=1, repeat_action_probability=0.25, num_threads=1)
    rng = np.random.default_rng(0)
    played = [(env.reset(seed=0)[0][0, 0], 0, 0.0, False, True)]
    done, real_steps = False, 0
    while real_steps < steps:
        action = rng.integers(env.single_action_space.n, size=1)
        obs, reward, terminated, truncated, _ = env.step(action)
        first, done = done, bool(terminated[0] or truncated[0])
        played.append((obs[0, 0], action[0], reward[0], done, first))
        real_steps += not first
    names = ("frame", "action", "reward", "done", "first")
    return dict(zip(names, map(np.array, zip(*played, strict=True)), strict=True))


def recording(game: str, steps: int) -> dict[str, np.ndarray]:
    path = CACHE / f"{game}-{steps}.npz"
    if not path.exists():
        CACHE.mkdir(exist_ok=True)
        np.savez_compressed(path, **record(game, steps))
    return dict(np.load(path))


def transitions(played: dict[str, np.ndarray]) -> Iterator[Step]:
    """(obs, action, reward, next_obs, done) with stacks of four, padded as the emulator does."""
    obs = blank = np.zeros((4, 84, 84), np.uint8)
    for frame, action, reward, done, first in zip(*played.values(), strict=True):
        next_obs = np.concatenate([(blank if first else obs)[1:], frame[None]])
        if not first:
            yield obs, int(action), float(reward), next_obs, bool(done)
        obs = next_obs
