"""Nests: arrays arranged in dicts and tuples, as Gymnasium's Dict and Tuple spaces give them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

Nest = Any


def map_leaves(function: Callable[..., Any], nest: Nest, *others: Nest) -> Nest:
    """Apply `function` to the matching leaves of several nests. None is a nest with no leaves."""
    if type(nest) is np.ndarray:
        return function(nest, *others)
    if isinstance(nest, Mapping):
        return {k: map_leaves(function, v, *[o[k] for o in others]) for k, v in nest.items()}
    if isinstance(nest, tuple):
        parts = [map_leaves(function, *part) for part in zip(nest, *others, strict=True)]
        return nest._make(parts) if hasattr(nest, "_make") else tuple(parts)
    return None if nest is None else function(nest, *others)


def leaves(nest: Nest) -> list[Any]:
    """Return the arrays in a nest, in order."""
    found: list[Any] = []
    map_leaves(found.append, nest)
    return found


def rebuild(template: Nest, values: Iterable[Any]) -> Nest:
    """Arrange `values` in the form of `template`. This undoes `leaves`."""
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), template)


def take(nest: Nest, index: Any) -> Nest:
    """Return the same nest, with each array indexed."""
    return map_leaves(lambda leaf: leaf[index], nest)
