"""The scores of runs as rows, read from their folders."""

import math
import re
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ...configs import Config, ConfigError, load
from ...configs.files import PRESETS
from ...configs.privacy import NAMELESS
from ...memory.datasets import texts_in
from ...wrappers.atari_pipeline import find_rom
from .. import files
from ..errors import RunError
from ..files import is_cut, training_return
from ..migrations import FIRST_PRESETS
from ..protocols import nearest_preset, protocol_of
from .published import lengths
from .rows import CURVE_POINTS, CUT, Row, shareable
from .score_table import add_to_table, read_table, write_table
from .sweep_folder import PLANNED, planned, read_error

# Scripts that keep a table of scores find all that they need here.
__all__ = [
    "Row",
    "add_to_table",
    "collect",
    "curve",
    "of_run",
    "read_table",
    "unstarted",
    "write_table",
]


def unstarted(config: Config, error: str = "", preset: str = "") -> Row:
    """Return the row of a run that has no score yet, or that failed with `error`."""
    code = config.wrappers, config.rule, config.callbacks
    for text in texts_in(
        (config.env_kwargs, config.eval_env_kwargs, config.test_env_kwargs, _arguments_in(code))
    ):
        if text:  # An error may quote it.
            error = re.sub(rf"(?<![^\W_]){re.escape(text)}(?![^\W_])", "...", error)
    row = Row(
        protocol=protocol_of(config, preset),
        env=config.env,
        steps=config.steps,
        seed=config.seed,
        status=f"failed: {error}" if error else "unfinished",
        kind=config.score,
        label=" ".join(config.label.split()),  # Labels that look the same are the same.
    )
    return shareable(row)


def _arguments_in(entry: Any) -> list[Any]:
    if isinstance(entry, tuple):
        return list(map(_arguments_in, entry))
    return (
        [value for key, value in entry.items() if key != "name"] if isinstance(entry, dict) else []
    )


def of_run(path: Path, error: str = "") -> list[Row]:
    """Return a row for each published length that the run has passed, and then its own."""
    config = files.read_config(path)
    metrics = files.read_metrics(path)
    episodes = [(m["step"], m["episode_return"]) for m in metrics if "episode_return" in m]
    status = files.read_status(path)
    preset = status.get("preset")
    preset = preset if preset in list(PRESETS) else nearest_preset(config, FIRST_PRESETS)
    row = unstarted(config, error, preset)._replace(curve=curve(episodes, config.steps))
    if find_rom(config.env) and status.get("is_atari") is False:  # It only has a game's name.
        row = row._replace(env=f"{config.env} (your own)")
    if config.env == NAMELESS:  # Nothing says that two such runs had the same env.
        row = row._replace(env=f"{NAMELESS} {path.name}")
    summary = files.read_summary(path)
    if summary and files.is_finished(summary, config):
        row = row._replace(
            status="finished",
            kind=summary["score_kind"] + CUT * is_cut(summary),
            score=summary["score"],
            seconds=summary["train_seconds"],
        )
        if summary.get("stopped_by") == "callback":  # It is no seed of the runs that went on.
            row = row._replace(steps=summary["steps"], curve=curve(episodes, summary["steps"] or 1))
    baselines = [
        row._replace(protocol=f"baseline: {name}", score=mean, seconds=None, curve=(), label="")
        for name, mean in (summary or {}).get("baselines", {}).items()
    ]
    return [*_earlier(row, config, metrics), *baselines * row.is_finished, row]


def _earlier(row: Row, config: Config, metrics: list[dict[str, Any]]) -> Iterator[Row]:
    """Yield a row for each published length that a run has passed.

    A training return needs no evaluation, so it is known at each published length passed.
    """
    seconds = {line["step"]: line["seconds"] for line in metrics if "seconds" in line}
    for steps in lengths(row.protocol, row.env) if config.score == "training" else ():
        if metrics and steps < metrics[-1]["step"]:
            score = training_return(config, metrics, steps)
            yield row._replace(
                steps=steps, status="finished", score=score, seconds=seconds.get(steps), curve=()
            )


def curve(episodes: Iterable[tuple[int, float]], steps: int) -> tuple[float, ...]:
    """Return the mean return in each twentieth of `steps`, from (step, return) pairs."""
    parts: list[list[float]] = [[] for _ in range(CURVE_POINTS)]
    for step, total in episodes:
        parts[min((step - 1) * CURVE_POINTS // steps, CURVE_POINTS - 1)].append(total)
    return tuple(statistics.fmean(part) if part else math.nan for part in parts)


def collect(root: Path) -> list[Row]:
    """Return every run at any depth under `root`, and those that a sweep there has yet to start."""
    started = {path.parent for path in root.rglob(files.CONFIG)}
    waiting = {path.parents[1] / path.stem for path in root.rglob(f"{PLANNED}/*.toml")} - started
    if not (started or waiting):
        raise RunError(f"there are no runs in {root}")
    return [row for path in sorted(started | waiting) for row in _rows(path, path in started)]


def _rows(path: Path, has_started: bool) -> list[Row]:
    error = read_error(path.parent, path.name).partition("\n")[0]
    try:
        if has_started:
            return of_run(path, error)
        return [unstarted(load(planned(path.parent, path.name, "toml")), error)]
    except (RunError, ValueError, KeyError) as damage:
        cause = "its config.toml is not valid" if isinstance(damage, ConfigError) else damage
        return [shareable(Row("unknown", path.name, 0, 0, f"failed: cannot be read: {cause}", ""))]
