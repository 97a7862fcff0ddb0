"""The picture of a report: the learning curve of every finished run."""

import io
import math
import textwrap
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ..runs import plots
from . import published
from .rows import Row, group_names, grouped

NOTE = "Each line is one finished seed's training return. A star is the published score."


def curves(rows: list[Row]) -> bytes:
    """The figure as a PNG."""
    picture = io.BytesIO()
    draw(rows).savefig(picture, format="png", dpi=100)
    return picture.getvalue()


def draw(rows: list[Row]) -> Figure:
    """A figure with a panel for each env and length, and a colour for each group in a panel."""
    names = group_names(rows)
    drawn = [row for row in rows if row.is_finished and row.curve]
    panels = grouped(drawn, lambda row: (row.env, row.steps))
    across = max(1, min(3, len(panels)))
    down = max(1, math.ceil(len(panels) / across))
    figure = Figure(figsize=(3.8 * across, 2.7 * down), layout="constrained")
    for place, runs in enumerate(panels.values(), 1):
        axes = figure.add_subplot(down, across, place)
        for color, (group, seeds) in enumerate(grouped(runs, lambda row: row.group).items()):
            _draw_seeds(axes, seeds, names[group], f"C{color}")
        plots.style(axes, runs[0].env[-45:])
        axes.legend(fontsize=7, framealpha=0.7)
    figure.supxlabel("steps" if panels else "no finished run has a curve", fontsize=9)
    return figure


def _draw_seeds(axes: Any, seeds: list[Row], name: str, color: str) -> None:
    first = seeds[0]
    for run in seeds:
        steps = np.linspace(0, run.steps, len(run.curve) + 1)[1:]
        returns = np.array(run.curve)
        known = ~np.isnan(returns)
        axes.plot(
            steps[known],
            returns[known],
            ".-",
            color=color,
            label=plots.as_text(textwrap.fill(name, 45)) if run is first else "",
            linewidth=1,
            markersize=2,
            alpha=0.75,
        )
    if theirs := published.figure(first.protocol, first.env, first.steps):
        axes.plot(first.steps, theirs[0], "*", color=color, markersize=12, markeredgecolor="black")
