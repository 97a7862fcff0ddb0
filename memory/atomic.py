"""Safe writing: files that are replaced whole, in folders that have one writer."""

import os
import shutil
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import filelock

PARTIAL = ".partial"
PARTIAL_FILES = f".*.{'[0-9a-f]' * 12}{PARTIAL}"
RENAME_WAITS = (0.01, 0.05, 0.2, 0.5)  # Seconds.


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a file to write, which replaces `path` only once it is complete and on disk."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: create the folder {target.parent} first")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it is a folder or a device. Give a file's name.")
    # Each call has a name of its own, since a signal handler may save while its thread is saving.
    writer = uuid.uuid4().hex[:12]
    partial = target.with_name(f".{target.name}.{writer}{PARTIAL}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        _rename(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def _rename(source: Path, target: Path) -> Path:
    """Rename a file, with retries, since Windows refuses while a reader has `target` open."""
    for seconds in RENAME_WAITS:
        try:
            return source.replace(target)
        except PermissionError:
            time.sleep(seconds)
    return source.replace(target)


class FolderLock:
    """The right to write in a folder, which ends if the folder is removed, moved or replaced.

    The system releases the lock when its process dies, however that happens.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self.folder = folder.resolve()
        self._path = str(self.folder / name)
        self._lock = filelock.FileLock(self._path, thread_local=False)
        self._close: Callable[[], object] = lambda: None

    def acquire(self) -> None:
        """Become the writer, or raise `filelock.Timeout` if the folder has another."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock.acquire(timeout=0)
        # While a file is open, no other can be given its identity.
        descriptor = os.open(self._path, os.O_RDONLY)
        self._identity = os.fstat(descriptor)
        self._close = weakref.finalize(self, os.close, descriptor)

    @property
    def is_held(self) -> bool:
        """Whether the folder's path still leads to the folder that was locked."""
        try:
            return os.path.samestat(self._identity, os.stat(self._path))
        except OSError:
            return False

    def release(self) -> None:
        """Let another writer have the folder."""
        self._close()
        self._lock.release(force=True)
