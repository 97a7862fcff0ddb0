"""How a transition lies in bytes: observations as frames, and the rest as a row's payload."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from . import checks
from .fields import Field, Leaf, Shape, from_json, template_of, to_json
from .nest import Nest, rebuild

USUAL_STACK = 16
ID_BYTES = 8  # What a row spends on naming a frame. A smaller one is not worth cutting out.
FIELD_NAMES = ("obs", "action", "extras", "next_extras")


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
        """The size of each."""
        return self.leaf.nbytes // self.frames

    def view(self, table: np.ndarray) -> np.ndarray:
        """Rows of bytes, frame after frame, seen as a batch of this leaf."""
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
        """From a first obs, action, extras and next_extras. `stack` is 0 unless we stack."""
        templates = [template_of(*pair, batch) for pair in zip(parts, FIELD_NAMES, strict=True)]
        obs = Field("obs", templates[0], exact_dtype=True)
        if stack:
            templates[0] = obs.reshaped(lambda shape: (stack, *shape)).template
            return cls(templates, [0] * len(obs.leaves))
        first = (0,) * len(batch)
        pairs = zip(obs.arrays(parts[0], batch), obs.arrays(next_obs, batch), strict=True)
        return cls(templates, [stack_axis(now[first], then[first]) for now, then in pairs])

    def with_stacks_of(self, depth: int) -> "Layout":
        """This layout, for observations that are known to be stacks of `depth` frames."""

        def is_stack(leaf: Leaf) -> bool:
            return leaf.shape[:1] == (depth,) and leaf.nbytes > ID_BYTES * depth

        templates = [getattr(self, name).template for name in FIELD_NAMES]
        return Layout(templates, [0 if is_stack(cut.leaf) else cut.axis for cut in self.cuts])

    def payload_arrays(
        self, action: Nest, extras: Nest, next_extras: Nest, batch: Shape
    ) -> list[np.ndarray]:
        """The checked leaves of all that a step holds beside its observations."""
        arrays = self.action.arrays(action, batch)
        if extras or next_extras or len(arrays) < len(self.payload):
            arrays += self.extras.arrays(extras, batch)
            arrays += self.next_extras.arrays(next_extras, batch)
        return arrays

    def obs_views(self, table: np.ndarray) -> list[np.ndarray]:
        """A table of bytes, seen as the leaves of observations."""
        return _views(table, self.cuts)

    def payload_views(self, table: np.ndarray) -> list[np.ndarray]:
        """A table of bytes, seen as the leaves of actions and extras."""
        return _views(table, [Cut(leaf, None) for leaf in self.payload])

    def to_json(self) -> dict[str, Any]:
        """The layout as plain data, for a file's header."""
        fields = {name: to_json(getattr(self, name).template) for name in FIELD_NAMES}
        return fields | {"axes": [cut.axis for cut in self.cuts]}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Layout":
        """The inverse of `to_json`."""
        layout = cls([from_json(data[name], name) for name in FIELD_NAMES], data["axes"])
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
    """Whether the second is the first moved on by a frame, which may be several planes."""
    shifts = [s for s in range(1, len(stack) // 2 + 1) if len(stack) % s == 0]
    return any(stack[s:].tobytes() == next_stack[:-s].tobytes() for s in shifts)
