"""Finding an env's legal actions, in its `info` or from its `action_masks` method."""

from typing import Any

import gymnasium as gym
import numpy as np

from ...agents.actions import Actions
from ...memory.nest import leaves, map_leaves
from ..errors import EnvError
from .values import short

METHOD = "action_masks"  # The name that sb3-contrib uses.


class Masks:
    """An env's first reset decides where its masks come from, and their shape and dtype.

    A mask in the observation needs nothing here: the agent reads it there.
    """

    def __init__(self, env: gym.Env, key: str) -> None:
        self._env = env
        self._key = key
        self._is_in_obs = key in getattr(env.observation_space, "keys", tuple)()
        self._source = None if key else "nowhere"
        self._all_legal: Any = None

    def info_with_mask(self, info: dict[str, Any], terminated: bool, ended: bool) -> dict[str, Any]:
        """An `info` that holds only the mask for the env's new state, if it has one."""
        if self._source == "nowhere" and self._key not in info:
            return {}
        self._source = self._source or self._find_source(info)
        if self._source == "nowhere":
            if self._key and not self._is_in_obs and info.get(self._key) is not None:
                raise EnvError(
                    f"it gives info[{self._key!r}] and the first reset does not, so first actions "
                    "cannot be masked. Give it from every reset too, or set mask_key to ''"
                )
            return {}
        if self._source == "info":
            mask = info.get(self._key)
        else:  # The method may not expect a call once the game is over.
            mask = None if terminated else self._env.get_wrapper_attr(METHOD)()
        return {self._key: self._all_legal if mask is None and ended else self._read(mask)}

    def _find_source(self, info: dict[str, Any]) -> str:
        if info.get(self._key) is not None:
            return "info"
        has_method = self._env.has_wrapper_attr(METHOD) and not self._is_in_obs
        return (
            "method" if has_method and callable(self._env.get_wrapper_attr(METHOD)) else "nowhere"
        )

    def _read(self, mask: Any) -> Any:
        try:
            if self._all_legal is None:
                self._all_legal = self._all_legal_like(mask)
            return map_leaves(_like, self._all_legal, mask)
        except (ValueError, TypeError, LookupError) as error:
            source = f"info[{self._key!r}]" if self._source == "info" else f"{METHOD}()"
            raise EnvError(
                f"{source} is {short(mask)}, which is no action mask ({error}). Give one for each "
                "state, or set mask_key to '' to ignore them"
            ) from None

    def _all_legal_like(self, mask: Any) -> Any:
        if isinstance(mask, tuple) and not any(np.ndim(part) for part in mask):
            mask = list(mask)  # It is a row of flags, and not a part for each choice.
        all_legal = map_leaves(lambda part: np.ones_like(np.asarray(part)), mask)
        if any(part.dtype.kind not in "biuf" for part in leaves(all_legal)):
            raise ValueError("it must hold bools or numbers")
        Actions(self._env.action_space).legal(all_legal, 1)
        return all_legal


def _like(first: np.ndarray, part: Any) -> np.ndarray:
    array = np.asarray(part)
    if array.shape != first.shape:
        raise ValueError(f"the first had shape {first.shape}")
    return array.copy() if array.dtype == first.dtype else (array != 0).astype(first.dtype)
