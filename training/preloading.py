"""Starting a run's memory with earlier experience: a saved memory, a run's, or a Minari dataset."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ..configs import Config
from ..memory import Batch, ReplayMemory, shelf
from ..memory.datasets import load_minari
from ..memory.episodes import episodes
from ..memory.nest import Nest, map_leaves
from ..memory.sequences import STATE
from ..wrappers.spaces import ActionReader, Reader
from .errors import RunError
from .runs import checkpoint, folder

HELD_OUT_EVERY = 10  # Episodes, in a run with no env.


def preload(memory: ReplayMemory, env: Any, config: Config, held_out: bool = False) -> None:
    """Add the transitions of `config.preload` to a memory, as the captured vector env would.

    A run with no env holds some episodes out. `held_out` asks for those in place of the rest.
    """
    with naming_the_source(config):
        source, offered = open_source(config, env.state_keys)
        for number, steps in enumerate(episodes(source)):
            if held_out == (number % HELD_OUT_EVERY == 1 and not config.has_an_env):
                _add(memory, env, config, steps)
    if (config.demonstration_share or config.offline) and not offered:
        raise RunError(f"{config.preload} holds no transition to learn from")
    if offered > config.capacity:
        warnings.warn(
            f"{config.preload} holds {offered:,} transitions, but the capacity is "
            f"{config.capacity:,}, so the oldest {offered - config.capacity:,} are dropped. "
            "Raise capacity to keep them.",
            stacklevel=1,
        )


@contextmanager
def naming_the_source(config: Config) -> Iterator[None]:
    """Turns an error about the data into one that says where it came from."""
    try:
        yield
    except (ValueError, TypeError) as error:
        purpose = f" for {config.env}" if config.env else ""
        raise RunError(f"cannot preload {config.preload}{purpose}: {error}") from None


def file_of(config: Config) -> Path | None:
    """The saved memory or the checkpoint that `preload` names. None for a Minari dataset."""
    path = Path(config.preload)
    if (path / folder.CONFIG).is_file():
        path /= folder.CHECKPOINT
        if not path.is_file():
            raise ValueError(f"that run has no {folder.CHECKPOINT}, which would hold its memory")
    if (path / shelf.CHECKPOINT).is_file():  # It is a memory's own directory.
        return path
    return path if path.is_file() and path.suffix not in (".hdf5", ".json") else None


def open_source(config: Config, state_keys: Sequence[str]) -> tuple[ReplayMemory, int]:
    """A memory with the source's newest transitions, and how many the source has in all."""
    if path := file_of(config):
        is_checkpoint = path.name == folder.CHECKPOINT
        memory = checkpoint.read_memory(path) if is_checkpoint else ReplayMemory.load(path)
        return memory, len(memory)
    memory = load_minari(config.preload, ReplayMemory(config.capacity), state_keys=state_keys)
    # Keys count every transition that was ever added.
    return memory, int(memory.transitions(-1).key[0]) + 1 if len(memory) else 0


def _add(memory: ReplayMemory, env: Any, config: Config, steps: Batch) -> None:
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
    extras = {key: steps.extras[key] for key in env.state_keys}
    if config.recurrent:  # Any stored states were another network's. The burn-in makes up for it.
        extras[STATE] = np.zeros((len(steps), config.recurrent_units), np.float32)
    memory.add_batch(
        obs,
        ActionReader(env.single_action_space, "action", rows).read(steps.action),
        np.clip(steps.reward, -1, 1) if config.clip_rewards else steps.reward,
        next_obs,
        steps.terminated,
        steps.truncated,
        rows="consecutive",
        extras=extras,
        next_extras={key: steps.next_extras[key] for key in env.state_keys},
    )
    memory.end_episode()


def _stacked(env: Any, depth: int, steps: Batch) -> tuple[Nest, Nest]:
    """Stacks from an episode's single frames, padded with its first."""
    read = Reader(env.env.single_observation_space, "obs", (len(steps),)).read
    frames = map_leaves(
        lambda a, b: np.concatenate([a[:1], b]), read(steps.obs), read(steps.next_obs)
    )
    index = (np.arange(len(steps) + 1)[:, None] + np.arange(1 - depth, 1)).clip(0)
    return map_leaves(lambda x: x[index[:-1]], frames), map_leaves(lambda x: x[index[1:]], frames)
