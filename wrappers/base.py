"""What the capture wrappers for one env and for a vector of envs have in common."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

from ..memory import ReplayMemory, inside
from ..memory.guard import NestedCallError
from ..memory.nest import Nest

NEEDS_A_RESET = (
    "no episode is under way: the env has not been reset, its episode has ended, or its last call "
    "was interrupted. Call env.reset() before step."
)
NESTED = (
    "one call has interrupted a step or a reset of the same env. In a signal handler, set a flag "
    "or raise SystemExit, and use the env after that."
)
# Takes what the env returned, and whether its rows are stored already. Returns what to pass on.
Finish = Callable[[Any, bool], Any]


class BaseCapture:
    """Calls the env so that an interruption cannot leave a step half remembered.

    Once the env has returned, its step is stored and noted even if Ctrl-C comes meanwhile. If the
    env's own call is interrupted, nothing is stored, and the next step asks for a reset.
    """

    memory: ReplayMemory
    _streams: list[object]
    _obs: Nest = None  # What the agent acts on next, or None if a reset must come first.
    _is_in_a_call = False

    def _call_env(self, before: Nest, call: Callable[[], Any], finish: Finish) -> Any:
        """`before` is the `_obs` that the caller read. `finish` must set `_obs` after it stores."""
        first_key = inside.next_key(self.memory)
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
        keys = [inside.last_key(self.memory, stream) for stream in self._streams]
        return self._obs is not None or max(keys) >= first_key

    def _end_episodes(self) -> None:
        """Let the memory forget the streams of an env that is closing."""
        # This only tidies up, so it must not stop a signal handler from closing the env.
        with contextlib.suppress(NestedCallError):
            inside.end_episodes(self.memory, self._streams)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A deep copy of a wrapper writes to the same memory, as streams of its own."""
        memo.setdefault(id(self.memory), self.memory)
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin
