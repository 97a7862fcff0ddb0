"""The mean scores of a sweep over two settings, as a grid of colours."""

import statistics
import textwrap

import numpy as np

from ..runs import plots
from ..runs.plots import Picture
from .rows import Row, grouped
from .tables import number
from .varied import natural, short_names, split, varied

NOTE = (
    "Each cell is the mean score of its finished seeds, and says how many there are. Yellow is "
    "best. A few seeds can rank only settings that are far apart."
)


def pictures(rows: list[Row]) -> list[Picture]:
    """One for each env, length and preset whose runs differ in exactly two settings."""
    scored = [row for row in rows if row.is_finished and row.score is not None]
    sweeps = grouped(scored, lambda row: (row.env, row.steps, split(row.protocol)[0], row.label))
    drawn = []
    for runs in sweeps.values():
        values = varied(row.protocol for row in runs)
        # Two protocols that differ in both settings lie on a diagonal, and make no grid.
        if len(values) > 2 and len(values[runs[0].protocol]) == 2:
            drawn.append(_draw(runs, values))
    return drawn


def _draw(runs: list[Row], values: dict[str, dict[str, str]]) -> Picture:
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
