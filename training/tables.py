"""Logs as tables, in CSV or Parquet: a row for each step, and a column for each number."""

import csv
import functools
import itertools
import re
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
from gymnasium import Space, spaces

from ..agents.networks.encoders import leaf_spaces
from ..memory import Batch
from ..memory.nest import Nest, leaves, rebuild, take
from ..wrappers.spaces import bounds

FLAGS = ("terminated", "truncated")
MOST_TITLE_LINES = 50
FAR = 2  # Times the range of an action. A noisy policy may log one that the env then clipped.
NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$"
THOUSANDS = r"^[-+]?[1-9]\d{0,2},\d{3}$"
WORDS = {"true": "1", "yes": "1", "false": "0", "no": "0"}


def column_names(space: Space, name: str, is_top: bool = True) -> list[str]:
    """Return a column's name for each number: `hour` for a Dict's key, `price_0` for an array."""
    parts: Any = getattr(space, "spaces", None)
    if parts is None:
        size = int(np.prod(space.shape or ()))
        return [name] if size == 1 else _numbered(name, size)
    is_dict = isinstance(space, spaces.Dict)
    prefix = "" if is_dict and is_top and name == "obs" else f"{name}_"
    pairs = parts.items() if is_dict else enumerate(parts)
    return [each for key, part in pairs for each in column_names(part, f"{prefix}{key}", False)]


def _plain(name: str) -> str:
    return re.sub(r"[\s.\-\[\]]+", "_", name.strip().lower()).strip("_")


def _stem(name: str) -> str:
    return re.sub(r"_\d+$", "", name)


def _numbered(stem: str, count: int) -> list[str]:
    return [f"{stem}_{i}" for i in range(count)]


def _in_order(names: list[str]) -> list[str]:
    """Sort the columns of one array by their numbers. Any others keep the file's order."""
    is_one_array = len(set(map(_stem, names))) == 1
    return sorted(names, key=lambda name: (len(name), name)) if is_one_array else names


class Table:
    """A log's columns by name, without its empty rows, and with each episode's rows together.

    Attributes:
        rows: The number of each row in the file, for messages.
    """

    def __init__(self, path: Path) -> None:
        try:
            table, self.rows, self._separator = _read(path)
        except (pa.ArrowException, UnicodeError, csv.Error) as error:
            raise ValueError(f"it cannot be read as a table in UTF-8: {error}") from None
        if not len(table):
            raise ValueError("it has no rows below its header")
        names = list(map(_plain, table.column_names))
        for name in filter(None, names):
            if names.count(name) > 1:
                raise ValueError(f"it has two columns called {name!r}. Rename or remove one.")
        # A column with no name is the index that pandas writes, or follows a last separator.
        self._columns = {
            name: column
            for name, column in zip(names, table.columns, strict=True)
            if name and not name.startswith(("unnamed:", "index_level"))
            if column.null_count < len(column) or name in ("episode", "reward")
        }
        episodes = self._column("episode")
        if episodes.null_count:
            self._refuse("episode", episodes.is_null().to_numpy(), "names no episode")
        ids = episodes.combine_chunks().dictionary_encode().indices.to_numpy()
        self._order = np.argsort(ids, kind="stable")
        self._is_last = np.diff(ids[self._order], append=-1) != 0

    def __len__(self) -> int:
        return len(self.rows)

    def _column(self, name: str) -> Any:
        if name not in self._columns:
            raise ValueError(f"it has no column {name!r}, only {', '.join(self._columns)}")
        return self._columns[name]

    def _refuse(self, name: str, is_bad: np.ndarray, fault: str) -> NoReturn:
        row = int(is_bad.argmax())
        cell = self._columns[name][row].as_py()
        shown = "is empty, and so" if cell is None else f"holds {cell!r}, which"
        raise ValueError(f"row {self.rows[row]}, column {name!r} {shown} {fault}")

    def _numbers(self, name: str, may_be_empty: Any = False) -> np.ndarray:
        """Return a column as floats, in the file's order. An empty cell becomes NaN."""
        column = self._column(name)
        if pa.types.is_nested(column.type):
            raise ValueError(f"its column {name!r} holds lists. Split it into {name}_0 and so on.")
        try:
            numbers = column.cast(pa.float64(), safe=False).to_numpy()
        except pa.ArrowException:
            numbers = self._parsed(name, pc.utf8_lower(column.cast(pa.string())))
        is_bad = ~np.isfinite(numbers) & ~(column.is_null().to_numpy() & may_be_empty)
        if is_bad.any():
            self._refuse(name, is_bad, "is not a finite number. Mend it, or remove the column.")
        return numbers

    def _parsed(self, name: str, text: Any) -> np.ndarray:
        def matches(pattern: str) -> np.ndarray:
            return pc.match_substring_regex(text, pattern).fill_null(False).to_numpy()

        text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
        for word, digit in WORDS.items():
            text = pc.if_else(pc.equal(text, word), digit, text)
        if (has_comma := matches(",")).any():
            could_be_thousands = self._separator != ";" and matches(THOUSANDS)[has_comma].all()
            if could_be_thousands or matches(r"\.").any():
                self._refuse(name, has_comma, "is ambiguous. Save numbers as in 1234.5")
            text = pc.replace_substring(text, ",", ".")
        return pc.if_else(matches(NUMBER), text, "nan").cast(pa.float64()).to_numpy()

    def _names(self, mask_key: str) -> tuple[list[str], list[str], list[str]]:
        """Return the columns of the observation, of the action and of the mask."""
        masks = [name for name in self._columns if _stem(name) == _plain(mask_key)]
        actions = [n for n in self._columns if re.match("action(_|$)", n) and n not in masks]
        taken = {"episode", "reward", *FLAGS, *masks, *actions}
        others = [name for name in self._columns if name not in taken]
        return _in_order(others), _in_order(actions), _in_order(masks)

    def spaces(self, mask_key: str) -> tuple[Space, Space]:
        """Work out the spaces from the columns, for a run that has neither an env nor a model."""
        observed, actions, _ = self._names(mask_key)
        if not (observed and actions):
            raise ValueError("it needs a column called action, and some for the observation")
        sizes: dict[str, int] = {}
        for stem in dict.fromkeys(map(_stem, observed)):
            own = [name for name in observed if _stem(name) == stem]
            is_array = len(own) == len(observed) or set(own) == set(_numbered(stem, len(own)))
            sizes |= {stem: len(own)} if is_array else dict.fromkeys(own, 1)
        boxes: Any = {stem: spaces.Box(-np.inf, np.inf, (size,)) for stem, size in sizes.items()}
        numbers = np.stack([self._numbers(name, True) for name in actions], axis=1)
        low, high = np.nanmin(numbers, axis=0), np.nanmax(numbers, axis=0)
        action_space: Space = spaces.Box(np.float32(low), np.float32(high))
        if (np.nan_to_num(numbers) % 1 == 0).all():
            start = np.minimum(low, 0).astype(int)
            action_space = spaces.MultiDiscrete(high.astype(int) + 1 - start, start=start)
            action_space = action_space[0] if len(actions) == 1 else action_space
        return spaces.Dict(boxes) if len(boxes) > 1 else boxes.popitem()[1], action_space

    def _values(self, space: Any, name: str, spare: list[str], may_be_empty: Any = False) -> Nest:
        """Return the values of a space. An array may also come from all the `spare` columns."""
        names = list(map(_plain, column_names(space, name)))
        names = [
            f"{n}_0" if n not in self._columns and f"{n}_0" in self._columns else n for n in names
        ]
        if space.shape is not None and not set(names) <= self._columns.keys():
            stems = list(map(_stem, spare))
            array = [n for n in spare if stems.count(_stem(n)) == len(names) > 1]
            is_mixed = len(set(stems)) > 1 and set(names) & set(spare)  # So one is missing.
            options = (_in_order(array),) if is_mixed else (spare, _in_order(array))
            names = next((each for each in options if len(each) == len(names)), [])
            if not names:
                raise ValueError(
                    f"its columns {', '.join(spare)} do not fit {space}. Call the right ones "
                    f"{', '.join(column_names(space, name)[:3])} and so on."
                )
        left, arrays = iter(names), []
        for leaf in leaves(leaf_spaces(space)):
            low, high = (np.broadcast_to(bound, leaf.shape).ravel() for bound in bounds(leaf))
            columns = []
            for i, own in enumerate(itertools.islice(left, len(low))):
                columns.append(numbers := self._numbers(own, may_be_empty))
                is_outside = (numbers % 1 > 0) | (numbers < low[i]) | (numbers > high[i])
                if leaf.dtype.kind == "f":  # An action far beyond its bounds is in other units.
                    margin = FAR * (float(high[i]) - float(low[i])) if name == "action" else np.inf
                    is_outside = np.maximum(low[i] - numbers, numbers - high[i]) > margin
                if is_outside.any():
                    self._refuse(own, is_outside, f"is not in {leaf}")
            stacked = np.nan_to_num(np.stack(columns, axis=1)[self._order])
            arrays.append(stacked.reshape(len(self), *leaf.shape).astype(leaf.dtype))
        return rebuild(leaf_spaces(space), arrays)

    def steps(self, observation_space: Space, action_space: Space, mask_key: str) -> Batch:
        """Return the transitions, episode by episode. Each episode's last has a flag set.

        A row's next observation is the next row's. So unless an episode's last row terminated, it
        only supplies that observation. If the table has neither flag, every episode terminates.
        """
        observed, actions, masks = self._names(mask_key)
        is_last = self._is_last[np.argsort(self._order)]
        flags = {
            name: np.nan_to_num(self._numbers(name, True))[self._order] != 0
            for name in FLAGS
            if name in self._columns
        }
        reward = self._numbers("reward", is_last)
        truncated = flags.get("truncated", np.zeros(len(self), bool))
        action = self._values(action_space, "action", actions, np.isnan(reward))
        reward = reward[self._order]
        terminated = flags.get("terminated", self._is_last & ~truncated)
        is_step = (terminated | ~(self._is_last | truncated)) & ~np.isnan(reward)
        rows = np.flatnonzero(is_step)
        following = rows + ~(terminated[rows] & self._is_last[rows])
        obs = self._values(observation_space, "obs", observed)
        legal = {}
        if masks:
            legal[mask_key] = self._values(spaces.MultiBinary(len(masks)), mask_key, masks)
        ends = terminated[rows] | (terminated[following] & ~is_step[following])
        return Batch(
            take(obs, rows), take(action, rows), reward[rows], take(obs, following), None, None,
            rows, ends, ~(ends | is_step[following]), take(legal, rows), take(legal, following),
        )  # fmt: skip


def _read(path: Path) -> tuple[Any, np.ndarray, str]:
    """Return the table, the number of each of its rows in the file, and its separator."""
    if path.suffix.lower() == ".parquet":
        table = pyarrow.parquet.read_table(path)
        return table, 1 + np.arange(len(table)), ""
    line, separator, names = _header(path)

    def on_misfit(row: Any) -> str:
        misfits.append(row)
        return "skip"

    misfits: list[Any] = []
    keys = list(map(str, range(len(names))))
    table = pyarrow.csv.read_csv(
        path,
        pyarrow.csv.ReadOptions(use_threads=False, skip_rows=line, column_names=keys),
        pyarrow.csv.ParseOptions(
            delimiter=separator, ignore_empty_lines=False, invalid_row_handler=on_misfit
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
    )
    for row in misfits:
        if row.text.strip(f" \t{separator}"):
            raise ValueError(
                f"row {row.number} has {row.actual_columns} cells, and the header {len(names)}"
            )
    trimmed = map(pc.utf8_trim_whitespace, table.columns)
    table = pa.table([pc.if_else(pc.equal(cells, ""), None, cells) for cells in trimmed], names)
    is_filled = np.any([cells.is_valid().to_numpy() for cells in table.columns], axis=0)
    numbers = line + 1 + np.arange(len(table) + len(misfits))
    numbers = numbers[~np.isin(numbers, [row.number for row in misfits])]
    return table.filter(is_filled), numbers[is_filled], separator


def _header(path: Path) -> tuple[int, str, list[str]]:
    """Find the header below any title. Returns its line, its separator and its names."""
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(itertools.islice(file, MOST_TITLE_LINES), 1):
            for separator in ",;\t|":
                names = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                if "reward" in map(_plain, names) and len(names) > 1:
                    return number, separator, names
    raise ValueError("it has no header with the columns episode, action and reward")


@functools.lru_cache(1)
def _cached(path: Path, *version: int) -> Table:
    return Table(path)


def read(source: str) -> Table:
    """Return the table in a file. A run asks several times, and it is read only once."""
    status = Path(source).stat()
    return _cached(Path(source).resolve(), status.st_ctime_ns, status.st_size)
