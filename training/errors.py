"""What a run raises, and how an error from a user's code is put in one line."""

import sysconfig
import traceback
from pathlib import Path

_LIBRARIES = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), "<")
_OURS = tuple(
    str(Path(__file__).parent.with_name(name))
    for name in ("agents", "configs", "memory", "training", "wrappers")
)


class RunError(RuntimeError):
    """A run cannot start or go on. The message names the cause and the fix.

    Examples:
        >>> from relive.training import train
        >>> train(resume=True)
        Traceback (most recent call last):
        relive.training.errors.RunError: resume=True needs out, the folder of the run
    """


class Locked(RunError):
    """Another process holds the folder."""


class FolderLost(RunError):
    """The folder that was being written to has been removed, moved or replaced."""


class EnvError(RunError):
    """The user's env raised, or returned something that cannot be learned from."""


class EnvWarning(UserWarning):
    """A fault of the user's env that a run can live with. `relive check` reports each one."""


class Stopped(KeyboardInterrupt):
    """Ctrl-C or SIGTERM ended the run, after a checkpoint."""

    def __init__(self, signal_number: int, message: str = "") -> None:
        super().__init__(message)
        self.signal_number = signal_number


class Aborted(Stopped):
    """A second signal ended the run in the middle of a step, with no new checkpoint."""


def is_users(file: str) -> bool:
    """Return whether a file is the user's own code, and not a library's or Relive's."""
    return not (file.startswith(_LIBRARIES + _OURS) or "site-packages" in Path(file).parts)


def describe(error: BaseException) -> str:
    """Return the error, with the last line of the user's own code that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if is_users(frame.filename)]
    is_ours = isinstance(error, RunError) or (frames and frames[-1].filename.startswith(_OURS))
    if is_ours and str(error):
        return str(error)
    place = (theirs or frames)[-1:]
    where = "".join(f" ({frame.filename}, line {frame.lineno})" for frame in place)
    return f"{type(error).__name__}: {error}{where}"
