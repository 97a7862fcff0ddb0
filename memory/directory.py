"""Where a compact memory puts its packed bytes: in the RAM, or in files that only ever grow."""

import os
import uuid
import weakref
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock

from .atomic import FolderLock
from .file import FileReader, MemoryFileError

if TYPE_CHECKING:
    from .segments import Groups

CHECKPOINT = "memory.relive"
LOCK = "writer.lock"
SUFFIX = ".frames"
SMALLEST_FILE = 2**24
# A file is deleted only when all of it is old, and each is kept open. This limits both costs.
FILES_AT_FULL_SIZE = 16


class MissingFrames(MemoryFileError):
    """A file of frames is not where a saved memory says it is."""


class DamagedDirectory(MemoryFileError):
    """A file in a memory's directory is truncated or altered."""


class Blob:
    """Some packed bytes in the RAM. The file format calls them a piece."""

    file: "File | None" = None

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.size = self.nbytes = len(data)

    def read_all(self) -> bytes:
        """Return all its bytes."""
        return self._data

    def read_group(self, groups: "Groups", number: int) -> bytes:
        """Return the bytes of one packed group."""
        return self._data[groups.edges.item(number) : groups.edges.item(number + 1)]


class File:
    """An open file of frames. It can still be read after its writer has deleted it."""

    def __init__(self, folder: Path, number: int, flags: int = os.O_RDONLY) -> None:
        self.number = number
        self.path = folder / f"{number:016x}{SUFFIX}"
        self.descriptor = os.open(self.path, flags, 0o666)
        weakref.finalize(self, os.close, self.descriptor)

    @property
    def size(self) -> int:
        """The file's length in bytes."""
        return os.fstat(self.descriptor).st_size


class FileBlob(Blob):
    """Some bytes in a file. A disk can change them at any time, so each read is checked."""

    def __init__(self, file: File, offset: int, size: int, checksum: int) -> None:
        self.file: File = file
        self.offset = offset
        self.size = size
        self.checksum = checksum
        self.nbytes = 0

    def read_all(self) -> bytes:
        return self._read(0, self.size, self.checksum)

    def read_group(self, groups: "Groups", number: int) -> bytes:
        start = groups.edges.item(number)
        return self._read(start, groups.edges.item(number + 1), groups.checksums.item(number))

    def _read(self, start: int, stop: int, checksum: int) -> bytes:
        data = os.pread(self.file.descriptor, stop - start, self.offset + start)
        if len(data) != stop - start or zlib.crc32(data) != checksum:
            raise DamagedDirectory(
                f"{self.file.path} was altered, damaged or truncated. Restore it from another copy."
            )
        return data


class Directory:
    """The folder of a memory's files. One process may write to it, and any number may read.

    Attributes:
        checkpoint: The name of the checkpoint that this memory came from or last wrote.
        kept: The numbers of the files that each saved state needs, by its owner.
        run: The checkpoint file of the run whose memory this is, or "".
    """

    def __init__(self, path: str | os.PathLike[str], checkpoint: str | None = None) -> None:
        if not hasattr(os, "pread"):
            raise OSError(
                "a memory in a directory needs Linux or macOS. On Windows, use WSL, or leave the "
                "directory out and set compact, which packs the frames in the RAM."
            )
        self.path = Path(path).resolve()
        self.checkpoint = checkpoint
        self.kept: dict[str, set[int]] = {}
        self.run = ""
        self._locks: dict[int, FolderLock] = {}  # By process.
        self._writer = 0  # The process that holds the lock. A forked one does not.
        self._file: File | None = None
        self._end = 0
        self._bytes_kept = 0
        self._unsynced: list[File] = []

    @property
    def is_ours(self) -> bool:
        """Whether this memory is the writer."""
        return self._writer == os.getpid()

    def lock(self, unless_outdated: bool = False) -> None:
        """Become the writer. With `unless_outdated`, not if another has made a later checkpoint."""
        lock = self._locks.setdefault(os.getpid(), FolderLock(self.path, LOCK))
        try:
            lock.acquire()
        except filelock.Timeout:
            raise PermissionError(
                f"another memory is writing to {self.path}, so this one can only be read. "
                "Close that one, or use another directory."
            ) from None
        try:
            header = self._newest_header()
            if objection := self._objection_to_writing(header, unless_outdated):
                raise PermissionError(objection)
        except (OSError, DamagedDirectory):
            lock.release()
            raise
        self.kept["checkpoint"] = set(header.get("files", []))
        self._file = None  # Another writer may have deleted it.
        self._writer = os.getpid()

    def _newest_header(self) -> dict[str, Any]:
        path = self.path / CHECKPOINT
        if not path.exists():
            return {}
        try:
            with path.open("rb") as source:
                return FileReader(source, str(path)).header()
        except MemoryFileError as error:
            spare = " This run's checkpoint does not need that one file, so you can also remove it."
            raise DamagedDirectory(f"{error}{spare if self.run else ''}") from None

    def _objection_to_writing(self, header: dict[str, Any], unless_outdated: bool) -> str:
        if unless_outdated and header.get("checkpoint") != self.checkpoint:
            return (
                f"{self.path} has a newer checkpoint than this memory, which can so only be read. "
                "To add to it, load it again."
            )
        # A copy of the directory is nobody's, and nor is one whose run has been deleted or moved.
        run = header.get("run") if header.get("written_at") == str(self.path) else ""
        if run and run != self.run and Path(run).exists():
            return (
                f"{self.path} holds the frames that {run} needs, so only that run may write there. "
                "Copy the directory, and use the copy."
            )
        return ""

    def to_header(self) -> dict[str, Any]:
        """Return the header entries that the next writer needs."""
        return {
            "checkpoint": self.checkpoint,
            "files": sorted(set().union(*self.kept.values())),
            "run": self.run,
            "written_at": str(self.path) if self.run else "",
        }

    def unlock(self) -> None:
        """Let another memory become the writer."""
        if self.is_ours:
            self._writer = 0
            self._locks[os.getpid()].release()

    def require_whole(self, blobs: Iterable[FileBlob] = ()) -> None:
        """Raise unless the directory is still the one that was locked, and holds these blobs."""
        ends: dict[Path, int] = {}
        for blob in blobs:
            ends[blob.file.path] = max(ends.get(blob.file.path, 0), blob.offset + blob.size)
        is_lost = self.is_ours and not self._locks[os.getpid()].is_held
        if is_lost or not all(p.exists() and p.stat().st_size >= end for p, end in ends.items()):
            raise PermissionError(
                f"{self.path} or a file in it was removed, moved or replaced while this memory "
                "was using it, so nothing more is written there. Put it back, or keep the memory "
                "with save(path)."
            )

    def put(self, data: bytes) -> FileBlob:
        """Append to the newest file. If that fails, the next call writes over what it left."""
        self.require_whole()
        try:
            if not self._file or self._end > max(
                SMALLEST_FILE, self._bytes_kept // FILES_AT_FULL_SIZE
            ):
                self._begin_a_file()
            assert self._file
            written = 0
            while written < len(data):
                rest = memoryview(data)[written:]
                written += os.pwrite(self._file.descriptor, rest, self._end + written)
        except OSError as error:
            raise OSError(
                error.errno,
                f"cannot write frames to {self.path}: {error.strerror}. The memory and its last "
                "checkpoint are whole. Make room there, and try again.",
            ) from None
        blob = FileBlob(self._file, self._end, len(data), zlib.crc32(data))
        self._end += len(data)
        return blob

    def _begin_a_file(self) -> None:
        paths = sorted(self.paths(), key=os.path.getmtime)
        self._bytes_kept = sum(map(os.path.getsize, paths))
        # A new writer fills the last one's file, or many short ones would leave as many files.
        if not self._file and paths and os.path.getsize(paths[-1]) < SMALLEST_FILE:
            file = File(self.path, int(paths[-1].stem, 16), os.O_RDWR)
        else:
            file = File(self.path, uuid.uuid4().int >> 65, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        self._unsynced.append(file)
        self._file = None  # If an interruption comes next, the old file is not written over.
        self._end = file.size
        self._file = file

    def sync(self) -> None:
        """Wait until all that was put is on the disk."""
        for file in self._unsynced:
            os.fsync(file.descriptor)
        folder = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
        self._unsynced = self._unsynced[-1:]

    def tidy(self, blobs: Iterable[FileBlob]) -> None:
        """Delete the files that hold none of these blobs, and that no saved state needs."""
        self.require_whole()
        needed = {blob.file.number for blob in blobs}.union(*self.kept.values())
        needed |= {self._file.number} if self._file else set()
        self._unsynced = [file for file in self._unsynced if file.number in needed]
        for path in self.paths():
            if int(path.stem, 16) not in needed:
                path.unlink()

    def paths(self) -> list[Path]:
        """List the directory's files of frames."""
        return list(self.path.glob("[0-9a-f]" * 16 + SUFFIX))
