"""Pictures of learning curves."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from ...memory.atomic import replacing
from ..errors import RunError
from . import folder

PANELS = {
    "episode_return": "Training return",
    "mean_max_q": "Mean maximum Q on held-out states",
    "loss": "Loss",
    "epsilon": "Epsilon",
}
FORMATS = ("png", "svg", "pdf")


def series(metrics: list[dict[str, Any]], name: str) -> tuple[np.ndarray, np.ndarray]:
    points = [(line["step"], line[name]) for line in metrics if line.get(name) is not None]
    return tuple(np.array(points, float).reshape(-1, 2).T)  # type: ignore[return-value]


def trailing_mean(values: np.ndarray, window: int) -> np.ndarray:
    totals, ends = np.cumsum([0, *values]), np.arange(1, len(values) + 1)
    starts = np.maximum(ends - window, 0)
    return (totals[ends] - totals[starts]) / (ends - starts)


def as_text(label: str) -> str:
    """Matplotlib reads $...$ as mathematics, and hides labels that start with an underscore."""
    return (" " if label.startswith("_") else "") + label.replace("$", r"\$")


def style(axes: Any, title: str) -> None:
    axes.set_title(as_text(title), fontsize=10, loc="left")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8)
    axes.grid(alpha=0.25)


def plot_runs(runs: list[Path], out: Path) -> None:
    """Draw the curves of some runs in one picture."""
    if out.suffix[1:] not in FORMATS:
        raise RunError(f"a plot is saved as {', '.join(FORMATS)}, not as {out.name}")
    figure = Figure(figsize=(9, 5.4))
    figure.subplots_adjust(0.07, 0.09, 0.98, 0.89, 0.18, 0.25)
    grid = dict(zip(PANELS, figure.subplots(2, 2, sharex=True).flat, strict=True))
    envs = dict.fromkeys(folder.read_config(run).env.rpartition(":")[2] for run in runs)
    for number, run in enumerate(runs):
        _draw(grid, folder.read_metrics(run), f"C{number % 10}", str(run) if len(runs) > 1 else "")
    for name, axes in grid.items():
        style(axes, PANELS[name])
        if not axes.lines:
            axes.text(0.5, 0.5, "no data", transform=axes.transAxes, ha="center", color="grey")
        if axes.get_legend_handles_labels()[0]:
            axes.legend(fontsize=7, frameon=False)
    figure.suptitle(as_text(", ".join(envs)), fontsize=12)
    figure.supxlabel("steps", fontsize=9)
    with replacing(out) as file:
        figure.savefig(file, format=out.suffix[1:], dpi=100)


def _draw(grid: dict[str, Any], metrics: list[dict[str, Any]], color: str, label: str) -> None:
    for name, axes in grid.items():
        steps, values = series(metrics, name)
        if not len(steps):
            continue
        line = {"color": color, "linewidth": 1.3, "marker": "." if len(steps) < 3 else None}
        if name == "episode_return":
            window = int(np.clip(len(steps) // 20, 1, 100))
            axes.plot(steps, values, color=color, alpha=0.15, linewidth=0.6)
            values, line["label"] = (
                trailing_mean(values, window),
                as_text(label or f"mean of {window} episodes"),
            )
        axes.plot(steps, values, **line)
    steps, values = series(metrics, "held_out_loss")
    if len(steps):
        grid["loss"].plot(steps, values, "--", color=color, label="" if label else "held out")
    steps, values = series(metrics, "validation_return")
    if len(steps):
        grid["episode_return"].plot(
            steps, values, "o", color=color, markersize=3, label="" if label else "validation"
        )
