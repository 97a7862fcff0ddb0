"""What an env returns, put in the form that its spaces promise or else refused by name."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ...memory.checks import MAX_REWARD
from ...memory.nest import Nest, leaves, map_leaves
from ...wrappers.spaces import map_space
from ..errors import EnvError, EnvWarning

WATCHED_OBSERVATIONS = 50
NUMBERS = (float, int, np.number, np.bool_)


def short(value: Any) -> str:
    """A value or a space, on one line of a message."""
    return " ".join(str(value).split())[:200]


class Observations:
    """Copies one env's observations into arrays of their space's shapes and dtypes."""

    def __init__(self, space: Space) -> None:
        self._parts = map_space(_Part, space, "obs")
        self._left_to_watch = WATCHED_OBSERVATIONS
        self._earlier: list[tuple[np.ndarray, bytes]] = []

    def read(self, obs: Any) -> Nest:
        """A private copy, as an env may go on to overwrite its own array."""
        parts = self._parts
        copy = parts.read(obs) if type(parts) is _Part else _read(parts, obs, "obs")
        if self._left_to_watch:
            self._watch_for_reuse(obs)
        return copy

    def _watch_for_reuse(self, obs: Any) -> None:
        self._left_to_watch -= 1
        if any(array.tobytes() != content for array, content in self._earlier):
            self._left_to_watch = 0
            warnings.warn(
                "The env reuses its observation array, so earlier observations change. Relive "
                "copies them, but a wrapper or your own loop may not. Return a copy.",
                EnvWarning,
                stacklevel=1,
            )
        parts = leaves(map_leaves(lambda _, part: [part], self._parts, obs))
        self._earlier = [(part, part.tobytes()) for (part,) in parts if type(part) is np.ndarray]


def _read(parts: Nest, value: Any, name: str) -> Nest:
    if type(parts) is _Part:
        return parts.read(value)
    if isinstance(parts, dict):
        if not (isinstance(value, Mapping) and value.keys() >= parts.keys()):
            found = f"keys {list(value)}" if isinstance(value, Mapping) else short(value)
            raise EnvError(f"{name} has {found}, but its space is a Dict of {list(parts)}")
        return {key: _read(part, value[key], f"{name}[{key!r}]") for key, part in parts.items()}
    if not (isinstance(value, tuple | list | np.ndarray) and len(value) == len(parts)):
        raise EnvError(f"{name} is {short(value)}, but its space is a Tuple of {len(parts)}")
    return tuple(_read(part, value[i], f"{name}[{i}]") for i, part in enumerate(parts))


class _Part:
    """One array of an observation."""

    def __init__(self, space: Any, name: str) -> None:
        self._space = space
        self._name = name
        self._shape = space.shape
        self._dtype = np.dtype(space.dtype)
        self._has_warned = False

    def read(self, value: Any) -> np.ndarray:
        if type(value) is np.ndarray and value.dtype is self._dtype and value.shape == self._shape:
            return value.copy()
        array = self._shaped(value)
        if array.dtype == self._dtype:
            return array.copy()
        with np.errstate(all="ignore"):
            cast = array.astype(self._dtype)
        if self._dtype.kind != "f" and not np.array_equal(cast, array):
            raise self._misfit(f"holds {array[cast != array][0]}, which is no {self._dtype}")
        if isinstance(value, np.ndarray) and not np.can_cast(array.dtype, self._dtype):
            self._warn_of_dtype(array.dtype)
        return cast

    def _shaped(self, value: Any) -> np.ndarray:
        try:
            array = np.asarray(value)
        except (ValueError, TypeError, RuntimeError):
            array = np.asarray(None)
        if array.dtype.kind not in "biuf":
            raise self._misfit(f"is {short(repr(value))}, which is not an array of numbers")
        if array.shape == self._shape:
            return array
        if array.size == 1 == np.prod(self._shape):  # A bare number for shape (1,), or the reverse.
            return array.reshape(self._shape)
        raise self._misfit(f"has shape {array.shape} and not {self._shape}")

    def _misfit(self, what: str) -> EnvError:
        return EnvError(f"{self._name} {what}. Its space is {short(self._space)}")

    def _warn_of_dtype(self, dtype: np.dtype) -> None:
        if not self._has_warned and not isinstance(self._space, spaces.Discrete):
            self._has_warned = True
            warnings.warn(
                f"{self._name} has dtype {dtype}, but its space says {self._dtype}, so it is "
                "converted. Make the two agree.",
                EnvWarning,
                stacklevel=1,
            )


def read_reward(reward: Any) -> float:
    """One finite number."""
    number = _single(reward, "the reward")
    if not abs(number) <= MAX_REWARD:
        raise EnvError(f"the reward is NaN, infinite or huge: {number}. A reward must be finite")
    return float(number)


def read_flag(flag: Any, name: str) -> bool:
    """`terminated` or `truncated`. None counts as False, as it does in an `if`."""
    return bool(flag if flag is None or isinstance(flag, NUMBERS) else _single(flag, name))


def _single(value: Any, name: str) -> float:
    try:
        if isinstance(value, str):
            raise TypeError
        return float(value if isinstance(value, NUMBERS) else np.asarray(value).item())
    except (ValueError, TypeError, RuntimeError, OverflowError):
        raise EnvError(f"{name} is {short(repr(value))}, which is not a single number") from None
