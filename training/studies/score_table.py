"""A table of scores as a CSV file, which people also open and save in spreadsheets."""

import csv
import dataclasses
import io
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from .. import files
from ..errors import RunError
from .rows import Row

REQUIRED = tuple(name for name in Row._fields if name != "label")
NUMBERS = ("steps", "seed", "score", "seconds")
DELIMITERS = ",;\t"
# A line's cells, by the name of our column or by the position of one that the user added.
Record = dict[Any, Any]


@dataclasses.dataclass
class Entry:
    """A row, and its cells in the user's own columns."""

    row: Row
    added: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Sheet:
    """All that a table's file holds, so that adding a row loses nothing that the user wrote."""

    entries: list[Entry] = dataclasses.field(default_factory=list)
    added_columns: list[str] = dataclasses.field(default_factory=list)
    title: str = ""  # The lines above the header.


def read_table(path: Path) -> list[Row]:
    """Return the rows of a table.

    Whatever cannot be read beyond doubt is refused, with its line.
    """
    return [entry.row for entry in _read(path).entries]


def write_table(rows: Iterable[Row], path: Path) -> None:
    """Write a new table. It has a column of labels only if a row has a label."""
    _write(Sheet([Entry(row) for row in rows]), path)


def add_to_table(rows: list[Row], path: Path) -> None:
    """Add rows to a table, which keeps the user's own columns and title.

    A new row replaces its run's old one, unless only the old one is finished or has a curve.
    """
    sheet = _read(path) if path.exists() else Sheet()
    held = {entry.row.key: entry for entry in sorted(sheet.entries, key=lambda e: e.row.rank)}
    for row in rows:
        if row.key not in held:
            held[row.key] = Entry(row, [""] * len(sheet.added_columns))
            sheet.entries.append(held[row.key])
        elif row.rank >= held[row.key].row.rank:
            held[row.key].row = row
    _write(sheet, path)


# Writing


def _write(sheet: Sheet, path: Path) -> None:
    has_labels = any(entry.row.label for entry in sheet.entries)
    columns = Row._fields if has_labels else REQUIRED
    lines = [[*columns, *sheet.added_columns]]
    for entry in sorted(sheet.entries, key=lambda entry: entry.row.key):
        record = _as_record(entry.row)
        lines.append([*(as_text(record[name]) for name in columns), *entry.added])
    files.write_text(path, sheet.title + to_csv(lines))


def _as_record(row: Row) -> Record:
    points = " ".join(f"{point:.4g}" for point in row.curve)
    return row._asdict() | {"score": row.score and round(row.score, 4), "curve": f"[{points}]"}


# Reading


def _read(path: Path) -> Sheet:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            return _parse(file.readlines())
    except UnicodeDecodeError:
        raise RunError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from None
    except ValueError as error:
        raise RunError(f"cannot read the table of scores {path}: {error}") from None


def _parse(lines: list[str]) -> Sheet:
    header_line, delimiter, header = _find_header(lines)
    columns = _columns(header, header_line)
    records = _records(lines, header_line, delimiter, columns)
    added = [column for column in columns if isinstance(column, int)]
    marks = decimal_marks(bare(record[name]) for record in records.values() for name in NUMBERS)
    entries = []
    for line, record in records.items():
        try:
            row = _as_row(record, marks, delimiter)
        except ValueError as error:
            raise ValueError(f"line {line}: {error}") from None
        entries.append(Entry(row, [record[column] or "" for column in added]))
    # Excel's hint at the delimiter would be untrue once the table is written with commas.
    title = [line for line in lines[: header_line - 1] if not line.startswith("sep=")]
    return Sheet(entries, [header[column] for column in added], "".join(title))


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """Return the number, the delimiter and the cells of the first line that names our columns."""
    nearest = "it has no header"
    fewest_missing = len(REQUIRED)
    for number, line in enumerate(lines, 1):
        for delimiter in DELIMITERS:
            try:
                header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            except csv.Error:
                continue
            names = set(map(_column_name, header))
            missing = [name for name in REQUIRED if name not in names]
            if not missing:
                return number, delimiter, header
            if len(missing) < fewest_missing:
                fewest_missing = len(missing)
                nearest = f"line {number}: the header lacks {', '.join(missing)}"
    raise ValueError(
        f"{nearest}. It needs the columns {', '.join(REQUIRED)}, "
        "with commas, semicolons or tabs between them."
    )


def _column_name(cell: str) -> str:
    return cell.strip().lower()


def _columns(header: list[str], line: int) -> list[str | int]:
    """Return each column's place.

    A user's columns go by their position, since they may have the same name or none.
    """
    names = [_column_name(cell) for cell in header]
    for name in Row._fields:
        if names.count(name) > 1:
            raise ValueError(f"line {line}: two columns are called {name}. Rename one of them.")
    return [name if name in Row._fields else place for place, name in enumerate(names)]


def _records(
    lines: list[str], header_line: int, delimiter: str, columns: list[str | int]
) -> dict[int, Record]:
    """Return the rows by their line numbers, without empty ones and repeated headers."""
    reader = csv.DictReader(
        lines[header_line:], columns, delimiter=delimiter, skipinitialspace=True, strict=True
    )
    records = {}
    try:
        for record in reader:
            line = header_line + reader.line_num
            if not _is_filler(record):
                _require_aligned(record, line)
                records[line] = record
    except csv.Error as error:
        line = header_line + reader.line_num + 1
        raise ValueError(f"line {line}: {error}. Check the quotes from there on.") from None
    return records


def _is_filler(record: Record) -> bool:
    texts = [cell for cell in record.values() if isinstance(cell, str)] + record.get(None, [])
    is_header = all(_column_name(record[name] or "") == name for name in REQUIRED)
    return is_header or not "".join(texts).strip()


def _require_aligned(record: Record, line: int) -> None:
    """DictReader files surplus cells under None, and gives None for cells that are missing."""
    if "".join(record.get(None, [])).strip():
        raise ValueError(
            f"line {line}: it has more cells than the header. Name the added column, or put "
            "quotes around a cell that holds the delimiter."
        )
    if missing := [name for name in REQUIRED if record[name] is None]:
        raise ValueError(f"line {line}: it has no {', '.join(missing)}. Complete or remove it.")


def _as_row(record: Record, marks: set[str], delimiter: str) -> Row:
    text = {name: bare(record.get(name) or "") for name in Row._fields}
    for name in ("protocol", "env", "steps", "seed", "status"):
        if not text[name]:
            raise ValueError(f"its {name} is empty. Fill it in, or remove the line.")
    # We write commas between cells and points in scores, so such a table needs no other proof.
    score_marks = marks or ({"."} if delimiter == "," else set())
    return Row(
        protocol=text["protocol"],
        env=text["env"],
        steps=_whole_number("steps", text["steps"], marks),
        seed=_whole_number("seed", text["seed"], marks),
        status=_status(text["status"]),
        kind=text["kind"].lower(),
        score=_figure("score", text["score"], score_marks),
        seconds=_figure("seconds", text["seconds"], score_marks),
        curve=_curve(text["curve"], marks),
        label=text["label"],
    )


def _status(text: str) -> str:
    """Return a status.

    Its first word as we write it, however it was typed. A cause after it stays as it is.
    """
    state, colon, cause = text.partition(":")
    return unicodedata.normalize("NFKC", state).lower().rstrip(". ") + colon + cause


def _number(name: str, text: str, marks: set[str], is_whole: bool = False) -> float:
    try:
        return read_number(text, marks, is_whole)
    except ValueError as error:
        raise ValueError(f"the {name} {text!r} {error}") from None


def _whole_number(name: str, text: str, marks: set[str]) -> int:
    return int(_number(name, text, marks, is_whole=True))


def _figure(name: str, text: str, marks: set[str]) -> float | None:
    """Return a cell's number, or None for an empty cell or NaN."""
    value = _number(name, text, marks) if text else math.nan
    return None if math.isnan(value) else value


def _curve(text: str, marks: set[str]) -> tuple[float, ...]:
    """Read a curve.

    A spreadsheet sees a curve as text, so its points keep their decimal points.
    """
    if text.startswith("[") and not text.endswith("]"):
        raise ValueError("its curve has no closing bracket. Complete it, or empty the cell.")
    points = text.replace(",", ".") if "," in marks else text
    try:
        return tuple(map(float, points.strip("[]").split()))
    except ValueError:
        raise ValueError(f"the curve {text!r} must be numbers with spaces between them.") from None


FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
MARKS = {".", ","}
# Such as 1,234 or 1.234: the mark may stand before decimals, or between thousands.
AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}(?P<mark>[.,])\d{3}")
# Such as 1,234.5 or 1.000.000 or 1 234,5.
IN_THOUSANDS = re.compile(
    r"[+-]?[1-9]\d{0,2}(?P<separator>[.,'\s])\d{3}((?P=separator)\d{3})*"
    r"((?!(?P=separator))[.,]\d+)?"
)


def as_text(cell: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell


def bare(cell: str) -> str:
    """Return the cell as it looks: with plain spaces, trimmed, and with no apostrophe first."""
    return cell.replace("\N{NO-BREAK SPACE}", " ").strip().removeprefix("'")


def to_csv(lines: Iterable[Sequence[Any]]) -> str:
    """Return the lines as CSV, with every cell as it is given."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue()


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """Return the decimal marks that these numbers use beyond doubt."""
    marks = set()
    for cell in map(_with_plain_minus, cells):
        if not AMBIGUOUS.fullmatch(cell):
            marks |= MARKS & set(_without_thousands(cell))
    return marks


def read_number(cell: str, marks: set[str], is_whole: bool = False) -> float:
    """Read a number in a table whose other numbers have the decimal `marks`.

    The message of its ValueError says what is wrong with the cell and how to fix it.
    """
    text = _with_plain_minus(cell)
    doubtful = AMBIGUOUS.fullmatch(text)
    if not doubtful:
        text = _without_thousands(text)
    elif marks != {doubtful["mark"]}:
        as_thousands = text.replace(doubtful["mark"], "")
        # The other mark stands between thousands in a whole number. In a score, it may instead
        # be the decimal mark of a row that came from another table.
        if not (is_whole and len(marks) == 1):
            as_decimals = text.replace(",", ".") + "0"
            raise ValueError(f"can be read in two ways. Write {as_thousands} or {as_decimals}.")
        text = as_thousands
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        raise ValueError("is not a number. Write it in plain digits.") from None
    if is_whole and not value.is_integer():
        raise ValueError("is not a whole number. Correct it.")
    return value


def _with_plain_minus(text: str) -> str:
    return text.replace("\N{MINUS SIGN}", "-")


def _without_thousands(text: str) -> str:
    match = IN_THOUSANDS.fullmatch(text)
    return text.replace(match["separator"], "") if match else text
