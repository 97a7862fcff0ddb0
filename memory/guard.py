"""Locks that make each call to a memory happen wholly or not at all, whatever interrupts it.

Python runs a signal handler between any two steps of a call. The handler may raise, as that of
Ctrl-C does, or call the memory itself. A change is safe from both if it is one assignment or one
compiled call. Any other goes through `Guard.complete`, which sees it through to its end.
"""

import functools
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])


class NestedCallError(RuntimeError):
    """A call that cannot be served, because it has interrupted another call to the same memory."""


class Guard:
    """The lock of one memory, and the change that is under way in it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        # Only the lock itself knows its owner at every instant. threading.Condition asks it too.
        self.is_held_here = cast(Any, self.lock)._is_owned  # noqa: SLF001
        self.unfinished: Callable[[], None] | None = None
        self.is_readable = True
        _guards[id(self)] = self

    def complete(self, change: Callable[[], None], is_readable: bool = False) -> None:
        """Run `change`, which must be safe to run again from its start after stopping anywhere.

        `is_readable` says that what a reader sees changes in a single step.
        """
        self.is_readable = is_readable
        self.unfinished = change
        change()
        self.unfinished = None

    def finish(self) -> None:
        """Complete a change that was interrupted. Pressing Ctrl-C again does not stop this."""
        has_failed = False
        while self.unfinished:
            try:
                self.unfinished()
                self.unfinished = None
            except KeyboardInterrupt:
                continue
            except Exception:
                if has_failed:  # It cannot be done, as when the RAM is full. The rows so far stay.
                    self.unfinished = None
                    raise
                has_failed = True


def reads(method: Method) -> Method:
    """Guard a method that changes no row or priority. A signal handler may call it."""
    return _guarded(method, only_reads=True)


def changes(method: Method) -> Method:
    """Guard a method that cannot run in the middle of another call."""
    return _guarded(method, only_reads=False)


def _guarded(method: Method, only_reads: bool) -> Method:
    @functools.wraps(method)
    def guarded(owner: Any, *arguments: Any, **options: Any) -> Any:
        guard = owner.guard
        if guard.is_held_here():
            _check_nested_call(guard, only_reads)
            return method(owner, *arguments, **options)
        try:
            with guard.lock:
                if guard.unfinished:
                    guard.finish()
                return method(owner, *arguments, **options)
        except BaseException:
            if guard.is_held_here():  # The interruption fell on the edge of the `with` block.
                guard.lock.release()
            if guard.unfinished:  # Any call that gets the lock first finishes it above.
                with guard.lock:
                    guard.finish()
            raise

    return cast(Method, guarded)


def _check_nested_call(guard: Guard, only_reads: bool) -> None:
    if only_reads and (guard.is_readable or not guard.unfinished):
        return
    why = "is half done" if only_reads else "needs the memory to stay as it is"
    raise NestedCallError(
        f"this call has interrupted another call to the same memory, which {why}. In a signal "
        "handler, set a flag or raise SystemExit, and use the memory after that."
    )


# A forked process has only the thread that forked, so a lock that another thread held would stay
# locked for ever, around a half-made change. A fork therefore waits for the calls under way.
_guards: weakref.WeakValueDictionary[int, Guard] = weakref.WeakValueDictionary()
_forking = threading.local()


def _lock_all() -> None:
    _forking.locks = ExitStack()
    for reference in _guards.valuerefs():
        if guard := reference():
            _forking.locks.enter_context(guard.lock)


def _unlock_all() -> None:
    _forking.locks.close()


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(before=_lock_all, after_in_parent=_unlock_all, after_in_child=_unlock_all)


@contextmanager
def signals_held() -> Iterator[None]:
    """Run Python's signal handlers only after the block. This is too slow for a hot path."""
    if threading.current_thread() is not threading.main_thread():
        yield  # Handlers run only in the main thread.
        return
    # The handlers are put back first, and then the signals that came meanwhile are sent again.
    with ExitStack() as arrived, ExitStack() as handlers:
        for number in signal.valid_signals():
            handler = signal.getsignal(number)
            if callable(handler):
                handlers.callback(signal.signal, number, handler)
                signal.signal(number, lambda came, _: arrived.callback(signal.raise_signal, came))
        yield
