"""One run of a sweep: started, or resumed with the settings that the sweep has now."""

import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

from ...configs import load
from ..errors import FolderLost, Locked, describe
from ..settings import FREE_ON_RESUME
from ..system import StopRequests
from . import sweep_folder
from .sweep_folder import planned, write_error

STOPPED = 75  # The exit code of a worker that a signal stopped: EX_TEMPFAIL, or "try again".
SECONDS_TO_SAVE = 120
SECONDS_TO_WAIT_FOR_LOCK = SECONDS_TO_SAVE + 30


def attempt(root: Path, name: str) -> None:
    """Train a planned run, and record the cause if it fails.

    A stop by a signal is no failure. It passes through as a KeyboardInterrupt, after a checkpoint.
    """
    try:
        _train_when_unlocked(root, name)
    except FolderLost:  # The sweep's folder may be another sweep's by now.
        traceback.print_exc()
    except Exception as error:
        traceback.print_exc()
        write_error(root, name, describe(error))
    except SystemExit as error:
        write_error(root, name, f"sys.exit ended the run before it was done: {describe(error)}")


def _train_when_unlocked(root: Path, name: str) -> None:
    """Train once the run's folder is free.

    The worker of a killed sweep or a lost node holds the run's lock until it has saved.
    """
    give_up = time.monotonic() + SECONDS_TO_WAIT_FOR_LOCK
    while True:
        try:
            return _train(root, name)
        except Locked:
            if time.monotonic() >= give_up:
                raise
        time.sleep(0.5)


def _train(root: Path, name: str) -> None:
    from ..trainer import train  # The sweep's own process imports this module, and needs no torch.

    path = planned(root, name, "toml")
    config = load(path, out=root / name)
    changeable = {
        key: getattr(config, key) for key in FREE_ON_RESUME if key not in config.automatic
    }
    named = sweep_folder.named_sources(config)
    sweep_folder.record_sources(root, name, named)
    train(preset=path, resume=True, quiet=True, **changeable)
    sweep_folder.record_sources(root, name, sweep_folder.imported_sources() | named)


def _stop_with_the_sweep() -> None:
    """Stop this process when the sweep ends.

    Standard input is a pipe from the sweep, which the system closes however the sweep ends.
    """
    pipe = os.dup(0)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)  # An env that reads its input must not wait on that pipe.

    def watch() -> None:
        os.read(pipe, 1)
        if not StopRequests.is_pending:  # A second signal would end it with no checkpoint.
            signal.raise_signal(signal.SIGTERM)
        # A run stops between two steps, so one whose env hangs has to be ended from here.
        time.sleep(SECONDS_TO_SAVE)
        os._exit(STOPPED)

    threading.Thread(target=watch, daemon=True).start()


def main(root: str, name: str) -> int:
    """Be the process of one run. Its files tell the outcome, so a failure exits with 0 too."""
    _stop_with_the_sweep()
    try:
        attempt(Path(root), name)
    except KeyboardInterrupt:
        return STOPPED
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
