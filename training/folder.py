"""A run's folder: its name, its lock and its files."""

import itertools
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from ..configs import Config, load
from ..configs.files import to_toml
from ..memory.atomic import PARTIAL, replacing
from .errors import Locked, RunError

CONFIG, METRICS, SUMMARY = "config.toml", "metrics.jsonl", "summary.json"
CHECKPOINT, MODEL, CURVES, LOCK = "checkpoint.zip", "model.safetensors", "curves.png", ".lock"
WRITTEN = "# Every setting of the run in this folder, written by Relive.\n"


def slug(text: str) -> str:
    """Part of a file name."""
    return re.sub(r"[^\w.=-]+", "-", text).strip("-.")[-80:] or "run"


def new_folder(config: Config) -> Path:
    name = f"{slug(config.env.rpartition(':')[2].removeprefix('ALE/'))}-seed{config.seed}"
    for number in itertools.count(1):
        folder = Path("runs", name if number == 1 else f"{name}-{number}")
        try:
            folder.mkdir(parents=True)
            return folder
        except FileExistsError:
            if not folder.is_dir():
                raise
    raise AssertionError


def require_unused(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise RunError(f"{folder} is a file. Give --out a folder.")
    used = folder.exists() and any(p.name != LOCK and p.suffix != PARTIAL for p in folder.iterdir())
    if used:
        hint = ", or continue its run with --resume" if (folder / CONFIG).exists() else ""
        raise RunError(f"{folder} is not empty. Choose another --out{hint}.")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system lets go of the lock when its process dies, however that happens."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / LOCK, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise Locked(f"another process is training in {folder}. Stop it first.") from None
    try:
        for leftover in folder.glob(f".*{PARTIAL}"):
            leftover.unlink()
        yield
    finally:
        lock.release()


def read_config(folder: Path, **settings: Any) -> Config:
    if not (folder / CONFIG).is_file():
        raise RunError(f"{folder} is not a run's folder: it has no {CONFIG}")
    return load(folder / CONFIG, **settings)


def holds_our_config(folder: Path) -> bool:
    return (folder / CONFIG).read_bytes().startswith(WRITTEN.encode())


def write_config(folder: Path, config: Config) -> None:
    write_text(folder / CONFIG, WRITTEN + to_toml(config))


def is_finished(summary: dict[str, Any] | None, config: Config) -> bool:
    if summary is None:
        return False
    return summary["steps"] >= config.steps or (config.stop_early and summary["stopped_early"])


def keep_finished_model(folder: Path, steps: int) -> None:
    """Training further can make an agent worse, so the one that was scored stays beside it."""
    summary = read_summary(folder)
    if summary and summary["steps"] < steps and (folder / MODEL).exists():
        with replacing(folder / f"model-{summary['steps']}.safetensors") as file:
            file.write((folder / MODEL).read_bytes())


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def read_summary(folder: Path) -> dict[str, Any] | None:
    try:
        return json.loads((folder / SUMMARY).read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """Every whole line. A run that is under way may have written half of its last."""
    path = folder / METRICS
    try:
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]
    except FileNotFoundError:
        return []
    except ValueError as error:
        raise RunError(f"{path} has a line that is not JSON: {error}") from None


class Metrics:
    """Appends to metrics.jsonl, after dropping the lines that a checkpoint does not cover."""

    def __init__(self, folder: Path, keep_bytes: int) -> None:
        self._file = (folder / METRICS).open("ab", buffering=0)
        if self._file.tell() < keep_bytes:  # Someone has cut the file: keep its whole lines.
            keep_bytes = (folder / METRICS).read_bytes().rfind(b"\n") + 1
        self._file.truncate(keep_bytes)

    def write(self, line: dict[str, Any]) -> None:
        data = json.dumps(line).encode() + b"\n"
        while data:  # A disk that is nearly full takes a part, and refuses the rest.
            data = data[self._file.write(data) :]

    def sync(self) -> int:
        """Put the lines on disk, and return their size."""
        os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        self._file.close()
