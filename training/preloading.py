"""Starting a run's memory with demonstrations, from a saved memory or a Minari dataset."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..memory import Batch, ReplayMemory
from ..memory.datasets import load_minari
from ..memory.episodes import episodes
from ..memory.nest import map_leaves
from ..wrappers.spaces import ActionReader, Reader
from .errors import RunError
from .trainer import Trainer


def preload(trainer: Trainer) -> None:
    source = trainer.config.preload
    try:
        for steps in _episodes(source, trainer):
            _add(trainer, steps)
    except (ValueError, TypeError) as error:
        raise RunError(f"cannot preload {source} for {trainer.config.env}: {error}") from None


def _episodes(source: str, trainer: Trainer) -> Iterator[Batch]:
    if Path(source).is_file() and Path(source).suffix not in (".hdf5", ".json"):
        return episodes(ReplayMemory.load(source))
    keys = trainer.env.state_keys
    return episodes(load_minari(source, ReplayMemory(trainer.config.capacity), state_keys=keys))


def _add(trainer: Trainer, steps: Batch) -> None:
    """Store them as the wrapper would have, had the agent played them."""
    env, rows, keys = trainer.env, (len(steps),), trainer.env.state_keys
    if missing := [key for key in keys if key not in steps.next_extras]:
        raise ValueError(f"it lacks the env's {missing[0]!r}")
    try:
        read = Reader(env.single_observation_space, "obs", rows).read
        obs, next_obs = read(steps.obs), read(steps.next_obs)
    except ValueError:
        if trainer.config.frame_stack == 1 or env.is_atari:
            raise
        obs, next_obs = _stacked(trainer, steps)
    trainer.memory.add_batch(
        obs,
        ActionReader(env.single_action_space, "action", rows).read(steps.action),
        np.clip(steps.reward, -1, 1) if trainer.config.clip_rewards else steps.reward,
        next_obs,
        steps.terminated,
        steps.truncated,
        rows="consecutive",
        extras={key: steps.extras[key] for key in keys},
        next_extras={key: steps.next_extras[key] for key in keys},
    )
    trainer.memory.end_episode()


def _stacked(trainer: Trainer, steps: Batch) -> tuple:
    """Stacks from an episode's single frames, padded with its first."""
    read = Reader(trainer.env.env.single_observation_space, "obs", (len(steps),)).read
    frames = map_leaves(
        lambda a, b: np.concatenate([a[:1], b]), read(steps.obs), read(steps.next_obs)
    )
    index = (
        np.arange(len(steps) + 1)[:, None] + np.arange(1 - trainer.config.frame_stack, 1)
    ).clip(0)
    return map_leaves(lambda x: x[index[:-1]], frames), map_leaves(lambda x: x[index[1:]], frames)
