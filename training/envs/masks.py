"""Finding an env's legal actions, in its `info`, in a method or in an inner observation."""

import functools
import inspect
import operator
import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

import gymnasium as gym
import numpy as np

from ...agents.actions import Actions
from ...memory.nest import leaves, map_leaves
from ..errors import EnvError
from .layers import ObservationTap, layers_of
from .values import short

METHOD = "action_masks"  # The name that sb3-contrib uses.
USUAL_KEY = "action_mask"
MASK_NAME = re.compile(r"(?i)(action|move|legal|valid)s?_?(action_?)?masks?$")
LIST_NAME = re.compile(r"(?i)^(get_)?(legal|valid|avail[a-z]*|allowed)_?(action|move)s?$")
VAGUE_NAME = re.compile(r"(?i)^(masks?|legal|valid)$")  # It counts only if its size fits.


class Masks:
    """An env's first reset decides where its masks come from, and their shape and dtype.

    A mask at the top of the observation needs nothing here: the agent reads it there.

    Attributes:
        unread: If no mask was found, a description of anything that looks like one.
    """

    def __init__(self, env: gym.Env, key: str, undo: ExitStack) -> None:
        self.unread = ""
        self._env = env
        self._key = key
        self._is_in_obs = key in getattr(env.observation_space, "keys", tuple)()
        self._source = None if key else "nowhere"
        self.all_legal: Any = None
        self._method = METHOD
        self._tap: ObservationTap | None = None
        for layer in layers_of(env) if key and not self._is_in_obs else ():
            ways = [
                way
                for way, _ in _parts(getattr(layer, "observation_space", None))
                if way[-1] == key
            ]
            if ways and layer.action_space == env.action_space:
                self._tap, self._way = ObservationTap(layer, undo), ways[0]
                break

    def info_with_mask(self, info: dict[str, Any], terminated: bool, ended: bool) -> dict[str, Any]:
        """Return an `info` that holds only the mask for the env's new state, if it has one."""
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
        elif self._tap:
            mask = functools.reduce(operator.getitem, self._way, self._tap.obs)
        else:  # The method may not expect a call once the game is over.
            mask = None if terminated else self._env.get_wrapper_attr(self._method)
            mask = mask() if callable(mask) else mask
        return {self._key: self.all_legal if mask is None and ended else self._read(mask)}

    def _find_source(self, info: dict[str, Any]) -> str:
        if info.get(self._key) is not None:
            return "info"
        if self._is_in_obs:
            return "nowhere"
        if self._tap:
            return "observation"
        for name in (METHOD, self._key):
            if self._env.has_wrapper_attr(name) and _gives_a_value(
                self._env.get_wrapper_attr(name)
            ):
                self._method = name
                return "method"
        self.unread = next(self._lookalikes(info), "")
        return "nowhere"

    def _lookalikes(self, info: dict[str, Any]) -> Iterator[str]:
        if self._key != USUAL_KEY:
            yield f"mask_key is {self._key!r}, and the env gives nothing under that name"
        parts = [("info", way, value) for way, value in _parts(info)]
        for layer in layers_of(self._env):
            spaces = _parts(getattr(layer, "observation_space", None))
            parts += [("obs", way, np.ones(space.shape or ())) for way, space in spaces]
        for whole, way, value in parts:
            name = str(way[-1])
            if MASK_NAME.search(name) or LIST_NAME.search(name) or self._fits(name, value):
                yield f"the env has {whole}{''.join(f'[{key!r}]' for key in way)}"
        for layer in layers_of(self._env):
            for name in (name for name in dir(layer) if not name.startswith("_")):
                is_method = inspect.isfunction(getattr(type(layer), name, None))
                if MASK_NAME.search(name) or (is_method and LIST_NAME.search(name)):
                    yield f"the env has {name}"

    def _fits(self, name: str, value: Any) -> bool:
        with suppress(ValueError, TypeError, LookupError):
            return bool(
                VAGUE_NAME.search(name)
                and Actions(self._env.action_space).legal(value, 1) is not None
            )
        return False

    def _read(self, mask: Any) -> Any:
        try:
            if self.all_legal is None:
                self.all_legal = self._all_legal_like(mask)
            return map_leaves(_like, self.all_legal, mask)
        except (ValueError, TypeError, LookupError) as error:
            sources = {"info": f"info[{self._key!r}]", "method": f"{self._method}()"}
            source = sources.get(str(self._source), f"obs[{self._key!r}]")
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


def require_masks_read(env: Any) -> None:
    """Refuse to start on a vector env that seems to have masks, in a form that is not obeyed."""
    if not env.is_atari and (unread := env.unwrapped.get_attr("unread_mask")[0]):
        raise EnvError(
            f"{unread}, which suggests that some actions are illegal, but no action mask was "
            f"found. Give a bool for each action as info[{USUAL_KEY!r}] or from a method "
            f"{METHOD}(), or set mask_key to the name of such an entry. To train without masks, "
            "set mask_key to ''."
        )


def _parts(whole: Any, way: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield each part of a nested space or info, with the keys that lead to it."""
    if isinstance(whole, gym.spaces.Tuple):
        whole = dict(enumerate(whole))
    for key, part in whole.items() if isinstance(whole, dict | gym.spaces.Dict) else ():
        yield (*way, key), part
        yield from _parts(part, (*way, key))


def _gives_a_value(attribute: Any) -> bool:
    """Return whether an attribute is a value, or a method that needs no arguments."""
    if callable(attribute):
        try:
            inspect.signature(attribute).bind()
        except TypeError:
            return False
    return attribute is not None


def _like(first: np.ndarray, part: Any) -> np.ndarray:
    array = np.asarray(part)
    if array.shape != first.shape:
        raise ValueError(f"the first had shape {first.shape}")
    return array.copy() if array.dtype == first.dtype else (array != 0).astype(first.dtype)
