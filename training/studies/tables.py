"""The tables of a report, as plain values."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ...wrappers.atari_pipeline import find_rom, game_ids
from . import aggregates, published
from .scores import Row

KINDS = {"last": "last evaluation", "best": "best, evaluated again", "training": "training return"}


class Table(NamedTuple):
    title: str
    note: str
    columns: tuple[str, ...]
    lines: list[tuple[Any, ...]]


def grouped(rows: Iterable[Row], key: Callable[[Row], Any]) -> dict[Any, list[Row]]:
    groups = defaultdict(list)
    for row in sorted(rows, key=lambda row: (row.env, row.run)):
        groups[key(row)].append(row)
    return groups


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def all_tables(rows: list[Row]) -> dict[str, Table]:
    """By the name of their CSV file. A table with no lines is left out."""
    rows = distinct(rows)
    tables = {
        "results": results(rows),
        "aggregates": over_games(rows),
        "incomplete": incomplete(rows),
    }
    return {name: table for name, table in tables.items() if table.lines}


def distinct(rows: list[Row]) -> list[Row]:
    """A seed that was run twice counts once, and a game has one id."""
    ids = {rom: env_id for env_id, rom in game_ids().items()}
    named = [row._replace(env=ids.get(find_rom(row.env) or "", row.env)) for row in rows]
    by_run = grouped(named, lambda row: row.run)
    return [
        max(same, key=lambda row: (row.status == "finished", bool(row.curve)))
        for same in by_run.values()
    ]


def results(rows: list[Row]) -> Table:
    lines = []
    for (protocol, env, steps), runs in grouped(rows, lambda row: row[:3]).items():
        scores = [run.score for run in runs if run.score is not None]
        mean = statistics.fmean(scores) if scores else None
        each = ", ".join(f"{run.seed}: {_score_or_status(run)}" for run in runs)
        theirs = published.figure(protocol, env, steps) or (None, "nothing published matches")
        normalised = None if mean is None else published.human_normalised(env, mean)
        seconds = [run.seconds for run in runs if run.seconds is not None]
        minutes = round(statistics.fmean(seconds) / 60, 1) if seconds else None
        kind = KINDS.get(runs[0].kind)
        lines.append((env, protocol, steps, kind, each, mean, normalised, *theirs, minutes))
    columns = (
        "Env",
        "Protocol",
        "Steps",
        "Score",
        "Each seed",
        "Mean",
        "Human-normalised",
        "Published",
        "Source",
        "Minutes a run",
    )
    note = (
        "A published figure is shown only for the same env and number of steps, and an unchanged "
        "preset, which fixes the sticky actions and the kind of score. "
        "A seed run twice counts once."
    )
    used = [
        i
        for i, name in enumerate(columns)
        if name != "Human-normalised" or any(line[i] is not None for line in lines)
    ]
    return Table(
        "Scores",
        note,
        tuple(columns[i] for i in used),
        [tuple(line[i] for i in used) for line in lines],
    )


def _score_or_status(run: Row) -> str:
    if run.score is not None:
        return number(run.score)
    return "no score" if run.status == "finished" else run.status.partition(":")[0]


def over_games(rows: list[Row]) -> Table:
    lines = []
    scored = [
        r for r in rows if r.score is not None and published.human_normalised(r.env, 0) is not None
    ]
    for (protocol, steps), runs in grouped(scored, lambda row: (row.protocol, row.steps)).items():
        games = [
            np.array([published.human_normalised(run.env, run.score or 0) for run in seeds])
            for seeds in grouped(runs, lambda row: row.env).values()
        ]
        figures: list[Any] = []
        for statistic in (aggregates.median, aggregates.interquartile_mean):
            has_spread = min(map(len, games)) > 1  # One seed would give an interval of no width.
            figures += [
                float(statistic(games)),
                *(aggregates.interval(statistic, games) if has_spread else (None, None)),
            ]
        lines.append((protocol, steps, len(games), len(runs), *figures))
    columns = (
        "Protocol",
        "Steps",
        "Games",
        "Runs",
        "Median",
        "from",
        "to",
        "Interquartile mean",
        "from",
        "to",
    )
    note = (
        "0 is random play and 1 a human tester (dqn_zoo's table, no-op starts). The ranges are 95% "
        "stratified bootstrap intervals, which need two seeds a game and are too narrow with few. "
        "Compare lines only if they cover the same games."
    )
    return Table("Human-normalised scores over games", note, columns, lines)


def incomplete(rows: list[Row]) -> Table:
    lines = [(r.env, r.protocol, r.seed, r.status) for r in rows if r.status != "finished"]
    return Table(
        "Unfinished and failed runs",
        "They count in no mean at their full length.",
        ("Env", "Protocol", "Seed", "Status"),
        lines,
    )
