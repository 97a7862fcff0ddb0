"""A run's folder: its name, its lock, and the files of metrics and results in it."""

import codecs
import itertools
import json
import math
import os
import re
import statistics
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from ..configs import Config, load
from ..configs.files import to_toml
from ..memory.atomic import PARTIAL_FILES, FolderLock, replacing
from .errors import FolderLost, Locked, RunError

CONFIG = "config.toml"
STATUS = "status.json"
METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
CHECKPOINT = "checkpoint.zip"
MODEL = "model.safetensors"
CURVES = "curves.png"
LOCK = ".lock"
WRITTEN = "# Every setting of the run in this folder, written by Relive.\n"


def is_table(source: str) -> bool:
    """Return whether a source of data is a CSV or Parquet file."""
    return Path(source).suffix.lower() in (".csv", ".tsv", ".txt", ".parquet")


def slug(text: str) -> str:
    """Return part of a file name."""
    return re.sub(r"[^\w.=-]+", "-", text).strip("-.")[-80:] or "run"


def short_name(env: str) -> str:
    """Return an env's name without its module or, if that name says nothing, the module's."""
    module, _, name = env.rpartition(":")
    is_vague = module and name in ("env", "raw_env", "parallel_env")
    return re.split(r"[./\\]", module.removesuffix(".py"))[-1] if is_vague else name


def new_folder(config: Config) -> Path:
    """Make a folder under runs/ that no other run has."""
    name = f"{slug(short_name(config.env).removeprefix('ALE/') or 'offline')}-seed{config.seed}"
    for number in itertools.count(1):
        folder = Path("runs", name if number == 1 else f"{name}-{number}")
        try:
            folder.mkdir(parents=True)
            return folder
        except FileExistsError:
            if not folder.is_dir():
                raise
    raise AssertionError


def require_unused(folder: Path, memory_directory: str = "") -> None:
    """Refuse a folder that holds anything.

    A new run never writes over anything. Its memory checks its own directory.
    """
    if memory_directory and Path(memory_directory) == folder.resolve():
        raise RunError(f"the memory needs a directory of its own, such as {folder / 'memory'}")
    if folder.exists() and not folder.is_dir():
        raise RunError(f"{folder} is a file. Give --out a folder.")
    found = [
        path for path in folder.glob("*") if not (path.name == LOCK or path.match(PARTIAL_FILES))
    ]
    if any(not Path(memory_directory).is_relative_to(path.resolve()) for path in found):
        hint = ", or continue its run with --resume" if (folder / CONFIG).exists() else ""
        raise RunError(f"{folder} is not empty. Choose another --out{hint}.")


@contextmanager
def locked(folder: Path) -> Iterator[FolderLock]:
    """Be the folder's one writer, and clear away what a killed one left."""
    lock = FolderLock(folder, LOCK)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise Locked(f"another process is training in {folder}. Stop it first.") from None
    try:
        for leftover in folder.glob(PARTIAL_FILES):
            leftover.unlink()
        yield lock
    finally:
        lock.release()


def still_owned(lock: FolderLock) -> Path:
    """Return the locked folder, unless it has been taken away."""
    if not lock.is_held:
        raise FolderLost(
            f"{lock.folder} was removed, moved or replaced while in use, so nothing more is "
            "written there. If it was moved, go on from its new place."
        )
    return lock.folder


def read_config(folder: Path, **settings: Any) -> Config:
    """Return the run's config, with `settings` on top."""
    if not (folder / CONFIG).is_file():
        raise RunError(f"{folder} is not a run's folder: it has no {CONFIG}")
    return load(folder / CONFIG, **settings)


def holds_our_config(folder: Path) -> bool:
    """Return whether a run wrote the folder's config, and not a user."""
    return (folder / CONFIG).read_bytes().startswith(WRITTEN.encode())


def write_config(folder: Path, config: Config) -> None:
    """Write every setting, so that the file runs the same run again."""
    write_text(folder / CONFIG, WRITTEN + to_toml(config))


def is_finished(summary: dict[str, Any] | None, config: Config) -> bool:
    """Return whether the run has reached its steps, or was ended by a validation or a callback."""
    if summary is None:
        return False
    if summary["steps"] >= config.steps or summary.get("stopped_by") == "callback":
        return True
    return config.stop_early and was_solved(summary)


def was_solved(summary: dict[str, Any]) -> bool:
    """Return whether a validation ended the run. In release 1, nothing else could."""
    stopped_by = summary.get("stopped_by", "validation")
    return summary.get("stopped_early", False) and stopped_by == "validation"


def keep_earlier_model(folder: Path, config: Config, step: int, planned_steps: int) -> None:
    """Prepare to train a finished run further. That can make it worse, so its model is kept."""
    summary = read_summary(folder)
    if summary and (
        summary["steps"] >= config.steps or (config.stop_early and was_solved(summary))
    ):
        return
    # Without a summary that can be read, the checkpoint's step says where the run ended.
    has_ended = step >= planned_steps or (folder / SUMMARY).exists()
    kept = folder / f"model-{summary['steps'] if summary else step}.safetensors"
    if has_ended and (folder / MODEL).exists() and not kept.exists():
        with replacing(kept) as file:
            file.write((folder / MODEL).read_bytes())
    if summary and summary.get("stopped_by") == "callback":
        write_json(folder / SUMMARY, summary | {"stopped_by": None})


def free_path(wanted: Path, may_replace: Callable[[Path], bool]) -> Path:
    """Return the first of name.x, name-2.x and so on at which nothing of the user's is lost."""
    others = (wanted.with_stem(f"{wanted.stem}-{number}") for number in itertools.count(2))
    return next(filter(may_replace, itertools.chain([wanted], others)))


def write_text(path: Path, text: str) -> None:
    """Replace the file atomically."""
    with replacing(path) as file:
        file.write(text.encode())


def write_json(path: Path, table: dict[str, Any]) -> None:
    """Replace the file atomically."""
    write_text(path, json.dumps(table, indent=2) + "\n")


def read_summary(folder: Path) -> dict[str, Any] | None:
    """Return the figures of the run as it last finished, if it has."""
    summary = read_json(folder / SUMMARY)
    return summary if summary and isinstance(summary.get("steps"), int) else None


def read_status(folder: Path) -> dict[str, Any]:
    """Return how far the run has come, and what kind it is.

    A run of release 1 gives an empty table.
    """
    return read_json(folder / STATUS) or {}


def read_json(path: Path) -> dict[str, Any] | None:
    """Return the table in a file, or None if the file is missing or damaged."""
    try:
        table = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return table if isinstance(table, dict) else None


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """Return every whole line. A run that is under way may have written half of its last."""
    path = folder / METRICS
    data = path.read_bytes().removeprefix(codecs.BOM_UTF8) if path.exists() else b""
    lines = []
    for number, text in enumerate(data.splitlines(keepends=True), 1):
        try:
            lines += [json.loads(text.decode()) | {}] if text.strip() else []
        except (ValueError, TypeError):
            if text.endswith((b"\n", b"\r")):
                raise RunError(
                    f"line {number} of {path} is not JSON in UTF-8. Correct or remove it."
                ) from None
    return lines


# Scores and reports are made from these.
RESERVED = ("step", "seconds", "episode_return", "episode_length", "validation_return")
AGAINST = "against/"  # An opponent and a seat follow.
ACTION_SHARE = "action_share/"  # An action's number follows.


def require_free_names(names: Iterable[Any], where: str) -> None:
    """Refuse a name under which a user's value would be taken for the run's own."""
    for name in names:
        if not isinstance(name, str) or name in RESERVED:
            raise ValueError(
                f"{where} cannot log {name!r}. Choose any text but {', '.join(RESERVED)}, "
                "which the run logs itself."
            )


def as_metric(name: str, value: Any) -> bool | int | float | str | None:
    """Return one number or text, as JSON holds it.

    JSON has no NaN or infinity, so they become None.
    """
    if hasattr(value, "item") and math.prod(value.shape) == 1:
        value = value.item()
    if not isinstance(value, int | float | str | None):
        raise ValueError(f"cannot log {name!r}: it must be one number or text, not {value!r:.80}")
    return None if isinstance(value, float) and not math.isfinite(value) else value


class MetricsFile:
    """Appends to metrics.jsonl, after dropping the lines that came after the checkpoint.

    An editor may have saved the file anew, so it is opened for each line, and its size is counted
    as if it still had our own spacing.
    """

    def __init__(self, folder: Callable[[], Path], step: int, saved_bytes: int) -> None:
        self._folder = folder
        self._bytes = 0
        kept = []
        for line in read_metrics(folder()):
            text = json.dumps(line) + "\n"
            if line["step"] < step or (line["step"] == step and self._bytes < saved_bytes):
                kept.append(text)
                self._bytes += len(text)
        write_text(folder() / METRICS, "".join(kept))

    def write(self, line: dict[str, Any]) -> None:
        """Append one line."""
        with open(os.path.join(self._folder(), METRICS), "ab") as file:
            self._bytes += file.write(json.dumps(line).encode() + b"\n")

    def sync(self) -> int:
        """Put the lines on disk, and return their size."""
        with (self._folder() / METRICS).open("ab") as file:
            os.fsync(file.fileno())
        return self._bytes


SCORE_KINDS = {
    "last": "evaluation of the last agent",
    "best": "best agent in validation, evaluated again on new episodes",
    "training": "training return",
}


CUT = ", with cut episodes"


def is_cut(summary: dict[str, Any]) -> bool:
    """Return whether the score comes from episodes that evaluation cut short."""
    return summary.get("score_kind") != "training" and bool(summary.get("eval_cut_episodes"))


def training_return(config: Config, metrics: list[dict[str, Any]], step: int) -> float | None:
    """Return the mean return of the last training episodes up to `step`."""
    episodes = [line for line in metrics if "episode_return" in line and line["step"] <= step]
    if config.score_steps:
        episodes = [line for line in episodes if line["step"] > step - config.score_steps]
    else:
        episodes = episodes[-config.score_episodes :]
    return statistics.fmean(line["episode_return"] for line in episodes) if episodes else None


def summary_in_words(summary: dict[str, Any]) -> str:
    """Return what a run prints as it ends."""
    lines = [
        f"Trained for {summary['steps']:,} steps and {summary['updates']:,} updates "
        f"in {summary['train_seconds']:.1f} s."
    ]
    if summary["stopped_by"] == "validation":
        lines.append("A validation reached stop_return, which ended the run early.")
    if summary["stopped_by"] == "callback":
        lines.append("A callback ended the run early.")
    if summary["score_kind"] == "training" and summary["score"] is not None:
        lines.append(f"Score: {summary['score']:.6g}, the training return.")
    if summary["held_out_loss"] is not None:
        lines.append(f"The loss on held-out episodes is {summary['held_out_loss']:.4g}.")
    if summary["eval_episodes"]:
        best = f"The best agent in validation, from step {summary['model_step']:,},"
        where = f" of {summary['eval_env']}" if summary["eval_env"] != summary["env"] else ""
        episodes = f"over {summary['eval_episodes']} fresh episodes{where}"
        episodes += " against random play" * bool(summary["opponents"])
        if summary["eval_is_fixed"]:
            episodes = f"in the one episode{where} that every seed gives, as the env is not random"
        lines.append(
            f"{best if summary['score_kind'] == 'best' else 'The last agent'} scores "
            f"{summary['eval_return_mean']:.6g} {episodes} (epsilon {summary['eval_epsilon']:g})."
        )
    for name, seats in summary["opponents"].items():
        each = ", ".join(f"{mean:.3g} as {player}" for player, mean in seats.items())
        lines.append(f"Against {name}, its mean return is {each}.")
    for name, mean in summary["baselines"].items():
        lines.append(f"The baseline {name!r} scores {mean:.6g} on the same episodes.")
    lines += score_details(summary["eval_info"], summary["eval_cut_episodes"])
    if summary["diagnoses"]:
        lines.append('What looks wrong (see "It is not learning" in the manual):')
        lines += [f"- {sentence}" for sentence in summary["diagnoses"]]
    return "\n".join(lines)


def score_details(info_means: dict[str, float | None], cut_episodes: int) -> list[str]:
    """Return the lines that follow an evaluation's score."""
    lines = [f"Mean {key}: {mean:.6g}" for key, mean in info_means.items() if mean is not None]
    if cut_episodes:
        lines.append(f"{cut_episodes} of those episodes were cut short (see eval_max_steps).")
    return lines
