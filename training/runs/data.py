"""Finding the transitions that `preload` names."""

import zipfile
from contextlib import ExitStack, suppress
from pathlib import Path

from ...memory import file, shelf
from ...memory.datasets import steps_in
from . import checkpoint, folder


def size_of(source: str) -> int:
    """Return the number of transitions in a source, or 0 if it cannot be read."""
    with suppress(*checkpoint.MALFORMED, OSError), ExitStack() as opened:
        path = file_of(source)
        if path is None:
            return steps_in(source)
        if path.name == folder.CHECKPOINT:
            saved = opened.enter_context(zipfile.ZipFile(path)).open("memory.relive")
        else:
            saved = (path / shelf.CHECKPOINT if path.is_dir() else path).open("rb")
        return int(file.Reader(opened.enter_context(saved), source).header()["rows"])
    return 0


def file_of(source: str) -> Path | None:
    """Return the saved memory or the checkpoint that a source names. None for a Minari dataset."""
    path = Path(source)
    if (path / folder.CONFIG).is_file():
        path /= folder.CHECKPOINT
        if not path.is_file():
            raise ValueError(f"that run has no {folder.CHECKPOINT}, which would hold its memory")
    if (path / shelf.CHECKPOINT).is_file():  # It is a memory's own directory.
        return path
    return path if path.is_file() and path.suffix not in (".hdf5", ".json") else None
