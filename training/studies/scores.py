"""One row for each run, from its folder or from a CSV table."""

import csv
import io
import math
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...configs import Config, load
from .. import folder
from ..errors import RunError
from ..importing import NAMELESS
from .published import protocol_of
from .sweep import PLANNED, planned

CURVE_POINTS = 20
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


class Row(NamedTuple):
    protocol: str
    env: str
    steps: int
    seed: int
    status: str  # finished, unfinished, or failed with the cause.
    kind: str
    score: float | None
    seconds: float | None
    curve: tuple[float, ...]  # The mean training return in each twentieth of the run, or NaN.

    @property
    def run(self) -> tuple[str, str, int, int]:
        return self[:4]


def unstarted(config: Config, status: str = "unfinished") -> Row:
    return Row(
        protocol_of(config),
        config.env,
        config.steps,
        config.seed,
        status,
        config.score,
        None,
        None,
        (),
    )


def of_run(path: Path, error: str = "") -> Row:
    config, summary = folder.read_config(path), folder.read_summary(path)
    episodes = [
        (m["step"], m["episode_return"]) for m in folder.read_metrics(path) if "episode_return" in m
    ]
    row = unstarted(config, f"failed: {error}" if error else "unfinished")._replace(
        curve=curve(episodes, config.steps)
    )
    if config.env == NAMELESS:  # Nothing says that two such runs had the same env.
        row = row._replace(env=f"{NAMELESS} {path.name}")
    if summary is None or not folder.is_finished(summary, config):
        return row
    return row._replace(
        status="finished",
        kind=summary["score_kind"],
        score=summary["score"],
        seconds=summary["train_seconds"],
    )


def curve(episodes: Iterable[tuple[int, float]], steps: int) -> tuple[float, ...]:
    parts: list[list[float]] = [[] for _ in range(CURVE_POINTS)]
    for step, total in episodes:
        parts[min((step - 1) * CURVE_POINTS // steps, CURVE_POINTS - 1)].append(total)
    return tuple(statistics.fmean(part) if part else math.nan for part in parts)


def collect(root: Path) -> list[Row]:
    """Every run at any depth under `root`, and those that a sweep there has yet to start."""
    started = {path.parent for path in root.rglob(folder.CONFIG)}
    waiting = {path.parents[1] / path.stem for path in root.rglob(f"{PLANNED}/*.toml")} - started
    if not (started or waiting):
        raise RunError(f"there are no runs in {root}")
    return [_row(path, path in started) for path in sorted(started | waiting)]


def _row(path: Path, has_started: bool) -> Row:
    failure = planned(path.parent, path.name, "error")
    error = failure.read_text("utf-8").partition("\n")[0] if failure.exists() else ""
    try:
        if has_started:
            return of_run(path, error)
        return unstarted(
            load(planned(path.parent, path.name, "toml")),
            f"failed: {error}" if error else "unfinished",
        )
    except (RunError, ValueError, KeyError) as damage:
        return Row(
            "unknown", path.name, 0, 0, f"failed: cannot be read: {damage}", "", None, None, ()
        )


def to_csv(lines: Iterable[Sequence[Any]]) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    text = io.StringIO()
    for line in lines:
        cells = [
            f"'{c}" if isinstance(c, str) and c.startswith(FORMULA_STARTS) else c for c in line
        ]
        csv.writer(text, lineterminator="\n").writerow(cells)
    return text.getvalue()


def write_table(rows: Iterable[Row], path: Path) -> None:
    lines = [
        (
            *row[:6],
            row.score and round(row.score, 4),
            row.seconds,
            "[" + " ".join(f"{x:.4g}" for x in row.curve) + "]",
        )
        for row in sorted(rows, key=lambda row: row.run)
    ]
    folder.write_text(path, to_csv([Row._fields, *lines]))


def read_table(path: Path) -> list[Row]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            header, *lines = filter(None, csv.reader(file))
        if tuple(header) != Row._fields:
            raise ValueError(f"its columns must be {', '.join(Row._fields)}")
        return [_parsed(*(cell.removeprefix("'") for cell in line)) for line in lines]
    except (ValueError, TypeError, csv.Error) as error:
        raise RunError(f"{path} is not a table of scores: {error}") from None


def _parsed(
    protocol: str, env: str, steps: str, seed: str, status: str, kind: str, *figures: str
) -> Row:
    score, seconds = (float(text) if text else None for text in figures[:-1])
    points = tuple(map(float, figures[-1].strip("[]").split()))
    return Row(protocol, env, int(steps), int(seed), status, kind, score, seconds, points)


def add_to_table(row: Row, path: Path) -> None:
    others = [old for old in read_table(path) if old.run != row.run] if path.exists() else []
    write_table([*others, row], path)
