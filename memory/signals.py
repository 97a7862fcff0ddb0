"""Holding signals back during work that must not be cut short."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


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
