"""The pictures of a report: learning curves, and heat maps of a sweep over two settings."""

import math
import statistics
import textwrap
from typing import Any

import numpy as np

from .. import plots
from ..plots import Picture
from ..protocols import natural, short_names, split, varied
from . import published
from .rows import CURVE_POINTS, Row, brief_names, group_names, grouped
from .tables import number

MOST_COLORS = 6  # More curves than this cannot be told apart in one panel.
CURVES_NOTE = (
    "Each line is one finished seed's training return. A star is the published score. Where each "
    "protocol has a panel of its own, the grey lines are the means of all protocols."
)


def learning_curves(rows: list[Row]) -> list[Picture]:
    """Draw a picture for each env that has many protocols, after one for all others."""
    names = group_names(rows)
    crowded = [runs for runs in _panels(rows) if _is_crowded(runs)]
    has_others = len(_panels(rows)) > len(crowded) or not crowded
    return ([draw_together(rows)] if has_others else []) + [
        _draw_apart(runs, names) for runs in crowded
    ]


def draw_together(rows: list[Row]) -> Picture:
    """Return a panel for each env and length that has few groups, with a colour for each."""
    names = brief_names(rows)[1]
    panels = [runs for runs in _panels(rows) if not _is_crowded(runs)]
    across = max(1, min(3, len(panels)))
    down = max(1, math.ceil(len(panels) / across))
    legend = max(
        (sum(1 + len(names[g]) // 55 for g in {r.group for r in p}) for p in panels), default=0
    )
    size = (max(6.0, 3.9 * across), (3.2 + 0.18 * legend) * down)
    figure = Picture(figsize=size, layout="constrained")
    for place, runs in enumerate(panels, 1):
        axes = figure.add_subplot(down, across, place)
        for color, (group, seeds) in enumerate(grouped(runs, lambda row: row.group).items()):
            _draw_seeds(axes, seeds, f"C{color}", textwrap.fill(names[group], 55))
        for name, own in grouped(rows, lambda row: (row.protocol, row.env)).items():
            if name[0].startswith("baseline:") and name[1] == runs[0].env:
                axes.axhline(
                    own[0].score or 0, color="k", linestyle="--", label=plots.as_text(name[0])
                )
        plots.style(axes, runs[0].env[-45:])
        axes.set_xlabel("steps", fontsize=8, loc="right")
        axes.legend(fontsize=8, frameon=False, loc="upper left", bbox_to_anchor=(0, -0.12))
    if not panels:
        figure.text(0.5, 0.5, "No finished run has a curve.", ha="center", color="grey")
    return figure


def _draw_apart(runs: list[Row], names: dict[Any, str]) -> Picture:
    """Draw a panel for each group, all on the same axes."""
    groups = grouped(runs, lambda row: row.group)
    shared, titles = short_names({group: names[group] for group in groups})
    across = min(6, math.ceil(math.sqrt(len(groups))))
    down = math.ceil(len(groups) / across)
    figure = Picture(figsize=(2.3 * across + 0.4, 1.9 * down + 0.6), layout="constrained")
    means = np.transpose([_mean_curve(seeds) for seeds in groups.values()])
    for place, (group, title) in enumerate(titles.items(), 1):
        first = next(iter(figure.axes), None)
        axes = figure.add_subplot(down, across, place, sharex=first, sharey=first)
        axes.plot(_steps(runs[0], CURVE_POINTS), means, color="0.85", linewidth=0.6)
        _draw_seeds(axes, groups[group], "C0")
        plots.style(axes, textwrap.fill(title, 30, max_lines=4), size=8)
        axes.tick_params(labelleft=place % across == 1)
    figure.suptitle(plots.as_text(textwrap.fill(f"{runs[0].env[-45:]}  {shared}", 25 * across)))
    figure.supxlabel("steps", fontsize=9)
    return figure


def _panels(rows: list[Row]) -> list[list[Row]]:
    drawn = [row for row in rows if row.is_finished and row.curve]
    return list(grouped(drawn, lambda row: (row.env, row.steps)).values())


def _is_crowded(runs: list[Row]) -> bool:
    return len({row.group for row in runs}) > MOST_COLORS


def _steps(run: Row, points: int = 0) -> np.ndarray:
    return np.linspace(0, run.steps, (points or len(run.curve)) + 1)[1:]


def _known_points(run: Row) -> tuple[np.ndarray, np.ndarray]:
    """Return a run's curve, without the parts in which no episode ended."""
    returns = np.array(run.curve)
    known = ~np.isnan(returns)
    return _steps(run)[known], returns[known]


def _mean_curve(seeds: list[Row]) -> np.ndarray:
    steps = _steps(seeds[0], CURVE_POINTS)
    curves = [np.interp(steps, x, y) for x, y in map(_known_points, seeds) if len(x)]
    return np.mean(curves, axis=0) if curves else np.full(CURVE_POINTS, np.nan)


def _draw_seeds(axes: Any, seeds: list[Row], color: str, name: str = "") -> None:
    first = seeds[0]
    look = {"color": color, "linewidth": 1, "markersize": 2, "alpha": 0.75}
    for run in seeds:
        label = plots.as_text(name) if run is first else ""
        axes.plot(*_known_points(run), ".-", label=label, **look)
    if theirs := published.figure(first.protocol, first.env, first.steps):
        axes.plot(first.steps, theirs[0], "*", color=color, markersize=12, markeredgecolor="black")


HEAT_MAP_NOTE = (
    "Each cell is the mean score of its finished seeds, and says how many there are. Yellow is "
    "best. A few seeds can rank only settings that are far apart."
)


def heat_maps(rows: list[Row]) -> list[Picture]:
    """Draw one for each env, length and preset whose runs differ in exactly two settings."""
    scored = [row for row in rows if row.is_finished and row.score is not None]
    sweeps = grouped(scored, lambda row: (row.env, row.steps, split(row.protocol)[0], row.label))
    drawn = []
    for runs in sweeps.values():
        values = varied(row.protocol for row in runs)
        # Two protocols that differ in both settings lie on a diagonal, and make no grid.
        if len(values) > 2 and len(values[runs[0].protocol]) == 2:
            drawn.append(_heat_map(runs, values))
    return drawn


def _heat_map(runs: list[Row], values: dict[str, dict[str, str]]) -> Picture:
    up, across = values[runs[0].protocol]
    ys = sorted({own[up] for own in values.values()}, key=natural)
    xs = sorted({own[across] for own in values.values()}, key=natural)
    cells = grouped(runs, lambda row: tuple(values[row.protocol].values()))
    means = np.full((len(ys), len(xs)), np.nan)
    for (y, x), seeds in cells.items():
        means[ys.index(y), xs.index(x)] = statistics.fmean(row.score or 0 for row in seeds)

    size = (max(5.0, 0.95 * len(xs) + 2), max(3.0, 0.55 * len(ys) + 1.5))
    figure = Picture(figsize=size, layout="constrained")
    axes = figure.add_subplot()
    image = axes.imshow(means, cmap="viridis", origin="lower", aspect="auto")
    for (y, x), seeds in cells.items():
        row = ys.index(y)
        column = xs.index(x)
        text = f"{number(means[row, column])}\n{len(seeds)} seed{'s' * (len(seeds) > 1)}"
        _, green, _, _ = image.to_rgba(means[row, column])
        ink = "black" if green > 0.6 else "white"
        axes.text(column, row, text, ha="center", va="center", color=ink, fontsize=8)
    axes.set_xticks(range(len(xs)), [_tick(x) for x in xs], fontsize=8)
    axes.set_yticks(range(len(ys)), [_tick(y) for y in ys], fontsize=8)
    axes.set(xlabel=across, ylabel=up)
    shared, _ = short_names({protocol: protocol for protocol in values})
    title = textwrap.fill(f"{runs[0].env[-45:]}  {runs[0].label or shared}", 60)
    axes.set_title(plots.as_text(title), fontsize=10, loc="left")
    figure.colorbar(image, label="mean score")
    return figure


def _tick(value: str) -> str:
    return plots.as_text(textwrap.fill(value.strip('"'), 14, max_lines=3))
