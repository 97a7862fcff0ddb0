"""The scores of runs as rows, from their folders or from a CSV table."""

import csv
import io
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...configs import Config, load
from .. import folder
from ..errors import RunError
from ..importing import NAMELESS
from ..summary import training_return
from .published import lengths, protocol_of
from .sweep import PLANNED, planned

CURVE_POINTS = 20
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
Run = tuple[str, str, int, int]  # Protocol, env, steps and seed.


class Row(NamedTuple):
    protocol: str
    env: str
    steps: int
    seed: int
    status: str  # finished, unfinished, or failed with the cause.
    kind: str
    score: float | None = None
    seconds: float | None = None
    curve: tuple[float, ...] = ()  # The mean training return in each twentieth of the run, or NaN.

    @property
    def run(self) -> Run:
        return self[:4]


def unstarted(config: Config, error: str = "") -> Row:
    run = protocol_of(config), config.env, config.steps, config.seed
    return Row(*run, f"failed: {error}" if error else "unfinished", config.score)


def of_run(path: Path, error: str = "") -> list[Row]:
    """A row for each published length that it has passed, and then its own."""
    config, metrics = folder.read_config(path), folder.read_metrics(path)
    episodes = [(m["step"], m["episode_return"]) for m in metrics if "episode_return" in m]
    row = unstarted(config, error)._replace(curve=curve(episodes, config.steps))
    if config.env == NAMELESS:  # Nothing says that two such runs had the same env.
        row = row._replace(env=f"{NAMELESS} {path.name}")
    summary = folder.read_summary(path)
    if summary and folder.is_finished(summary, config):
        kind, score, seconds = (summary[key] for key in ("score_kind", "score", "train_seconds"))
        row = row._replace(status="finished", kind=kind, score=score, seconds=seconds)
    return [*_earlier(row, config, metrics), row]


def _earlier(row: Row, config: Config, metrics: list[dict[str, Any]]) -> Iterator[Row]:
    """A training return needs no evaluation, so it is known at each published length passed."""
    seconds = {line["step"]: line["seconds"] for line in metrics if "seconds" in line}
    for steps in lengths(row.protocol, row.env) if config.score == "training" else ():
        if metrics and steps < metrics[-1]["step"]:
            score = training_return(config, metrics, steps)
            yield row._replace(
                steps=steps, status="finished", score=score, seconds=seconds.get(steps), curve=()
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
    return [row for path in sorted(started | waiting) for row in _rows(path, path in started)]


def _rows(path: Path, has_started: bool) -> list[Row]:
    failure = planned(path.parent, path.name, "error")
    error = failure.read_text("utf-8").partition("\n")[0] if failure.exists() else ""
    try:
        if has_started:
            return of_run(path, error)
        return [unstarted(load(planned(path.parent, path.name, "toml")), error)]
    except (RunError, ValueError, KeyError) as damage:
        return [Row("unknown", path.name, 0, 0, f"failed: cannot be read: {damage}", kind="")]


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


def add_to_table(rows: list[Row], path: Path) -> None:
    """A new row replaces its run's old one, unless only the old one has a curve."""
    held = read_table(path) if path.exists() else []
    ranked = sorted(held + rows, key=lambda row: bool(row.curve))
    write_table({row.run: row for row in ranked}.values(), path)
