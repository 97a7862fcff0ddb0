"""Text and numbers in the cells of a CSV file, as spreadsheets read and write them."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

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
    """The cell as it looks: with plain spaces, none around it, and no apostrophe in front."""
    return cell.replace("\N{NO-BREAK SPACE}", " ").strip().removeprefix("'")


def to_csv(lines: Iterable[Sequence[Any]]) -> str:
    """The lines as CSV, with every cell as it is given."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue()


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The decimal marks that these numbers use beyond doubt."""
    marks = set()
    for cell in map(_with_plain_minus, cells):
        if not AMBIGUOUS.fullmatch(cell):
            marks |= MARKS & set(_without_thousands(cell))
    return marks


def number(cell: str, marks: set[str], is_whole: bool = False) -> float:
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
