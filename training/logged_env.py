"""What stands in for the env of an offline run that has none: the spaces of its data."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from ..agents import model_file
from ..configs import Config
from ..memory import ReplayMemory, datasets
from ..memory.nest import Nest, take
from .errors import RunError
from .preloading import naming_the_source, open_source
from .runs import folder
from .runs.data import file_of

ROWS_AT_ONCE = 256


class Logged(gym.Env):
    """It shows one logged state. It is reset, so that a run can be put together, and no more."""

    def __init__(self, both_spaces: tuple[Any, Any], obs: Nest, info: dict[str, Any]) -> None:
        self.observation_space, self.action_space = both_spaces
        self._first = obs, info

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """The first logged state."""
        return self._first


def stand_in(config: Config) -> Callable[[], Logged]:
    """A run's folder and a Minari dataset record their spaces. A memory's follow from its rows."""
    with naming_the_source(config):
        memory, _ = open_source(config, state_keys=())
        if not len(memory):
            raise ValueError("it holds no transition")
        if Path(config.preload, folder.MODEL).is_file():
            if config.frame_stack > 1 and folder.read_config(Path(config.preload)).frame_stack > 1:
                raise ValueError("its frames are stacked already, so leave frame_stack at 1")
            model = model_file.read(config.preload)
            found = model.observation_space, model.action_space
        elif file_of(config.preload):
            found = _spaces_of(memory)
        else:
            found = datasets.spaces_of(config.preload)
    first = memory.transitions(0, 1)[0]
    masks = {key: first.extras[key] for key in first.next_extras if key == config.mask_key}
    return partial(Logged, found, first.obs, masks)


def _spaces_of(memory: ReplayMemory) -> tuple[Any, Any]:
    first = memory.transitions(0, 1)
    if not _is_an_index(first.action):
        raise RunError(
            "without an env, a saved memory's actions must be single whole numbers. Name the env "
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
