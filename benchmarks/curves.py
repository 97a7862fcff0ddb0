"""A picture of learning curves: a panel for each task, a colour for each agent."""

from pathlib import Path

from matplotlib.figure import Figure

from relive.training.plots import style


def draw_curves(curves: dict[str, dict[str, list]], across: str, up: str, out: Path) -> None:
    """`curves[task][agent]` has a list of (x, y) points for each seed."""
    figure = Figure(figsize=(4.2 * len(curves) + 0.6, 3), layout="constrained")
    agents = list(dict.fromkeys(agent for task in curves.values() for agent in task))
    for axes, task in zip(figure.subplots(1, len(curves), squeeze=False)[0], curves, strict=True):
        for agent, seeds in curves[task].items():
            for number, points in enumerate(seeds):
                line = {"color": f"C{agents.index(agent)}", "label": "" if number else agent}
                axes.plot(*zip(*points, strict=True), linewidth=1.2, **line)
        style(axes, task)
        axes.set(xlabel=across, ylabel=up)
        axes.legend(fontsize=8, frameon=False)
    figure.savefig(out, dpi=100)
