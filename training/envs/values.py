"""What an env returns, put in the form that its spaces promise or else refused by name."""

import operator
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import VectorEnv, VectorWrapper

from ...memory.checks import MAX_REWARD
from ...memory.nest import Nest, leaves, map_leaves
from ...wrappers.spaces import bounds, map_space
from ..errors import EnvError, EnvWarning

WATCHED_OBSERVATIONS = 50
NUMBERS = (float, int, np.number, np.bool_)


def short(value: Any) -> str:
    """Return a value or a space, on one line of a message."""
    return " ".join(str(value).split())[:200]


class Observations:
    """Copies one env's observations into arrays of their space's shapes and dtypes."""

    def __init__(self, space: Space) -> None:
        self._parts = map_space(_Part, space, "obs")
        self._left_to_watch = WATCHED_OBSERVATIONS
        self._earlier: list[tuple[np.ndarray, bytes]] = []

    def read(self, obs: Any) -> Nest:
        """Return a private copy, as an env may go on to overwrite its own array."""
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
    """Return one finite number."""
    number = _single(reward, "the reward")
    if not abs(number) <= MAX_REWARD:
        raise EnvError(f"the reward is NaN, infinite or huge: {number}. A reward must be finite")
    return float(number)


def read_flag(flag: Any, name: str) -> bool:
    """Return `terminated` or `truncated`. None counts as False, as it does in an `if`."""
    return bool(flag if flag is None or isinstance(flag, NUMBERS) else _single(flag, name))


def _single(value: Any, name: str) -> float:
    try:
        if isinstance(value, str):
            raise TypeError
        return float(value if isinstance(value, NUMBERS) else np.asarray(value).item())
    except (ValueError, TypeError, RuntimeError, OverflowError):
        raise EnvError(f"{name} is {short(repr(value))}, which is not a single number") from None


FEW_VALUES = 64  # Python compares this many in less time than NumPy takes to start.
IGNORED_SEED = (
    "The env ignores its seed, or keeps state across a seeded reset: the same seed gave another "
    "episode. So runs cannot be repeated or resumed exactly. Call super().reset(seed=seed), draw "
    "from self.np_random, and clear all state in reset."
)


class Watched(VectorWrapper):
    """Refuses NaN and impossible discrete values, and warns of other values out of bounds."""

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        limits = partial(_Limits, copies=env.num_envs)
        self._limits = leaves(map_space(limits, env.single_observation_space, "obs"))
        self._first_reset: tuple[Any, list[bytes]] | None = None
        self._resets = 0

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Reset the copies, and check what they show.

        A run's first two resets have the same seeds, which shows whether the env obeys them.
        """
        obs, info = self.env.reset(seed=seed, options=options)
        self._check(obs, "reset")
        self._resets += 1
        if self._resets <= 2:
            self._compare_with_first(seed, [leaf.tobytes() for leaf in leaves(obs)])
        return obs, info

    def _compare_with_first(self, seed: Any, shown: list[bytes]) -> None:
        first_seed, first_shown = self._first_reset = self._first_reset or (seed, shown)
        is_normalized = self.env.unwrapped.call("call_normalizers", "statistics")[0]  # type: ignore[attr-defined]
        if seed == first_seed and shown != first_shown and not is_normalized:
            warnings.warn(IGNORED_SEED, EnvWarning, stacklevel=1)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step every copy, and check what it shows."""
        result = self.env.step(actions)
        self._check(result[0], "step")
        return result

    def _check(self, obs: Nest, call: str) -> None:
        parts = [obs] if type(obs) is np.ndarray else leaves(obs)
        for limits, batch in zip(self._limits, parts, strict=True):
            limits.check(batch, call)


class _Limits:
    """The bounds of one array of an observation."""

    def __init__(self, space: Any, name: str, copies: int) -> None:
        self._space = space
        self._batch_shape = (copies, *space.shape)
        self._name = name
        dtype = space.dtype
        if dtype.kind == "b":
            self._widest: Any = (False, True)
        else:
            kind: Any = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
            self._widest = (kind.min, kind.max)
        low, high = (np.clip(bound, *self._widest) for bound in bounds(space))
        self._set(low, high)

    def _set(self, low: Any, high: Any) -> None:
        # NumPy compares arrays of one shape much faster than it broadcasts.
        self._low = np.full(self._batch_shape, low, self._space.dtype)
        self._high = np.full(self._batch_shape, high, self._space.dtype)
        self._as_lists = None
        if self._low.size <= FEW_VALUES:
            self._as_lists = self._low.ravel().tolist(), self._high.ravel().tolist()
        is_widest = np.all(low == self._widest[0]) and np.all(high == self._widest[1])
        self._always_holds = is_widest and self._space.dtype.kind != "f"

    def check(self, batch: np.ndarray, call: str) -> None:
        if self._always_holds:
            return
        if self._as_lists:
            low, high = self._as_lists
            values = batch.ravel().tolist()
            if all(map(operator.le, low, values)) and all(map(operator.le, values, high)):
                return
        inside = (batch >= self._low) & (batch <= self._high)  # NaN is not.
        if np.count_nonzero(inside) == inside.size:
            return
        start = f"in the env's {call}: {self._name} holds"
        if not np.isfinite(batch).all():
            raise EnvError(f"{start} NaN or infinity, which would make the loss NaN. Fix the env.")
        fault = f"{start} {batch[~inside][0]}, which is outside its space, {short(self._space)}."
        if isinstance(self._space, spaces.Discrete | spaces.MultiDiscrete):
            raise EnvError(f"{fault} Fix the env, or widen the space.")
        warnings.warn(f"{fault} Widen the space, or clip the values.", EnvWarning, stacklevel=1)
        self._set(*self._widest)  # Once is enough.
