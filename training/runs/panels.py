"""The panels of a run's picture. Each draws some of the metrics."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps

from .metrics import ACTION_SHARE


def series(metrics: list[dict[str, Any]], name: str) -> tuple[np.ndarray, np.ndarray]:
    """The steps at which a number was logged under that name, and the numbers."""
    points = [
        (line["step"], line[name]) for line in metrics if isinstance(line.get(name), int | float)
    ]
    steps, values = np.array(points, float).reshape(-1, 2).T
    return steps, values


def trailing_mean(values: np.ndarray, window: int) -> np.ndarray:
    """The mean of each value and those before it, up to `window` in all."""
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
        """Whether a number was logged under any of these names."""
        return any(len(series(self.metrics, name)[0]) for name in names)

    def line(self, axes: Any, name: str, style: str = "-", **options: Any) -> None:
        """Draw the numbers logged under that name, if there are any."""
        steps, values = series(self.metrics, name)
        if len(steps) < 3 and style != "o":
            options["marker"] = "."
        if len(steps):
            axes.plot(steps, values, style, **{"color": self.color, "linewidth": 1.3} | options)

    def second_color(self, color: str) -> str:
        """Beside other runs, colours are kept for telling the runs apart."""
        return color if self.is_alone else self.color


def _returns(axes: Any, run: Curves) -> None:
    steps, values = series(run.metrics, "episode_return")
    if len(steps):
        window = int(np.clip(len(steps) // 20, 1, 100))
        label = f"training, mean of {window}" if run.is_alone and window > 1 else "training"
        axes.plot(steps, values, color=run.color, alpha=0.15, linewidth=0.6)
        marker = "." if len(steps) < 3 else None
        axes.plot(steps, trailing_mean(values, window), color=run.color, marker=marker, label=label)
    dots = {"color": run.second_color("C1"), "markersize": 4}
    run.line(axes, "validation_return", "o", label="validation", **dots)
    if random := (run.summary or {}).get("random_returns"):
        axes.axhline(np.mean(random), color="grey", linestyle=":", label="random play")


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
    keys = dict.fromkeys(key for line in run.metrics for key in line)
    names = [key for key in keys if key.startswith(ACTION_SHARE)]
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
    Panel("Q-values and discounted returns", ("predicted_q", "mean_max_q"), _values),
    Panel(
        "Share of each greedy action", (f"{ACTION_SHARE}0", f"{ACTION_SHARE}commonest"), _actions
    ),
    _plain("Mean absolute TD error", "td_error"),
    Panel("Loss", ("loss",), _losses),
    _plain("Epsilon", "epsilon"),
)
