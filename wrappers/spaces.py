"""Checking values against a space, and copying them into arrays of its dtype."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ..memory import checks
from ..memory.nest import Nest

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def map_space(function: Callable[[Any, str], Any], space: Space, name: str) -> Nest:
    """Return a nest like the values of `space`, holding `function(leaf space, its path)`."""
    if isinstance(space, spaces.Dict):
        return {key: map_space(function, part, f"{name}[{key!r}]") for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map_space(function, part, f"{name}[{i}]") for i, part in enumerate(space))
    if not isinstance(space, ARRAY_SPACES):
        raise TypeError(
            f"{name} has a {type(space).__name__} space, which has no fixed shape. Drop it with "
            "FilterObservation, or encode it as a Box with TransformObservation."
        )
    return function(space, name)


def bounds(space: Any) -> tuple[Any, Any]:
    """Return the lowest and the highest values of a space that holds arrays."""
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.MultiBinary):
        return 0, 1
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return space.start, space.start + (sizes - 1)


class SpaceReader:
    """Makes a private copy of a value, as arrays with the shapes and dtypes of its space."""

    def __init__(self, space: Space, name: str, batch: tuple[int, ...] = ()) -> None:
        self._batch, self._arguments = batch, (space, name, batch)
        self.converted = False  # Whether an array has ever come in another dtype.
        self.read = _reader_of(map_space(self._leaf_reader, space, name), name)

    def __reduce__(self) -> tuple[Any, ...]:
        """Rebuild a copy from the arguments, since it needs functions of its own."""
        return type(self), self._arguments

    def _leaf_reader(self, space: Any, name: str) -> Callable[[Any], Any]:
        shape, dtype = self._batch + space.shape, np.dtype(space.dtype.name)

        def read(value: Any) -> np.ndarray:
            if type(value) is np.ndarray and value.dtype is dtype and value.shape == shape:
                return value.copy()
            array = _convert(value, name, shape, dtype)
            self.converted |= (
                isinstance(value, np.ndarray | float) and np.result_type(value) != dtype
            )
            return array

        return read


class ActionReader(SpaceReader):
    """A `SpaceReader` that refuses NaN and discrete actions out of range, which hang some envs."""

    def _leaf_reader(self, space: Any, name: str) -> Callable[[Any], Any]:
        copy, (low, high) = super()._leaf_reader(space, name), bounds(space)
        is_box, is_scalar = isinstance(space, spaces.Box), isinstance(space, spaces.Discrete)
        legal, dtype = range(low, high + 1) if is_scalar else range(0), space.dtype
        plain = (int, np.int64) if is_scalar and not self._batch else ()

        def read(value: Any) -> np.ndarray:
            if type(value) in plain and int(value) in legal:
                return np.array(value, dtype)
            action = copy(value)
            if is_box:  # Many envs clip for themselves, so values past the bounds pass.
                valid = np.isfinite(action).all()
            elif is_scalar and self._batch:
                valid = all(a in legal for a in action.tolist())
            else:
                valid = ((low <= action) & (action <= high)).all()
            if not valid:
                raise ValueError(f"{name} {value} is outside the action space, {space}")
            return action

        return read


def _convert(value: Any, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    array = checks.as_array(value, name)
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, but its space says {shape}. Fix either.")
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
    if not (dtype.kind == array.dtype.kind == "f" or np.array_equal(cast, array)):
        raise TypeError(f"{name} holds {array.dtype}, but its space says {dtype}. Fix either.")
    return cast


def _reader_of(readers: Nest, name: str) -> Callable[[Any], Nest]:
    """Combine a nest of readers into one function."""
    if callable(readers):
        return readers
    is_dict = isinstance(readers, dict)
    keys = list(readers) if is_dict else range(len(readers))
    parts = {key: _reader_of(readers[key], f"{name}[{key!r}]") for key in keys}

    def read(value: Any) -> Nest:
        if is_dict and isinstance(value, Mapping) and value.keys() == parts.keys():
            return {key: part(value[key]) for key, part in parts.items()}
        if not is_dict and isinstance(value, tuple | list | np.ndarray) and len(value) == len(keys):
            return tuple(part(value[i]) for i, part in parts.items())
        wanted = f"a dict with keys {keys}" if is_dict else f"a tuple of {len(keys)}"
        found = f"keys {list(value)}" if isinstance(value, Mapping) else f"{value!r:.80}"
        raise ValueError(f"{name} must be {wanted}, as its space says, but has {found}")

    return read
