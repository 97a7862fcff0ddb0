"""Checking the values of a whole vector's observations at once, which is the cheapest way."""

import operator
import warnings
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv, VectorWrapper

from ...memory.nest import Nest, leaves
from ...wrappers.spaces import bounds, map_space
from ..errors import EnvError, EnvWarning
from .values import short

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
        """A run's first two resets have the same seeds, which shows whether the env obeys them."""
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
        """One step of every copy."""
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
