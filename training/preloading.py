"""Starting a run's memory with earlier experience: a saved memory, a run's, or a Minari dataset."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from ..configs import Config
from ..memory import Batch, ReplayMemory
from ..memory.datasets import load_minari
from ..memory.episodes import episodes
from ..memory.nest import Nest, map_leaves
from ..wrappers.spaces import ActionReader, Reader
from .errors import RunError
from .runs import checkpoint, folder


def preload(env: Any, config: Config) -> None:
    """Add the transitions of `config.preload` to the memory of a captured vector env."""
    try:
        source, offered = _open(env, config)
        for steps in episodes(source):
            _add(env, config, steps)
    except (ValueError, TypeError) as error:
        raise RunError(f"cannot preload {config.preload} for {config.env}: {error}") from None
    if offered > config.capacity:
        warnings.warn(
            f"{config.preload} holds {offered:,} transitions, but the capacity is "
            f"{config.capacity:,}, so the oldest {offered - config.capacity:,} are dropped. "
            "Raise capacity to keep them.",
            stacklevel=1,
        )


def _open(env: Any, config: Config) -> tuple[ReplayMemory, int]:
    """A memory with the source's newest transitions, and how many the source has in all."""
    path = Path(config.preload)
    if (path / folder.CONFIG).is_file():
        path /= folder.CHECKPOINT
        if not path.is_file():
            raise ValueError(f"that run has no {folder.CHECKPOINT}, which would hold its memory")
    if path.is_file() and path.suffix not in (".hdf5", ".json"):
        is_checkpoint = path.name == folder.CHECKPOINT
        memory = checkpoint.read_memory(path) if is_checkpoint else ReplayMemory.load(path)
        return memory, len(memory)
    memory = load_minari(config.preload, ReplayMemory(config.capacity), state_keys=env.state_keys)
    # Keys count every transition that was ever added.
    return memory, int(memory.transitions(-1).key[0]) + 1 if len(memory) else 0


def _add(env: Any, config: Config, steps: Batch) -> None:
    """Store them as the wrapper would have, had the agent played them."""
    rows = (len(steps),)
    if missing := [key for key in env.state_keys if key not in steps.next_extras]:
        raise ValueError(f"it lacks the env's {missing[0]!r}")
    try:
        read = Reader(env.single_observation_space, "obs", rows).read
        obs = read(steps.obs)
        next_obs = read(steps.next_obs)
    except ValueError:
        if config.frame_stack == 1 or env.is_atari:
            raise
        obs, next_obs = _stacked(env, config.frame_stack, steps)
    env.memory.add_batch(
        obs,
        ActionReader(env.single_action_space, "action", rows).read(steps.action),
        np.clip(steps.reward, -1, 1) if config.clip_rewards else steps.reward,
        next_obs,
        steps.terminated,
        steps.truncated,
        rows="consecutive",
        extras={key: steps.extras[key] for key in env.state_keys},
        next_extras={key: steps.next_extras[key] for key in env.state_keys},
    )
    env.memory.end_episode()


def _stacked(env: Any, depth: int, steps: Batch) -> tuple[Nest, Nest]:
    """Stacks from an episode's single frames, padded with its first."""
    read = Reader(env.env.single_observation_space, "obs", (len(steps),)).read
    frames = map_leaves(
        lambda a, b: np.concatenate([a[:1], b]), read(steps.obs), read(steps.next_obs)
    )
    index = (np.arange(len(steps) + 1)[:, None] + np.arange(1 - depth, 1)).clip(0)
    return map_leaves(lambda x: x[index[:-1]], frames), map_leaves(lambda x: x[index[1:]], frames)
