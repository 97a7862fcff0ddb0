"""The tables of a report, as plain values.

`games` has an array for each game, whose last axis is its seeds.
"""

import html
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...wrappers.atari_pipeline import find_rom, game_ids
from ..protocols import natural
from . import published
from .rows import CUT, Row, brief_names, group_names, grouped, shareable

KINDS = {"last": "last evaluation", "best": "best, evaluated again", "training": "training return"}


class Table(NamedTuple):
    """A table with the note that explains it. Its cells are text, numbers or None."""

    title: str
    note: str
    columns: tuple[str, ...]
    lines: list[tuple[Any, ...]]


def number(value: float) -> str:
    """Four significant digits, or all the digits of a large number."""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def all_tables(rows: list[Row]) -> dict[str, Table]:
    """Return a report's tables, by the name of their CSV file.

    A table with no lines is left out.
    """
    rows = distinct(rows)
    tables = {
        "results": results(rows),
        "aggregates": over_games(rows),
        "incomplete": incomplete(rows),
    }
    return {name: table for name, table in tables.items() if table.lines}


def distinct(rows: list[Row]) -> list[Row]:
    """Keep one row of a seed that was run twice under one label, and give a game one id."""
    ids = {rom: env_id for env_id, rom in game_ids().items()}
    named = [shareable(row._replace(env=ids.get(find_rom(row.env) or "", row.env))) for row in rows]
    repeats = grouped(named, lambda row: row.key)
    return [max(same, key=lambda row: row.rank) for same in repeats.values()]


def results(rows: list[Row]) -> Table:
    """Return a line for each group, env and length, with its seeds and the published score."""
    shared, names = brief_names(rows)
    seeds = grouped(rows, lambda row: (row.group, row.env, row.steps))
    in_order = sorted(seeds.values(), key=lambda runs: (runs[0].env, natural(runs[0].protocol)))
    lines = [_result(runs, names[runs[0].group]) for runs in in_order]
    if all(line["Human-normalised"] is None for line in lines):
        for line in lines:
            del line["Human-normalised"]
    note = (
        "A published figure is shown only for the same env and number of steps, and the published "
        "settings, which fix the sticky actions and the kind of score. "
        "A seed run twice counts once. The range is a 95% interval for the mean over seeds."
        + f" All runs have {html.escape(shared)}."
        * bool(shared)
    )
    columns = tuple(lines[0]) if lines else ()
    return Table("Scores", note, columns, [tuple(line.values()) for line in lines])


def _result(runs: list[Row], name: str) -> dict[str, Any]:
    finished = [run for run in runs if run.is_finished]
    first = (finished or runs)[0]
    scores = [run.score for run in finished if run.score is not None]
    seconds = [run.seconds for run in finished if run.seconds is not None]
    mean = statistics.fmean(scores) if scores else None
    each = np.array(scores)[:, None]
    low, high = paired_interval(each, np.zeros((1, 1))) if len(scores) > 1 else (None, None)
    theirs = published.figure(first.protocol, first.env, first.steps)
    return {
        "Env": first.env,
        "Protocol": name,
        "Steps": first.steps,
        "Score": KINDS.get(first.kind.removesuffix(CUT)),
        "Each seed": ", ".join(f"{run.seed}: {_score_or_status(run)}" for run in runs),
        "Mean": mean,
        "from": low,
        "to": high,
        "Human-normalised": None if mean is None else published.human_normalised(first.env, mean),
        "Published": theirs[0] if theirs else None,
        "Source": theirs[1] if theirs else "nothing published matches",
        "Minutes a run": round(statistics.fmean(seconds) / 60, 1) if seconds else None,
    }


def _score_or_status(run: Row) -> str:
    if not run.is_finished:
        return run.status.partition(":")[0]
    return "no score" if run.score is None else number(run.score) + CUT * run.kind.endswith(CUT)


def over_games(rows: list[Row]) -> Table:
    """Return a line for each group and length, over the Atari games that it has finished."""
    names = group_names(rows)
    scored = [row for row in rows if _normalised(row) is not None]
    lines = []
    for (group, steps), runs in grouped(scored, lambda row: (row.group, row.steps)).items():
        games = [
            np.array([_normalised(run) for run in seeds])
            for seeds in grouped(runs, lambda row: row.env).values()
        ]
        has_spread = min(map(len, games)) > 1  # One seed would give an interval of no width.
        figures: list[Any] = []
        for statistic in (median, interquartile_mean):
            figures.append(float(statistic(games)))
            figures += interval(statistic, games) if has_spread else (None, None)
        lines.append((names[group], steps, len(games), len(runs), *figures))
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


def _normalised(row: Row) -> float | None:
    if not row.is_finished or row.score is None:
        return None
    return published.human_normalised(row.env, row.score)


def incomplete(rows: list[Row]) -> Table:
    """Return a line for each run that is not finished, with the cause if it failed."""
    names = group_names(rows)
    return Table(
        "Unfinished and failed runs",
        "They count in no mean at their full length.",
        ("Env", "Protocol", "Seed", "Status"),
        [(row.env, names[row.group], row.seed, row.status) for row in rows if not row.is_finished],
    )


RESAMPLES = 10_000
Games = Sequence[np.ndarray]


def median(games: Games) -> np.ndarray:
    """Return the median over the games of each game's mean."""
    return np.median([game.mean(axis=-1) for game in games], axis=0)


def interquartile_mean(games: Games) -> np.ndarray:
    """Return the mean of the middle half of all runs."""
    runs = np.sort(np.concatenate(games, axis=-1), axis=-1)
    cut = runs.shape[-1] // 4
    return runs[..., cut : runs.shape[-1] - cut].mean(axis=-1)


def interval(statistic: Callable[[Games], np.ndarray], games: Games) -> tuple[float, float]:
    """Return a 95% percentile bootstrap, stratified: seeds are drawn again within each game."""
    rng = np.random.default_rng(0)
    drawn = statistic([rng.choice(game, (RESAMPLES, len(game))) for game in games])
    low, high = np.percentile(drawn, [2.5, 97.5])
    return float(low), float(high)


def paired_interval(one: np.ndarray, other: np.ndarray) -> tuple[float, float]:
    """Return a 95% bootstrap interval for the difference of two means over (seeds, episodes).

    Both sides draw the same episodes again, and each draws its own seeds. Few seeds understate
    their own spread, so the draws are widened as in Welch's t-test.
    """
    rng = np.random.default_rng(0)
    offsets, variances, freedoms = np.zeros(RESAMPLES), [], []
    for values in (one.mean(axis=0) - other.mean(axis=0), one.mean(axis=1), -other.mean(axis=1)):
        if (count := len(values)) > 1 and values.var():
            counts = rng.multinomial(count, np.full(count, 1 / count), RESAMPLES)
            offsets += counts @ (values - values.mean()) / np.sqrt(count * (count - 1))
            variances.append(values.var(ddof=1) / count)
            freedoms.append(count - 1)
    if variances:
        shares = np.array(variances) / sum(variances)
        freedom = 1 / (shares**2 / freedoms).sum()
        offsets *= np.sqrt(freedom / rng.chisquare(freedom, RESAMPLES))
    low, high = one.mean() - other.mean() + np.percentile(offsets, [2.5, 97.5])
    return float(low), float(high)
