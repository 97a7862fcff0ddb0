"""Starting a run's memory with earlier experience: a saved memory, a run's, or a Minari dataset."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from ..agents import model_file
from ..agents.model_file import normalized
from ..agents.networks.encoders import leaf_spaces
from ..agents.policy import SEAT
from ..configs import Config
from ..memory import Batch, ReplayMemory, datasets
from ..memory.datasets import load_minari, sized_episodes
from ..memory.hindsight import INFO, pack_info, unpack_info
from ..memory.nest import Nest, leaves, map_leaves, take
from ..memory.sequences import STATE
from ..wrappers.spaces import ActionReader, SpaceReader
from . import checkpoint, env_setup, files
from .checkpoint import file_of
from .errors import RunError

HELD_OUT_EVERY = 10  # Episodes, in a run with no env.
MOST_HELD_OUT = 0.25  # Of the rows.
MOST_GROUPS = 1_000  # In which a table's episodes are added.
BYTES_AT_ONCE = 2**22  # Of observations, however long an episode is.


def preload(memory: ReplayMemory, env: Any, config: Config, held_out: bool = False) -> None:
    """Add the transitions of `config.preload` to a memory, as the captured vector env would.

    A run with no env holds some episodes out. `held_out` asks for those in place of the rest.
    """
    with naming_the_source(config):
        logged, offered = _episodes_in(config, env)
        room = MOST_HELD_OUT * offered * (not config.has_an_env)
        for number, (size, parts) in enumerate(logged):
            is_held_out = number % HELD_OUT_EVERY == 1 and size <= room
            room -= size * is_held_out
            if held_out == is_held_out:
                stack = None
                for steps in parts:
                    _require_finite(steps)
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


def _episodes_in(config: Config, env: Any) -> tuple[Iterable[tuple[int, Iterable[Batch]]], int]:
    """Return the source's episodes, each as its size and its parts, and its size in all."""
    if not files.is_table(config.preload):
        source, offered = open_source(config, env.state_keys)
        chunk = 1 + BYTES_AT_ONCE // max(1, source.observation_bytes * config.frame_stack)
        return sized_episodes(source, chunk), offered
    from . import tables  # pyarrow is slow to import.

    frames = env.single_observation_space if env.is_atari else env.env.single_observation_space
    steps = tables.read(config.preload).steps(frames, env.single_action_space, config.mask_key)
    if not config.env:
        setup = env_setup.of_earlier_run(config)
        steps.obs, steps.next_obs = normalized(steps.obs, setup), normalized(steps.next_obs, setup)
    ends = np.flatnonzero(steps.terminated | steps.truncated) + 1
    if config.frame_stack == 1 and len(ends) > MOST_GROUPS:  # Their flags keep them apart.
        ends = ends[np.linspace(0, len(ends) - 1, MOST_GROUPS).astype(int)]
    spans = itertools.pairwise([0, *ends])
    return ((end - start, [steps[start:end]]) for start, end in spans), len(steps)


def _require_finite(steps: Batch) -> None:
    for name in ("obs", "next_obs"):
        for leaf in leaves(getattr(steps, name)):
            if leaf.dtype.kind == "f" and not np.isfinite(leaf).all():
                row = np.isfinite(leaf).reshape(len(leaf), -1).all(axis=1).argmin()
                raise ValueError(f"the {name} of row {steps.key[row]} holds NaN or infinity")


@contextmanager
def naming_the_source(config: Config) -> Iterator[None]:
    """Turn an error about the data into one that says where it came from."""
    try:
        yield
    except (ValueError, TypeError) as error:
        purpose = f" for {config.env}" if config.env else ""
        raise RunError(f"cannot preload {config.preload}{purpose}: {error}") from None


def open_source(config: Config, state_keys: Sequence[str] | None) -> tuple[ReplayMemory, int]:
    """Return a memory with the source's newest transitions, and how many the source has in all."""
    if path := file_of(config.preload):
        is_checkpoint = path.name == files.CHECKPOINT
        memory = checkpoint.read_memory(path) if is_checkpoint else ReplayMemory.load(path)
        return memory, len(memory)
    if state_keys is None:
        state_keys = [config.mask_key] * (config.mask_key in datasets.info_keys_of(config.preload))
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
        read = SpaceReader(env.single_observation_space, "obs", rows).read
        obs = read(steps.obs)
        next_obs = read(steps.next_obs)
    except ValueError:
        if config.frame_stack == 1 or env.is_atari:
            raise
        obs, next_obs = _stacked(env, config.frame_stack, steps, stack)
    like: Any = None if env.is_atari else env.unwrapped.get_attr("all_legal")[0]

    def masks_in(logged: dict[str, Nest]) -> dict[str, Nest]:
        own = {key: logged[key] for key in env.state_keys}
        is_flat = type(like) is np.ndarray and all(type(m) is np.ndarray for m in own.values())
        return (
            map_leaves(lambda m: m.astype(like.dtype).reshape(-1, *like.shape), own)
            if is_flat
            else own
        )

    extras = masks_in(steps.extras)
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
        next_extras=masks_in(steps.next_extras),
    )
    return take(next_obs, -1)


def _stacked(env: Any, depth: int, steps: Batch, stack: Nest) -> tuple[Nest, Nest]:
    """Make stacks from single frames, after `stack` or else padded with the first frame."""
    read = SpaceReader(env.env.single_observation_space, "obs", (len(steps),)).read
    stack = take(read(steps.obs), [0] * depth) if stack is None else stack
    frames = map_leaves(lambda a, b: np.concatenate([a, b]), stack, read(steps.next_obs))
    index = np.arange(len(steps) + 1)[:, None] + np.arange(depth)
    return take(frames, index[:-1]), take(frames, index[1:])


ROWS_AT_ONCE = 256


class Logged(gym.Env):
    """It shows one logged state. It is reset, so that a run can be put together, and no more."""

    def __init__(self, both_spaces: tuple[Any, Any], obs: Nest, info: dict[str, Any]) -> None:
        self.observation_space, self.action_space = both_spaces
        self._first = obs, info

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Return the first logged state."""
        return self._first


def stand_in(config: Config) -> Callable[[], Logged]:
    """Return an env with the spaces of the model to start from, or else of the data."""
    with naming_the_source(config):
        found = _spaces_of_model(config)
        rows: Batch | None
        if files.is_table(config.preload):
            from . import tables

            table = tables.read(config.preload)
            found = found or table.spaces(config.mask_key)
            rows = table.steps(found[0], found[1], config.mask_key)
        else:
            memory, _ = open_source(config, state_keys=None)
            _require_known_sides(memory, config)
            rows = memory.transitions(0, 1) if len(memory) else None
        if not rows:
            raise ValueError("it holds no transition")
        if not found:
            is_saved = file_of(config.preload)
            found = _spaces_of(memory) if is_saved else datasets.spaces_of(config.preload)
    first, shape = rows[0], leaves(leaf_spaces(found[0]))[0].shape
    masks = {key: first.extras[key] for key in first.next_extras if key == config.mask_key}
    is_a_stack = leaves(first.obs)[0].shape == (config.frame_stack, *shape)
    return partial(Logged, found, take(first.obs, -1) if is_a_stack else first.obs, masks)


def _require_known_sides(memory: ReplayMemory, config: Config) -> None:
    """Refuse rows that look like negamax's, unless their run or the user says what they are."""
    if config.sides != "auto" or Path(config.preload, files.CONFIG).is_file() or not len(memory):
        return
    rows = memory.transitions(-ROWS_AT_ONCE, n_step=1)
    if isinstance(rows.obs, dict) and _is_an_index(rows.obs.get(SEAT)):
        seats = np.array([rows.obs[SEAT], rows.next_obs[SEAT]])
        if np.isin(seats, (0, 1)).all() and (seats[0] != seats[1]).any():
            raise ValueError(
                f"its {SEAT!r} alternates, as in a game whose two players gain what the other "
                'loses. If it is from such a run, set sides="negamax". If not, name the env.'
            )


def _spaces_of_model(config: Config) -> tuple[Any, Any] | None:
    for source in filter(None, (config.init_from, config.preload)):
        if Path(source, files.MODEL).is_file() or Path(source).suffix == ".safetensors":
            model = model_file.read(source)
            if config.frame_stack > 1 and model.env_setup.get("frame_stack") == config.frame_stack:
                return model_file.space_from_json(
                    model.env_setup["frame_space"]
                ), model.action_space
            is_run = Path(source).is_dir()
            if (
                config.frame_stack > 1
                and is_run
                and files.read_config(Path(source)).frame_stack > 1
            ):
                raise ValueError("its frames are stacked already, so leave frame_stack at 1")
            return model.observation_space, model.action_space
    return None


def _spaces_of(memory: ReplayMemory) -> tuple[Any, Any]:
    first = memory.transitions(0, 1)
    if isinstance(first.action, np.ndarray) and first.action.dtype.kind == "f":
        starts = range(0, len(memory), ROWS_AT_ONCE)
        logged = np.concatenate([memory.transitions(at, at + ROWS_AT_ONCE).action for at in starts])
        span = spaces.Box(logged.min(0), logged.max(0), logged.shape[1:], logged.dtype.type)
        return _box(take(first.obs, 0)), span
    if not _is_an_index(first.action):
        raise RunError(
            "without an env, a saved memory's actions must be plain numbers. Name the env "
            "with --env, which is then used only for its spaces and for validation."
        )
    actions = set()
    states: set[int] = set()
    for start in range(0, len(memory), ROWS_AT_ONCE):
        rows = memory.transitions(start, start + ROWS_AT_ONCE, n_step=1)
        actions.update(rows.action.tolist())
        if _is_an_index(rows.obs):
            states.update(rows.obs.tolist(), rows.next_obs.tolist())
    return _discrete(states) if states else _box(take(first.obs, 0)), _discrete(actions)


def _is_an_index(column: Nest) -> bool:
    return isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind in "iu"


def _discrete(values: set[int]) -> spaces.Discrete:
    start = min(0, *values)
    return spaces.Discrete(max(values) + 1 - start, start=start)


def _box(value: Nest) -> spaces.Space:
    if isinstance(value, dict):
        return spaces.Dict([(key, _box(part)) for key, part in value.items()])
    if isinstance(value, tuple):
        return spaces.Tuple(map(_box, value))
    if value.dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, value.shape, value.dtype)
    if value.dtype.kind == "b":
        return spaces.Box(0, 1, value.shape, bool)
    if value.dtype != np.uint8:
        warnings.warn(
            "A saved memory does not record its spaces, so the whole numbers in its observations "
            "are read as amounts. If they are Discrete or MultiDiscrete, name the env with --env.",
            stacklevel=1,
        )
    limits = np.iinfo(value.dtype)
    return spaces.Box(limits.min, limits.max, value.shape, value.dtype)
