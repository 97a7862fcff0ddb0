"""`run.envs`, through which a callback reads and changes the envs that train."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import RunError


class Envs:
    """The copies of the training env, with the methods of a Gymnasium vector env.

    A checkpoint keeps each call and assignment, and a resume repeats them at their own steps. So
    their arguments must be plain data. Validation and the test play envs of their own.
    """

    def __init__(self, copies: Any, refusal: str = "") -> None:
        self.clock = 0  # The player's.
        self.history: list[list[Any]] = []  # Each is a clock, a method, its arguments and a count.
        self._copies = copies
        self._refusal = refusal

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Return each copy's value of an attribute of the env or of a wrapper."""
        self._require(name)
        return self._copies.call("users_attribute", name)

    def set_attr(self, name: str, values: Any) -> None:
        """Give every copy this value or, from a list or tuple, each copy its own."""
        self._require(name)
        self._record("set", [name, values])
        self._copies.set_attr("assignment", _pairs(name, values, self._copies.num_envs))

    def call(self, name: str, *arguments: Any, **options: Any) -> tuple[Any, ...]:
        """Call a method of each copy, and return the results."""
        self._require(name)
        self._record("call", [name, arguments, options])
        return self._copies.call("users_call", name, arguments, options)

    def _require(self, name: str) -> None:
        if self._refusal:
            raise RunError(f"run.envs is not available, because {self._refusal}")
        if not all(self._copies.call("has_users_attribute", name)):
            raise AttributeError(f"neither the env nor any of its wrappers has {name!r}")

    def _record(self, method: str, arguments: list[Any]) -> None:
        if not _is_plain(arguments):
            raise TypeError(
                f"a resume could not repeat this {method} of {arguments[0]!r}. Pass numbers, text, "
                "arrays, lists or dicts, and let the env build any object from them."
            )
        self.history.append([self.clock, method, copy.deepcopy(arguments), 1])

    def shorten(self, clock: int) -> None:
        """Merge what came before `clock`, at which a replay begins, where that changes nothing."""
        kept: list[list[Any]] = []
        for entry in self.history:
            last = kept[-1] if kept and entry[0] < clock and kept[-1][1] == entry[1] else None
            if last and entry[1] == "set" and last[2][0] == entry[2][0]:
                kept[-1] = entry
            elif last and entry[1] == "call" and str(last[2]) == str(entry[2]):
                kept[-1] = [*last[:3], last[3] + entry[3]]
            else:
                kept.append(entry)
        self.history = kept

    def repeat(self, entries: list[list[Any]]) -> None:
        """Do again what these entries of `history` did."""
        for _, method, arguments, count in copy.deepcopy(entries):
            if method == "set":
                self._copies.set_attr(
                    "assignment", _pairs(arguments[0], arguments[1], self._copies.num_envs)
                )
            for _ in range(count if method == "call" else 0):
                self._copies.call("users_call", *arguments)


def _pairs(name: Any, values: Any, count: Any) -> list[tuple[str, Any]]:
    each = values if isinstance(values, list | tuple) else [values] * count
    if len(each) != count:
        raise ValueError(
            f"set_attr takes a list as one value for each of {count} copies, not {len(each)}. To "
            f"give each the whole list, pass [values] * {count}."
        )
    return [(name, value) for value in each]


def _is_plain(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(map(_is_plain, value.items()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, int | float | str | None)
