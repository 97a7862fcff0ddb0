"""Stopping between steps, after Ctrl-C or SIGTERM."""

from ..process import StopRequests
from ..run import Run
from .base import Callback


class Signals(Callback):
    """Raises `Stopped`, so it comes after every callback whose step must be whole."""

    def __init__(self, requests: StopRequests) -> None:
        self._requests = requests

    def on_step(self, run: Run) -> None:
        if run.callback_error is None:
            self._requests.check()
