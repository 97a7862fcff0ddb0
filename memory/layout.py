"""The nesting, shapes and dtypes of a transition, and how its observation is cut into frames.

The first transition of a memory fixes them all.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from . import checks
from .nest import Nest, leaves, map_leaves, rebuild

Shape = tuple[int, ...]
USUAL_STACK = 16
ID_BYTES = 8  # What a row spends on naming a frame. A smaller one is not worth cutting out.
FIELD_NAMES = ("obs", "action", "extras", "next_extras")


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
        """Return the value as an array, or raise if its shape or dtype does not fit."""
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
        """Check `value` against this field, with `batch` axes in front, and return its leaves."""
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

    def reshaped(self, change: Callable[[Shape], Shape]) -> "Field":
        """Return the same field, with `change` applied to the shape of each leaf."""
        template = map_leaves(lambda leaf: replace(leaf, shape=change(leaf.shape)), self.template)
        return Field(self.name, template, self.exact_dtype)


def template_of(value: Nest, name: str, batch: Shape = (), depth: int = 0) -> Nest:
    """Return `value` with a `Leaf` in place of each array, less the `batch` axes."""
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


def to_json(template: Nest) -> dict[str, Any] | None:
    """Return a template as plain data, for a file's header."""
    if isinstance(template, dict):
        return {"dict": [[key, to_json(part)] for key, part in template.items()]}
    if isinstance(template, tuple):
        return {"tuple": [to_json(part) for part in template]}
    return template and {"shape": list(template.shape), "dtype": template.dtype.name}


def _example(data: dict[str, Any] | None) -> Nest:
    """Build a value of the described form that takes no memory, for `template_of` to check."""
    if data is None:
        return None
    if "dict" in data:
        return {key: _example(part) for key, part in data["dict"]}
    if "tuple" in data:
        return tuple(_example(part) for part in data["tuple"])
    if not data["dtype"].isalnum() or np.dtype(data["dtype"]).name != data["dtype"]:
        raise ValueError(f"{data['dtype']!r} is not the name of a dtype")
    return np.broadcast_to(np.zeros((), data["dtype"]), data["shape"])


@dataclass(frozen=True)
class Cut:
    """How one leaf of the observation is cut into frames: along `axis`, or not at all."""

    leaf: Leaf
    axis: int | None

    @property
    def frames(self) -> int:
        """How many frames the leaf is cut into."""
        return 1 if self.axis is None else self.leaf.shape[self.axis]

    @property
    def frame_bytes(self) -> int:
        """The size of one frame."""
        return self.leaf.nbytes // self.frames

    def view(self, table: np.ndarray) -> np.ndarray:
        """View rows of bytes, frame after frame, as a batch of this leaf."""
        shape = self.leaf.shape
        if self.axis != -1:
            return table.view(self.leaf.dtype).reshape(len(table), *shape)
        frames_first = table.view(self.leaf.dtype).reshape(len(table), shape[-1], *shape[:-1])
        return np.moveaxis(frames_first, 1, -1)


class Layout:
    """The fields of a transition, and the cut of each leaf of its observation."""

    def __init__(self, templates: list[Nest], axes: list[int | None]) -> None:
        self.obs = Field("obs", templates[0], exact_dtype=True)
        self.action, self.extras, self.next_extras = map(Field, FIELD_NAMES[1:], templates[1:])
        self.cuts = [Cut(leaf, axis) for leaf, axis in zip(self.obs.leaves, axes, strict=True)]
        self.payload = self.action.leaves + self.extras.leaves + self.next_extras.leaves
        self.frames = sum(cut.frames for cut in self.cuts)
        self.obs_bytes = sum(leaf.nbytes for leaf in self.obs.leaves)
        self.payload_bytes = sum(leaf.nbytes for leaf in self.payload)
        if not self.cuts:
            raise ValueError("obs must hold at least one array")

    @cached_property
    def frame(self) -> Field:
        """One frame of `obs`, for a memory that does the stacking."""
        return self.obs.reshaped(lambda shape: shape[1:])

    @cached_property
    def leaf_numbers(self) -> Nest:
        """The nest of `obs`, with the number of each leaf in its place."""
        return rebuild(self.obs.template, range(len(self.cuts)))

    @classmethod
    def infer(cls, parts: tuple[Nest, ...], next_obs: Nest, batch: Shape, stack: int) -> "Layout":
        """Infer a layout from a first obs, action, extras and next_extras.

        `stack` is the depth if the memory does the stacking, and otherwise 0.
        """
        templates = [template_of(*pair, batch) for pair in zip(parts, FIELD_NAMES, strict=True)]
        obs = Field("obs", templates[0], exact_dtype=True)
        if stack:
            templates[0] = obs.reshaped(lambda shape: (stack, *shape)).template
            return cls(templates, [0] * len(obs.leaves))
        first = (0,) * len(batch)
        pairs = zip(obs.arrays(parts[0], batch), obs.arrays(next_obs, batch), strict=True)
        return cls(templates, [stack_axis(now[first], then[first]) for now, then in pairs])

    def with_stacks_of(self, depth: int) -> "Layout":
        """Return this layout for observations that are known to be stacks of `depth` frames."""

        def is_stack(leaf: Leaf) -> bool:
            return leaf.shape[:1] == (depth,) and leaf.nbytes > ID_BYTES * depth

        templates = [getattr(self, name).template for name in FIELD_NAMES]
        return Layout(templates, [0 if is_stack(cut.leaf) else cut.axis for cut in self.cuts])

    def payload_arrays(
        self, action: Nest, extras: Nest, next_extras: Nest, batch: Shape
    ) -> list[np.ndarray]:
        """Return the checked leaves of all that a step holds beside its observations."""
        arrays = self.action.arrays(action, batch)
        if extras or next_extras or len(arrays) < len(self.payload):
            arrays += self.extras.arrays(extras, batch)
            arrays += self.next_extras.arrays(next_extras, batch)
        return arrays

    def obs_views(self, table: np.ndarray) -> list[np.ndarray]:
        """View a table of bytes as the leaves of observations."""
        return _views(table, self.cuts)

    def payload_views(self, table: np.ndarray) -> list[np.ndarray]:
        """View a table of bytes as the leaves of actions and extras."""
        return _views(table, [Cut(leaf, None) for leaf in self.payload])

    def to_json(self) -> dict[str, Any]:
        """Return the layout as plain data, for a file's header."""
        fields = {name: to_json(getattr(self, name).template) for name in FIELD_NAMES}
        return fields | {"axes": [cut.axis for cut in self.cuts]}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Layout":
        """Check and rebuild a layout that `to_json` described."""
        templates = [template_of(_example(data[name]), name) for name in FIELD_NAMES]
        layout = cls(templates, data["axes"])
        for cut in layout.cuts:
            if cut.axis is not None:
                checks.count("a stack's axis", cut.axis, -1, 0)
                checks.count("a stack", cut.frames, 1, checks.MAX_STACK)
        return layout


def _views(table: np.ndarray, cuts: list[Cut]) -> list[np.ndarray]:
    ends = np.cumsum([cut.leaf.nbytes for cut in cuts], dtype=int)
    pairs = zip(cuts, ends, strict=True)
    return [cut.view(table[:, end - cut.leaf.nbytes : end]) for cut, end in pairs]


def stack_axis(obs: np.ndarray, next_obs: np.ndarray) -> int | None:
    """Guess the axis along which `obs` is a stack. A wrong guess costs bytes, never correctness."""
    if obs.ndim < 2 or obs.size == 0:
        return None
    first, last = obs.shape[0], obs.shape[-1]
    worth_cutting = first > 1 and obs.nbytes // first > ID_BYTES
    if worth_cutting and first <= USUAL_STACK:
        if obs.nbytes // first >= 1024 or _slides(obs, next_obs):
            return 0
    elif worth_cutting and first <= checks.MAX_STACK:
        moved = not np.array_equal(obs, next_obs)
        if moved and np.array_equal(obs[1:], next_obs[:-1]):
            return 0
    if 1 < last <= USUAL_STACK and obs.nbytes // last >= 1024 and _slides(obs.T, next_obs.T):
        return -1
    return None


def _slides(stack: np.ndarray, next_stack: np.ndarray) -> bool:
    """Return whether `next_stack` is `stack` moved on by a frame, which may be several planes."""
    shifts = [s for s in range(1, len(stack) // 2 + 1) if len(stack) % s == 0]
    return any(stack[s:].tobytes() == next_stack[:-s].tobytes() for s in shifts)
