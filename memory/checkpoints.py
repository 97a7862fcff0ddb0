"""Checkpoints of a memory that lives in a directory, and the right to write there."""

import uuid
from pathlib import Path
from typing import IO, Any

from . import saving
from .atomic import replacing
from .compact import CompactStore
from .contents import Contents
from .guard import changes
from .shelf import CHECKPOINT, Directory


def new_directory(path: Any) -> Directory:
    """One for an empty memory, which becomes its writer."""
    if Path(path, CHECKPOINT).exists():
        raise FileExistsError(
            f"{path} already holds a memory. Open it with ReplayMemory.load, or name another."
        )
    directory = Directory(path)
    directory.lock()
    if directory.paths():
        directory.unlock()
        raise FileExistsError(
            f"{path} holds .frames files of another memory, which a run may still need. Name "
            "another directory."
        )
    return directory


def file_in(folder: Path) -> Path:
    """The checkpoint of a memory's directory."""
    if not (folder / CHECKPOINT).is_file():
        raise FileNotFoundError(
            f"{folder} is a folder with no {CHECKPOINT}. Give a saved memory's file, or the "
            "directory of one that has called checkpoint()."
        )
    return folder / CHECKPOINT


@changes
def write_references(contents: Contents, settings: dict[str, Any], target: IO[bytes]) -> None:
    """Write a memory file that only says where in the directory its rows and frames are."""
    directory: Any = contents.directory
    store = contents.store
    if isinstance(store, CompactStore) and len(store.levels.newest):
        contents.become_writer()
        store.pack()
    if directory.is_ours:
        directory.require_whole(store.pieces if isinstance(store, CompactStore) else [])
        directory.sync()
    saving.save(contents, settings, target, str(directory.path))


@changes
def checkpoint(contents: Contents, settings: dict[str, Any], also_for: str) -> None:
    """Replace the directory's own file. With `also_for`, that owner's state is the same one."""
    directory = contents.directory
    if directory is None:
        raise ValueError("only a memory with a directory has checkpoints. Call save(path) instead.")
    contents.become_writer()
    store = contents.store
    if isinstance(store, CompactStore):
        store.pack()
    pieces = store.pieces if isinstance(store, CompactStore) else []
    directory.require_whole(pieces)
    files = {piece.file.number for piece in pieces}
    # Until the new file is in place, either it or the old one may be what a reader finds.
    directory.kept["replaced"] = set().union(*directory.kept.values())
    directory.kept |= dict.fromkeys(["checkpoint", also_for or "checkpoint"], files)
    directory.checkpoint = uuid.uuid4().hex
    directory.sync()
    with replacing(directory.path / CHECKPOINT) as target:
        saving.save(contents, settings, target, ".")
    directory.sync()
    del directory.kept["replaced"]
    directory.tidy(pieces)
