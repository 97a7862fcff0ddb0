"""Pictures of learning curves."""

import io
import json
import math
import os
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from ..memory.atomic import replacing
from . import files
from .errors import RunError
from .files import ACTION_SHARE, AGAINST
from .protocols import protocol_of, short_names

FORMATS = ("png", "svg", "pdf")
MAKER = "Drawn by Relive"  # In a PNG's metadata.


class Picture(Figure):
    """A Matplotlib figure that a notebook shows even if pyplot was never imported."""

    def as_png(self) -> bytes:
        """Return the content of a PNG file."""
        png = io.BytesIO()
        self.savefig(png, format="png", dpi=100)
        return png.getvalue()

    _repr_png_ = as_png


def as_text(label: str) -> str:
    """Matplotlib reads $...$ as mathematics, and hides labels that start with an underscore."""
    return (" " if label.startswith("_") else "") + label.replace("$", r"\$")


def style(axes: Any, title: str, size: int = 10) -> None:
    """Give a panel its title, and the look of all our plots."""
    axes.set_title(as_text(title), fontsize=size, loc="left")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8)
    axes.grid(alpha=0.25)


def series(metrics: list[dict[str, Any]], name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the steps at which a number was logged under that name, and the numbers."""
    points = [
        (line["step"], line[name]) for line in metrics if isinstance(line.get(name), int | float)
    ]
    steps, values = np.array(points, float).reshape(-1, 2).T
    return steps, values


def trailing_mean(values: np.ndarray, window: int) -> np.ndarray:
    """Return the mean of each value and those before it, up to `window` in all."""
    totals = np.cumsum([0, *values])
    ends = np.arange(1, len(values) + 1)
    starts = np.maximum(ends - window, 0)
    return (totals[ends] - totals[starts]) / (ends - starts)


class Curves(NamedTuple):
    """One run's metrics, and how to draw them."""

    metrics: list[dict[str, Any]]
    summary: dict[str, Any] | None
    color: str
    is_alone: bool

    def has(self, names: tuple[str, ...]) -> bool:
        """Return whether a number was logged under any of these names."""
        return any(len(series(self.metrics, key)[0]) for name in names for key in self.under(name))

    def under(self, name: str) -> list[str]:
        """Return the name or, if it ends in a slash, the logged names that begin with it."""
        keys = dict.fromkeys(key for line in self.metrics for key in line)
        return [key for key in keys if key.startswith(name)] if name.endswith("/") else [name]

    def line(self, axes: Any, name: str, style: str = "-", **options: Any) -> None:
        """Draw the numbers logged under that name, if there are any."""
        steps, values = series(self.metrics, name)
        if len(steps) < 3 and style[0] not in "o.":
            options["marker"] = "."
        if len(steps):
            axes.plot(steps, values, style, **{"color": self.color, "linewidth": 1.3} | options)

    def second_color(self, color: str) -> str:
        """Return that colour for a lone run. Beside others, colours tell the runs apart."""
        return color if self.is_alone else self.color


def plot_runs(runs: list[Path], out: Path) -> None:
    """Save the curves of some runs as one picture."""
    if out.suffix[1:] not in FORMATS:
        raise RunError(f"a plot is saved as {', '.join(FORMATS)}, not as {out.name}")
    figure = draw_runs(runs)
    with replacing(out) as file:
        metadata = {"Software": MAKER} if out.suffix == ".png" else None
        figure.savefig(file, format=out.suffix[1:], dpi=100, metadata=metadata)


def is_ours(png: Path) -> bool:
    """Return whether a file is missing, or is a plot that Relive has drawn."""
    return not png.exists() or (png.is_file() and MAKER.encode() in png.read_bytes()[:200])


def draw_runs(runs: list[Path]) -> Picture:
    """Return a figure with a colour for each run, and the panels that any of them has data for."""
    configs = [files.read_config(run) for run in runs]
    settings = [f"{protocol_of(config)} env={json.dumps(config.env)}" for config in configs]
    groups = settings if 1 < len(set(settings)) < len(runs) or len(runs) > 10 else runs
    colors = {group: f"C{i % 10}" for i, group in enumerate(dict.fromkeys(groups))}
    curves = [
        Curves(files.read_metrics(run), files.read_summary(run), colors[group], len(runs) == 1)
        for run, group in zip(runs, groups, strict=True)
    ]
    panels = [panel for panel in PANELS if any(each.has(panel.needs) for each in curves)]
    across = 2 if len(panels) == 4 else max(1, min(3, len(panels)))
    down = max(1, math.ceil(len(panels) / across))
    figure = Picture(
        figsize=(3.8 * across, 2.6 * down + 0.5 + 0.1 * len(colors)), layout="constrained"
    )
    for place, panel in enumerate(panels, 1):
        axes = figure.add_subplot(down, across, place, sharex=next(iter(figure.axes), None))
        for each in curves:
            panel.draw(axes, each)
        style(axes, panel.title)
        _add_legend(axes)
    if len(runs) > 1 and panels:
        _name_the_colors(figure, colors)
    envs = (files.short_name(config.env) or "Logged data" for config in configs)
    figure.suptitle(as_text(", ".join(dict.fromkeys(envs))), fontsize=12)
    for axes in figure.axes[-across:]:
        axes.set_xlabel("updates" if all(each.offline for each in configs) else "steps", fontsize=9)
    if not panels:
        figure.text(0.5, 0.5, "Nothing has been logged yet.", ha="center", color="grey")
    return figure


def _add_legend(axes: Any) -> None:
    """Add a legend that lists each label once, as runs share their labels."""
    handles, labels = axes.get_legend_handles_labels()
    first = dict(zip(labels[::-1], handles[::-1], strict=True))
    labels = list(dict.fromkeys(labels))
    handles = [first[label] for label in labels]
    if axes.collections:  # Stacked areas leave no room inside the panel.
        place = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "handlelength": 1}
        axes.legend(handles[::-1], labels[::-1], fontsize=7, labelspacing=0.1, **place)
    elif labels:
        axes.legend(handles, labels, fontsize=7, framealpha=0.6)


def _name_the_colors(figure: Figure, colors: dict[Any, str]) -> None:
    """Add a legend of the runs' folders, or of the settings in which groups of seeds differ."""
    if isinstance(next(iter(colors)), Path):
        shared = os.path.commonpath([run.resolve().parent for run in colors])
        names = {run: str(run.resolve().relative_to(shared)) for run in colors}
    else:
        names = short_names({setting: setting for setting in colors})[1]
    handles = [figure.axes[0].plot([], [], color=colors[key])[0] for key in names]
    labels = [as_text(textwrap.fill(name, 110)) for name in names.values()]
    columns = max(1, min(3, 110 // max(map(len, labels))))
    figure.legend(
        handles, labels, loc="outside lower center", ncols=columns, fontsize=8, frameon=False
    )


def _returns(axes: Any, run: Curves) -> None:
    steps, values = series(run.metrics, "episode_return")
    if len(steps) and not run.has((AGAINST,)):  # A return against itself says nothing.
        window = int(np.clip(len(steps) // 20, 1, 100))
        label = f"training, mean of {window}" if run.is_alone and window > 1 else "training"
        axes.plot(steps, values, color=run.color, alpha=0.15, linewidth=0.6)
        marker = "." if len(steps) < 3 else None
        axes.plot(steps, trailing_mean(values, window), color=run.color, marker=marker, label=label)
    dots = {"color": run.second_color("C1"), "markersize": 4}
    run.line(axes, "validation_return", "o", label="validation", **dots)
    if random := (run.summary or {}).get("random_returns"):
        axes.axhline(np.mean(random), color="grey", linestyle=":", label="random play")
    for i, (name, mean) in enumerate((run.summary or {}).get("baselines", {}).items()):
        axes.axhline(mean, color=f"C{9 - i % 7}", linestyle="--", linewidth=1, label=as_text(name))


def _opponents(axes: Any, run: Curves) -> None:
    for number, name in enumerate(run.under(AGAINST)):
        label = as_text(", as ".join(name.removeprefix(AGAINST).rsplit("/", 1)))
        run.line(axes, name, ".-", label=label, color=run.second_color(f"C{number % 10}"))


def _values(axes: Any, run: Curves) -> None:
    run.line(axes, "predicted_q", label="predicted Q")
    run.line(
        axes, "actual_return", "--", label="return that followed", color=run.second_color("C1")
    )
    run.line(axes, "mean_max_q", ":", label="max Q on fixed states", color=run.second_color("C2"))


def _losses(axes: Any, run: Curves) -> None:
    run.line(axes, "loss", label="training" if run.has(("held_out_loss",)) else "")
    run.line(axes, "held_out_loss", "--", label="held out", color=run.second_color("C1"))


def _actions(axes: Any, run: Curves) -> None:
    names = run.under(ACTION_SHARE)
    if not names:
        return
    steps = series(run.metrics, names[0])[0]
    shares = [series(run.metrics, name)[1] for name in names]
    if run.is_alone and len(names) > 1 and len(steps) > 1:
        colors = colormaps["tab10" if len(names) <= 10 else "tab20"].colors  # type: ignore[attr-defined]
        labels = [name.removeprefix(ACTION_SHARE) for name in names]
        axes.stackplot(steps, shares, labels=labels, colors=colors, alpha=0.8)
    else:
        commonest = np.max(shares, axis=0)
        axes.plot(steps, commonest, ".-", color=run.color, label="the commonest action")
    axes.set_ylim(0, 1.02)


class Panel(NamedTuple):
    """A panel is drawn if any of the metrics that it `needs` was logged."""

    title: str
    needs: tuple[str, ...]
    draw: Callable[[Any, Curves], None]


def _plain(title: str, name: str) -> Panel:
    return Panel(title, (name,), lambda axes, run: run.line(axes, name))


PANELS = (
    Panel("Return of an episode", ("episode_return", "validation_return"), _returns),
    Panel("Return against each opponent", (AGAINST,), _opponents),
    Panel("Q-values and discounted returns", ("predicted_q", "mean_max_q"), _values),
    Panel(
        "Share of each greedy action", (f"{ACTION_SHARE}0", f"{ACTION_SHARE}commonest"), _actions
    ),
    _plain("Mean absolute TD error", "td_error"),
    Panel("Loss", ("loss",), _losses),
    _plain("Epsilon", "epsilon"),
)
