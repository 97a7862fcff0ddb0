"""The nesting, shapes and dtypes of one argument of `add`, fixed by the first transition."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from . import checks
from .nest import Nest, leaves, map_leaves, rebuild

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Leaf:
    """One array in a nest. `name` is its path, for error messages."""

    name: str
    shape: Shape
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        """The size of one step's array."""
        return math.prod(self.shape) * self.dtype.itemsize

    def check(self, value: Any, batch: Shape, exact_dtype: bool) -> np.ndarray:
        """The value as an array, or an error if its shape or dtype does not fit."""
        array = value if type(value) is np.ndarray else checks.as_array(value, self.name)
        if array.shape != batch + self.shape:
            raise ValueError(
                f"{self.name} has shape {array.shape}, but this memory expects "
                f"{batch + self.shape}. Shapes are fixed by the first transition: reshape or pad."
            )
        if array.dtype == self.dtype:
            return array
        is_python = not hasattr(value, "dtype")
        if (is_python or not exact_dtype) and array.dtype.kind in "biuf":
            with np.errstate(all="ignore"):
                cast = array.astype(self.dtype)
            # A Python float has no width of its own, so rounding it to ours loses nothing meant.
            rounded = (
                is_python and self.dtype.kind == array.dtype.kind == "f" and np.isfinite(cast).all()
            )
            if rounded or np.array_equal(cast, array, equal_nan=True):
                return cast
        raise TypeError(
            f"{self.name} has dtype {array.dtype}, but this memory holds {self.dtype}. Dtypes "
            "are fixed by the first transition: convert it yourself, or start with a wider one."
        )


class Field:
    """A nest of `Leaf`. With `exact_dtype`, an array of another dtype is never converted."""

    def __init__(self, name: str, template: Nest, exact_dtype: bool = False) -> None:
        self.name, self.template, self.exact_dtype = name, template, exact_dtype
        self.leaves: list[Leaf] = leaves(template)
        self._is_leaf = isinstance(template, Leaf)
        self._is_flat = isinstance(template, dict) and list(template.values()) == self.leaves

    def arrays(self, value: Nest, batch: Shape = ()) -> list[np.ndarray]:
        """The leaves of `value`, checked against this field, with `batch` axes in front."""
        if self._is_leaf and type(value) is np.ndarray:
            leaf = self.template
            is_right = value.dtype is leaf.dtype and value.shape == batch + leaf.shape
            return [value if is_right else leaf.check(value, batch, self.exact_dtype)]
        found: list[Any] = []
        _flatten_like(self.template, value, self.name, found)
        pairs = zip(self.leaves, found, strict=True)
        return [leaf.check(part, batch, self.exact_dtype) for leaf, part in pairs]

    def build(self, arrays: list[np.ndarray]) -> Nest:
        """Put these leaves back into the field's dicts and tuples."""
        if self._is_leaf:
            return arrays[0]
        if self._is_flat:
            return dict(zip(self.template, arrays, strict=True))
        return rebuild(self.template, arrays)

    def reshaped(self, change: Any) -> "Field":
        """The same field, with `change` applied to the shape of each leaf."""
        template = map_leaves(lambda leaf: replace(leaf, shape=change(leaf.shape)), self.template)
        return Field(self.name, template, self.exact_dtype)


def template_of(value: Nest, name: str, batch: Shape = (), depth: int = 0) -> Nest:
    """`value` with a `Leaf` in place of each array, less the `batch` axes."""
    if depth > checks.MAX_NESTING:
        raise ValueError(f"{name} is nested more than {checks.MAX_NESTING} deep. Flatten it.")
    if isinstance(value, Mapping):
        if not all(isinstance(key, str | int) for key in value):
            raise TypeError(f"the keys of {name} must be strings or ints, not {list(value)}")
        return {k: template_of(v, f"{name}[{k!r}]", batch, depth + 1) for k, v in value.items()}
    if isinstance(value, tuple):
        return tuple(template_of(v, f"{name}[{i}]", batch, depth + 1) for i, v in enumerate(value))
    if value is None:
        return None
    array = checks.as_array(value, name)
    return Leaf(name, array.shape[len(batch) :], np.dtype(array.dtype.name))


def _flatten_like(template: Nest, value: Nest, name: str, found: list[Any]) -> None:
    if isinstance(template, Leaf):
        matches = value is not None and not isinstance(value, dict)
        found.append(value)
    elif isinstance(template, dict):
        matches = isinstance(value, Mapping) and value.keys() == template.keys()
        for key in template if matches else ():
            _flatten_like(template[key], value[key], f"{name}[{key!r}]", found)
    elif isinstance(template, tuple):
        matches = isinstance(value, tuple | list) and len(value) == len(template)
        for i in range(len(template)) if matches else ():
            _flatten_like(template[i], value[i], f"{name}[{i}]", found)
    else:
        matches = value is None
    if not matches:
        raise ValueError(
            f"{name} is {_describe(value)}, but this memory expects {_describe(template)}. "
            "Every transition must have the same parts as the first."
        )


def _describe(nest: Nest) -> str:
    if isinstance(nest, Mapping):
        return f"a dict with keys {list(nest)}" if nest else "empty"
    if isinstance(nest, tuple):
        return f"a tuple of {len(nest)}"
    return "None" if nest is None else "a single array"


def to_json(template: Nest) -> Any:
    """A template as plain data, for a file's header."""
    if isinstance(template, dict):
        return {"dict": [[key, to_json(part)] for key, part in template.items()]}
    if isinstance(template, tuple):
        return {"tuple": [to_json(part) for part in template]}
    return template and {"shape": list(template.shape), "dtype": template.dtype.name}


def from_json(data: Any, name: str) -> Nest:
    """The inverse of `to_json`."""
    return template_of(_example(data), name)


def _example(data: Any) -> Nest:
    """A value of the described form that takes no memory, for `template_of` to check."""
    if data is None:
        return None
    if "dict" in data:
        return {key: _example(part) for key, part in data["dict"]}
    if "tuple" in data:
        return tuple(_example(part) for part in data["tuple"])
    if not data["dtype"].isalnum() or np.dtype(data["dtype"]).name != data["dtype"]:
        raise ValueError(f"{data['dtype']!r} is not the name of a dtype")
    return np.broadcast_to(np.zeros((), data["dtype"]), data["shape"])
