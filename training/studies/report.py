"""A report: one HTML page that needs no other file, and its tables as Markdown and CSV."""

import base64
import hashlib
import html
import json
import re
import textwrap
import warnings
from pathlib import Path
from typing import Any

from .. import files
from ..plots import Picture
from . import pictures, score_table
from .rows import Row
from .tables import Table, all_tables, distinct, number

ENDINGS = (".md", "-results.csv", "-aggregates.csv", "-incomplete.csv", ".html")
DIGESTS = "\n<!-- Relive replaces a file only while it has this digest: "
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 90rem; margin: 2rem auto; padding: 0 1rem }
div { overflow-x: auto } img { max-width: 100% } p { color: #555; max-width: 60rem }
table { border-collapse: collapse; width: 100% } tr { border-bottom: 1px solid #ddd }
th, td { padding: .35rem .6rem; text-align: left; vertical-align: top }
td + td:not(.number) { min-width: 7em; overflow-wrap: anywhere }
.number { text-align: right; font-variant-numeric: tabular-nums }
"""


def write(rows: list[Row], out: Path) -> None:
    """Write report.html, report.md and a CSV file for each table into the folder `out`.

    If the user has written or edited one of them, the report takes another name. `out` may also be
    the HTML file itself, which is then replaced in any case.
    """
    is_named = out.suffix == ".html"
    (out.parent if is_named else out).mkdir(parents=True, exist_ok=True)
    path = out if is_named else files.free_path(out / "report.html", _may_replace)
    _warn_of_repeats(rows)
    tables = all_tables(rows)
    page = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>Relive report</title>',
        f'<meta name="viewport" content="width=device-width"><style>{STYLE}</style>',
        "<h1>Relive report</h1>",
        _section("Scores by setting", pictures.HEAT_MAP_NOTE, pictures.heat_maps(distinct(rows))),
        *map(as_html, tables.values()),
        _section("Learning curves", pictures.CURVES_NOTE, pictures.learning_curves(distinct(rows))),
        "</html>",
    ]
    texts = {f"-{name}.csv": as_csv(table) for name, table in tables.items()}
    texts[".md"] = "\n".join(["# Relive report\n", *map(as_markdown, tables.values())])
    texts[".html"] = "\n".join(page)
    theirs = _users_files(path)
    digests = {ending: _digest(text.encode()) for ending, text in texts.items()}
    texts[".html"] += f"{DIGESTS}{json.dumps(digests)} -->\n"
    for ending in ENDINGS:
        file = path.with_name(path.stem + ending)
        if file in theirs and file != path:
            print(f"Left {file} as it is, since Relive did not write it")
        elif ending in texts:
            files.write_text(file, texts[ending])
        else:
            file.unlink(missing_ok=True)
    print(f"Wrote {path}, with its tables as Markdown and CSV")


def _may_replace(page: Path) -> bool:
    return not _users_files(page)


def _users_files(page: Path) -> list[Path]:
    """Return the files under a report's names that are not as its page says they were written."""
    html_bytes, _, listed = (page.read_bytes() if page.is_file() else b"").partition(
        DIGESTS.encode()
    )
    files = {ending: page.with_name(page.stem + ending) for ending in ENDINGS}

    def is_ours(ending: str, file: Path) -> bool:
        content = html_bytes if file == page else file.read_bytes()
        return f'"{ending}": "{_digest(content)}"'.encode() in listed and listed.endswith(
            b"} -->\n"
        )

    return [f for end, f in files.items() if f.exists() and not (f.is_file() and is_ours(end, f))]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _section(title: str, note: str, pictures: list[Picture]) -> str:
    encoded = (base64.b64encode(picture.as_png()).decode() for picture in pictures)
    images = "".join(f'<img alt="{title}" src="data:image/png;base64,{png}">' for png in encoded)
    return f"<h2>{title}</h2><p>{note}</p>{images}" if pictures else ""


def _warn_of_repeats(rows: list[Row]) -> None:
    played = [row for row in rows if row.is_finished and row.curve]
    if repeats := len(played) - len(distinct(played)):
        warnings.warn(
            f"{repeats} of the runs are left out, as each repeats another's protocol, env, steps "
            "and seed. To compare settings such as threads or fused, give each a label.",
            stacklevel=1,
        )


def _text(cell: Any) -> str:
    if isinstance(cell, int | float):
        return f"{cell:,}" if isinstance(cell, int) else number(cell)
    return "" if cell is None else cell


def as_csv(table: Table) -> str:
    """Return the table with its numbers in full, and no text that a spreadsheet would run."""
    lines = [table.columns, *table.lines]
    return score_table.to_csv([score_table.as_text(cell) for cell in line] for line in lines)


def as_html(table: Table) -> str:
    """Return the table under its title and note, with all text escaped."""
    is_number = [
        not any(isinstance(cell, str) for cell in column)
        for column in zip(*table.lines, strict=True)
    ]

    def line(tag: str, values: tuple[Any, ...]) -> str:
        starts = [f'<{tag} class="number">' if numeric else f"<{tag}>" for numeric in is_number]
        # A line must not break between a seed and its score.
        texts = [re.sub(r"(?<=\d): ", ":&nbsp;", html.escape(_text(cell))) for cell in values]
        tagged = (f"{start}{text}</{tag}>" for start, text in zip(starts, texts, strict=True))
        return f"<tr>{''.join(tagged)}</tr>"

    body = "\n".join([line("th", table.columns), *(line("td", values) for values in table.lines)])
    return f"<h2>{table.title}</h2><p>{table.note}</p><div><table>{body}</table></div>"


def as_markdown(table: Table) -> str:
    """Return the table under its title and note, with all text escaped and each row on one line."""

    def line(values: tuple[Any, ...]) -> str:
        texts = (" ".join(_text(cell).split()) for cell in values)
        plain = (re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", text) for text in texts)
        return f"| {' | '.join(plain)} |"

    head = [f"## {table.title}", "", textwrap.fill(table.note, 100), "", line(table.columns)]
    return "\n".join([*head, "|---" * len(table.columns) + "|", *map(line, table.lines), ""])
