"""Pictures of learning curves."""

import io
import math
import os
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from ...memory.atomic import replacing
from ..errors import RunError
from . import folder
from .panels import PANELS, Curves, series

__all__ = ["Picture", "as_text", "draw_runs", "plot_runs", "series", "style"]

FORMATS = ("png", "svg", "pdf")
MAKER = "Drawn by Relive"  # In a PNG's metadata.


class Picture(Figure):
    """A Matplotlib figure that a notebook shows even if pyplot was never imported."""

    def as_png(self) -> bytes:
        """The content of a PNG file."""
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
    """A figure with a colour for each run, and the panels that any of them has data for."""
    configs = [folder.read_config(run) for run in runs]
    curves = [
        Curves(folder.read_metrics(run), folder.read_summary(run), f"C{i % 10}", len(runs) == 1)
        for i, run in enumerate(runs)
    ]
    panels = [panel for panel in PANELS if any(each.has(panel.needs) for each in curves)]
    across = 2 if len(panels) == 4 else max(1, min(3, len(panels)))
    down = max(1, math.ceil(len(panels) / across))
    figure = Picture(figsize=(3.8 * across, 2.6 * down + 0.5), layout="constrained")
    for place, panel in enumerate(panels, 1):
        axes = figure.add_subplot(down, across, place, sharex=next(iter(figure.axes), None))
        for each in curves:
            panel.draw(axes, each)
        style(axes, panel.title)
        _add_legend(axes)
    if len(runs) > 1 and panels:
        _name_the_runs(figure, runs, curves)
    envs = (config.env.rpartition(":")[2] or "Logged data" for config in configs)
    figure.suptitle(as_text(", ".join(dict.fromkeys(envs))), fontsize=12)
    for axes in figure.axes[-across:]:
        axes.set_xlabel("updates" if all(each.offline for each in configs) else "steps", fontsize=9)
    if not panels:
        figure.text(0.5, 0.5, "Nothing has been logged yet.", ha="center", color="grey")
    return figure


def _add_legend(axes: Any) -> None:
    """Runs share their labels, so each is listed once."""
    handles, labels = axes.get_legend_handles_labels()
    first = dict(zip(labels[::-1], handles[::-1], strict=True))
    labels = list(dict.fromkeys(labels))
    handles = [first[label] for label in labels]
    if axes.collections:  # Stacked areas leave no room inside the panel.
        place = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "handlelength": 1}
        axes.legend(handles[::-1], labels[::-1], fontsize=7, labelspacing=0.1, **place)
    elif labels:
        axes.legend(handles, labels, fontsize=7, framealpha=0.6)


def _name_the_runs(figure: Figure, runs: list[Path], curves: list[Curves]) -> None:
    handles = [figure.axes[0].plot([], [], color=each.color)[0] for each in curves]
    shared = os.path.commonpath([run.resolve().parent for run in runs])
    labels = [as_text(str(run.resolve().relative_to(shared))) for run in runs]
    figure.legend(handles, labels, loc="outside lower center", ncols=3, fontsize=8, frameon=False)
