"""What the capture wrappers share: hooks, columns from `info`, frame stacks and safe calls."""

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import batch_space

from ..memory import ReplayMemory, checks
from ..memory.guard import NestedCallError
from ..memory.insertion import first_stack, next_stack
from ..memory.nest import Nest, map_leaves
from .spaces import SpaceReader, bounds, map_space

Info = dict[str, Any]
NEEDS_A_RESET = (
    "no episode is under way: the env has not been reset, its episode has ended, or its last call "
    "was interrupted. Call env.reset() before step."
)
NESTED = (
    "one call has interrupted a step or a reset of the same env. In a signal handler, set a flag "
    "or raise SystemExit, and use the env after that."
)
# Takes what the env returned, and whether its rows are stored already. Returns what to pass on.
Finish = Callable[[tuple, bool], tuple]


class Step(NamedTuple):
    """What the `hook` of `capture` is given and returns.

    For a vector env, each value has the shape (envs,).

    Attributes:
        reward: The reward to store.
        terminated: Whether to store the step as its episode's end by the env's rules.
        truncated: Whether to store it as cut off.
        info: The step's `info`.
        previous_info: The `info` that came with the observation that was acted on.

    Examples:
        >>> def clip(step):
        ...     return step._replace(reward=max(-1, min(step.reward, 1)))
        >>> clip(Step(5.0, False, False, {}, {})).reward
        1
    """

    reward: Any
    terminated: Any
    truncated: Any
    info: Info
    previous_info: Info


Hook = Callable[[Step], Step]


class Recording:
    """The hook and the keys that `capture` was given."""

    def __init__(
        self, hook: Hook | None, info_keys: Sequence[str] = (), state_keys: Sequence[str] = ()
    ) -> None:
        if hook is not None and not callable(hook):
            raise TypeError(f"hook must be a function from a Step to a Step, not {hook!r}")
        self.hook = hook
        self.info_keys = _keys(info_keys)
        self.state_keys = _keys(state_keys)
        if both := set(self.info_keys) & set(self.state_keys):
            raise ValueError(f"{sorted(both)} cannot be in both info_keys and state_keys")
        self.has_columns = bool(self.info_keys or self.state_keys)
        self.reads_info = self.has_columns or hook is not None

    def read_extras(self, extras: Info, batch: tuple[int, ...]) -> Info:
        """Copy the columns that a caller gave with an action, with `batch` as leading axes."""
        if not isinstance(extras, Mapping):
            raise TypeError(f"extras must be a dict of columns, not a {type(extras).__name__}")
        if taken := sorted(extras.keys() & {*self.info_keys, *self.state_keys}):
            raise ValueError(f"{taken} already come from the env's info. Rename them in extras.")

        def read(name: str, value: Any) -> np.ndarray:
            array = np.array(checks.as_array(value, f"extras[{name!r}]"))
            if array.shape[: len(batch)] != batch:
                raise ValueError(
                    f"extras[{name!r}] has shape {array.shape}. Give it a leading axis with an "
                    f"entry for each of {batch[0]} envs."
                )
            return array

        return {name: map_leaves(partial(read, name), value) for name, value in extras.items()}

    def stored(self, step: Step, real: np.ndarray | None = None) -> tuple[Step, Info, Info]:
        """Return the step to store, its extras and next_extras. `real` marks a vector's steps."""
        extras = {key: _column(step.info, key, real) for key in self.info_keys}
        extras |= {key: _column(step.previous_info, key, real) for key in self.state_keys}
        next_extras = {key: _column(step.info, key, real) for key in self.state_keys}
        if self.hook:
            # A hook that works in place must not change what the caller gets.
            step = self.hook(Step._make([*map(snapshot, step[:3]), *step[3:]]))
            if not isinstance(step, Step):
                raise TypeError(f"a hook must return a Step, not {step!r}. Use step._replace(...).")
            if real is not None:  # One value may stand for all envs.
                outcome = [checks.per_step("a hook's value", part, real.shape) for part in step[:3]]
                step = Step._make([*outcome, *step[3:]])
        return step, extras, next_extras


def _keys(keys: Sequence[str]) -> tuple[str, ...]:
    return (keys,) if isinstance(keys, str) else tuple(keys)


def _column(info: Info, key: str, real: np.ndarray | None) -> Nest:
    if key not in info or (real is not None and not np.all(info.get(f"_{key}", True) | ~real)):
        raise ValueError(
            f"info has no {key!r} on this step. An env must give each of info_keys on every step, "
            "and each of state_keys on every reset too."
        )
    value = info[key]
    if real is None:
        return value
    if isinstance(value, dict):
        return {k: _column(value, k, real) for k in value if k[1:] not in value or k[0] != "_"}
    if value.dtype == object:  # A vector env leaves lists and tuples unbatched.
        return map_leaves(lambda *parts: np.stack(parts), *value[real])
    return value[real]


def snapshot(value: Any) -> Any:
    """Copy the arrays and containers in `value`, which an env may go on to overwrite."""
    if isinstance(value, dict):
        return {key: snapshot(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(snapshot, value))
    return value.copy() if isinstance(value, np.ndarray) else value


def merge_info(old: Any, new: Any, rows: np.ndarray) -> Any:
    """Merge a vector env's infos: from `new` for the envs in `rows`, and `old` for the rest."""
    if isinstance(new, list):  # DictInfoToList gives a dict for each env.
        return [new[i] if is_new else old[i] for i, is_new in enumerate(rows)]
    merged = old | new
    for key in merged:
        was: Any = old.get(key)
        now: Any = new.get(key)
        if isinstance(was, dict) and isinstance(now, dict):
            merged[key] = merge_info(was, now, rows)
        elif _per_env(was, rows) and _per_env(now, rows) and was.shape == now.shape:
            merged[key] = np.where(rows, now.T, was.T).T
        elif now is None and _per_env(was, rows) and key[:1] == "_" and key[1:] in old:
            merged[key] = was & ~rows
    return merged


def _per_env(value: object, rows: np.ndarray) -> bool:
    return isinstance(value, np.ndarray) and value.shape[:1] == rows.shape


class Stacker:
    """Stacks an env's frames. With no `depth`, an observation is its own stack.

    `axis` is where the frames go: 0 for one env, and 1 for a vector env.
    """

    def __init__(self, space: Space, depth: int | None, padding: str, axis: int) -> None:
        self.depth = depth
        self._axis = axis
        self.frame_space = space
        self.space = batch_space(space, depth) if depth else space
        self.zeros = map_space(_nearest_zero, space, "obs") if padding == "zero" else None

    def start(self, frame: Nest) -> Nest:
        """Return the stack that begins an episode with `frame`."""
        if not (depth := self.depth):
            return frame
        pads = frame if self.zeros is None else self.zeros
        return map_leaves(lambda new, pad: first_stack(new, depth, pad, self._axis), frame, pads)

    def push(self, stack: Nest, frame: Nest) -> Nest:
        """Return a new stack, with `frame` as its newest frame."""
        if not self.depth:
            return frame
        return map_leaves(lambda old, new: next_stack(old, new, self._axis), stack, frame)


def _nearest_zero(space: Any, name: str) -> np.ndarray:
    return np.clip(np.zeros(space.shape, space.dtype), *bounds(space)).astype(space.dtype)


def where(rows: np.ndarray, chosen: Nest, others: Nest) -> Nest:
    """Return a batch with the `rows` of `chosen`, and the rest of `others`."""

    def pick(new: np.ndarray, old: np.ndarray) -> np.ndarray:
        mixed = old.copy()
        mixed[rows] = new[rows]
        return mixed

    return map_leaves(pick, chosen, others)


def for_caller(obs: Nest) -> Nest:
    """Copy `obs`, so that the caller may change it without changing what we store."""
    return map_leaves(lambda leaf: leaf.copy() if leaf.ndim else leaf[()], obs)


class BaseCapture:
    """Calls the env so that an interruption cannot leave a step half remembered.

    Once the env has returned, its step is stored and noted even if Ctrl-C comes meanwhile. If the
    env's own call is interrupted, nothing is stored, and the next step asks for a reset.
    """

    memory: ReplayMemory
    _streams: list[object]
    _frames: SpaceReader
    _stacker: Stacker
    _obs: Nest = None  # What the agent acts on next, or None if a reset must come first.
    _is_in_a_call = False

    def _call_env(self, before: Nest, call: Callable[[], tuple], finish: Finish) -> tuple:
        """Run `call` on the env and `finish` on its answer, and return what `finish` gives.

        `before` is the `_obs` that the caller read. `finish` must set `_obs` after it stores.
        """
        first_key = self.memory.rows.next_key
        if self._is_in_a_call:
            raise NestedCallError(NESTED)
        answer = None
        try:
            self._is_in_a_call = True
            if self._obs is not before:  # A signal handler has moved the env since it was read.
                raise NestedCallError(NESTED)
            self._obs = None  # If the env raises, nobody knows what state it is in.
            answer = call()
            result = finish(answer, False)
            self._is_in_a_call = False  # Here too, as `finally` itself can be interrupted.
            return result
        except (KeyboardInterrupt, SystemExit):
            if answer is not None:
                finish(answer, self._has_stored_since(first_key))
            raise
        finally:
            self._is_in_a_call = False

    def _has_stored_since(self, first_key: int) -> bool:
        keys = [self.memory.last_key(stream) for stream in self._streams]
        return self._obs is not None or max(keys) >= first_key

    def _shown(self, obs: Nest) -> Nest:
        """Return the env's own `obs`, or a copy of ours if that is stacked or converted."""
        return for_caller(self._obs) if self._stacker.depth or self._frames.converted else obs

    def close(self, **kwargs: Any) -> None:
        """Close the env. The memory keeps its rows, and forgets the env's streams."""
        # This only tidies up, so it must not stop a signal handler from closing the env.
        with contextlib.suppress(NestedCallError):
            self.memory.end_episodes(self._streams)
        super().close(**kwargs)  # type: ignore[misc]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy the wrapper but not its memory, to which the copy writes as streams of its own."""
        memo.setdefault(id(self.memory), self.memory)
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin
