"""A report: one HTML page that needs no other file, and its tables as Markdown and CSV."""

import base64
import html
import io
import math
import re
import textwrap
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from .. import folder, plots
from . import published, scores
from .scores import Row
from .tables import Table, all_tables, distinct, grouped, number

STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 90rem; margin: 2rem auto; padding: 0 1rem }
div { overflow-x: auto } img { max-width: 100% } p { color: #555; max-width: 60rem }
table { border-collapse: collapse; width: 100% } tr { border-bottom: 1px solid #ddd }
th, td { padding: .35rem .6rem; text-align: left; vertical-align: top }
td + td:not(.number) { min-width: 7em; overflow-wrap: anywhere }
.number { text-align: right; font-variant-numeric: tabular-nums }
"""
CURVES_NOTE = "Each line is one seed's training return. A star is the published score."


def write(rows: list[Row], out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    _warn_of_repeats(rows)
    tables = all_tables(rows)
    picture = base64.b64encode(curves(distinct(rows))).decode()
    page = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>Relive report</title>',
        f'<meta name="viewport" content="width=device-width"><style>{STYLE}</style>',
        "<h1>Relive report</h1>",
        *map(as_html, tables.values()),
        f"<h2>Learning curves</h2><p>{CURVES_NOTE}</p>",
        f'<img alt="Learning curves" src="data:image/png;base64,{picture}"></html>',
    ]
    folder.write_text(out / "report.html", "\n".join(page))
    folder.write_text(
        out / "report.md", "\n".join(["# Relive report\n", *map(as_markdown, tables.values())])
    )
    for stale in ("aggregates", "incomplete"):
        (out / f"report-{stale}.csv").unlink(missing_ok=True)
    for name, table in tables.items():
        folder.write_text(out / f"report-{name}.csv", scores.to_csv([table.columns, *table.lines]))
    print(f"Wrote {out / 'report.html'}, with its tables as Markdown and CSV")


def _warn_of_repeats(rows: list[Row]) -> None:
    played = [row for row in rows if row.curve]
    if repeats := len(played) - len(distinct(played)):
        warnings.warn(
            f"{repeats} of the runs are left out, as each repeats another's protocol, env, steps "
            "and seed. To compare settings such as threads or fused, report on each run's folder.",
            stacklevel=1,
        )


def _text(cell: Any) -> str:
    if isinstance(cell, int | float):
        return f"{cell:,}" if isinstance(cell, int) else number(cell)
    return "" if cell is None else cell


def as_html(table: Table) -> str:
    is_number = [
        not any(isinstance(cell, str) for cell in column)
        for column in zip(*table.lines, strict=True)
    ]

    def line(tag: str, cells: tuple[Any, ...]) -> str:
        starts = [f'<{tag} class="number">' if numeric else f"<{tag}>" for numeric in is_number]
        # A line must not break between a seed and its score.
        texts = [re.sub(r"(?<=\d): ", ":&nbsp;", html.escape(_text(cell))) for cell in cells]
        tagged = (f"{start}{text}</{tag}>" for start, text in zip(starts, texts, strict=True))
        return f"<tr>{''.join(tagged)}</tr>"

    body = "\n".join([line("th", table.columns), *(line("td", cells) for cells in table.lines)])
    return f"<h2>{table.title}</h2><p>{table.note}</p><div><table>{body}</table></div>"


def as_markdown(table: Table) -> str:
    def line(cells: tuple[Any, ...]) -> str:
        plain = (re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(_text(c).split())) for c in cells)
        return f"| {' | '.join(plain)} |"

    head = [f"## {table.title}", "", textwrap.fill(table.note, 100), "", line(table.columns)]
    return "\n".join([*head, "|---" * len(table.columns) + "|", *map(line, table.lines), ""])


def curves(rows: list[Row]) -> bytes:
    """A PNG with a panel for each env and length."""
    panels = grouped([row for row in rows if row.curve], lambda row: (row.env, row.steps))
    across = max(1, min(3, len(panels)))
    down = max(1, math.ceil(len(panels) / across))
    figure = Figure(figsize=(3.8 * across, 2.7 * down), layout="constrained")
    for place, ((env, steps), runs) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(down, across, place)
        for color, (protocol, seeds) in enumerate(grouped(runs, lambda row: row.protocol).items()):
            for run in seeds:
                x, y = np.linspace(0, steps, len(run.curve) + 1)[1:], np.array(run.curve)
                label = plots.as_text(textwrap.fill(protocol, 45)) if run is seeds[0] else ""
                axes.plot(
                    x[~np.isnan(y)],
                    y[~np.isnan(y)],
                    ".-",
                    color=f"C{color}",
                    label=label,
                    linewidth=1,
                    markersize=2,
                    alpha=0.75,
                )
            if theirs := published.figure(protocol, env, steps):
                axes.plot(
                    steps, theirs[0], "*", color=f"C{color}", markersize=12, markeredgecolor="black"
                )
        plots.style(axes, env[-45:])
        axes.legend(fontsize=7, framealpha=0.7)
    figure.supxlabel("steps" if panels else "no episodes yet", fontsize=9)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    return picture.getvalue()
