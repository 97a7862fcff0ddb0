"""Starting a run's memory with earlier experience: a saved memory, a run's, or a Minari dataset."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..configs import Config
from ..memory import Batch, ReplayMemory, inside
from ..memory.datasets import load_minari
from ..memory.episodes import episodes
from ..memory.goals import INFO, pack_info, unpack_info
from ..memory.nest import Nest, map_leaves, take
from ..memory.sequences import STATE
from ..wrappers.spaces import ActionReader, Reader
from .errors import RunError
from .runs import checkpoint, folder
from .runs.data import file_of

HELD_OUT_EVERY = 10  # Episodes, in a run with no env.
BYTES_AT_ONCE = 2**22  # Of observations, however long an episode is.


def preload(memory: ReplayMemory, env: Any, config: Config, held_out: bool = False) -> None:
    """Add the transitions of `config.preload` to a memory, as the captured vector env would.

    A run with no env holds some episodes out. `held_out` asks for those in place of the rest.
    """
    with naming_the_source(config):
        source, offered = open_source(config, env.state_keys)
        chunk = 1 + BYTES_AT_ONCE // max(1, inside.observation_bytes(source) * config.frame_stack)
        for number, parts in enumerate(episodes(source, chunk)):
            if held_out == (number % HELD_OUT_EVERY == 1 and not config.has_an_env):
                stack = None
                for steps in parts:
                    stack = _add(memory, env, config, steps, stack)
                memory.end_episode()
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


def open_source(config: Config, state_keys: Sequence[str]) -> tuple[ReplayMemory, int]:
    """A memory with the source's newest transitions, and how many the source has in all."""
    if path := file_of(config.preload):
        is_checkpoint = path.name == folder.CHECKPOINT
        memory = checkpoint.read_memory(path) if is_checkpoint else ReplayMemory.load(path)
        return memory, len(memory)
    memory = load_minari(config.preload, ReplayMemory(config.capacity), state_keys=state_keys)
    # Keys count every transition that was ever added.
    return memory, int(memory.transitions(-1).key[0]) + 1 if len(memory) else 0


def _add(memory: ReplayMemory, env: Any, config: Config, steps: Batch, stack: Nest) -> Nest:
    """Store steps as the wrapper would have, had the agent played them.

    `stack` is the observation that the episode's earlier steps led to. The next one is returned.
    """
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
        obs, next_obs = _stacked(env, config.frame_stack, steps, stack)
    extras = {key: steps.extras[key] for key in env.state_keys}
    if config.recurrent:  # Any stored states were another network's. The burn-in makes up for it.
        extras[STATE] = np.zeros((len(steps), config.recurrent_units), np.float32)
    if layout := config.hindsight and env.unwrapped.get_attr("info_layout")[0]:
        infos = [take(steps.extras, row) for row in range(len(steps))]
        packed = [pack_info(unpack_info(i[INFO]) if INFO in i else i, layout) for i in infos]
        extras[INFO] = np.array(packed)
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
    return take(next_obs, -1)


def _stacked(env: Any, depth: int, steps: Batch, stack: Nest) -> tuple[Nest, Nest]:
    """Make stacks from single frames, after `stack` or else padded with the first frame."""
    read = Reader(env.env.single_observation_space, "obs", (len(steps),)).read
    stack = take(read(steps.obs), [0] * depth) if stack is None else stack
    frames = map_leaves(lambda a, b: np.concatenate([a, b]), stack, read(steps.next_obs))
    index = np.arange(len(steps) + 1)[:, None] + np.arange(depth)
    return take(frames, index[:-1]), take(frames, index[1:])
