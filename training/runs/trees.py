"""The result of a `state_dict` as JSON and safetensors, so that a checkpoint needs no pickle."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import RunError, describe

# Anything that JSON lacks is written as a table with one of these keys.
TENSOR = "<tensor>"
ARRAY = "<array>"
ITEMS = "<items>"
DEQUE = "<deque>"
SCALAR = "<scalar>"
COLLECTIONS = {"<tuple>": tuple, "<set>": set, "<frozenset>": frozenset}
TABLES = {"<Counter>": Counter, "<OrderedDict>": OrderedDict}
DEFAULTS = {f"<defaultdict {kind.__name__}>": kind for kind in (int, float, list, dict, set)}

Keys = tuple[Any, ...]  # The way to a value through nested tables.


def flatten(
    value: Any, tensors: dict[str, Tensor], keys: Keys = (), lost: dict[Keys, str] | None = None
) -> Any:
    """Return `value` as JSON holds it. Its tensors and arrays go into `tensors`.

    What cannot be saved raises an error. With `lost`, it is left out and noted there instead.
    """
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return {SCALAR: [value.dtype.name, value.item()]}
    if isinstance(value, int | float | str | None):
        return value
    if isinstance(value, Tensor) and value.layout == torch.strided:
        return {TENSOR: _keep(value, tensors)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {ARRAY: _keep(torch.from_numpy(value.copy()), tensors)}
    if isinstance(value, list):
        return [flatten(part, tensors, keys) for part in value]
    if isinstance(value, deque):
        return {DEQUE: [flatten(list(value), tensors, keys), value.maxlen]}
    if isinstance(value, Mapping):
        return _flatten_table(value, tensors, keys, lost)
    for mark, kind in COLLECTIONS.items():
        if isinstance(value, kind):
            return {mark: flatten(list(value), tensors, keys)}
    own_keys = keys[keys.index("states") + 1 :] if "states" in keys else keys
    entry = "".join(f"[{key!r}]" for key in own_keys[1:])
    if isinstance(value, Exception) and not entry:
        raise RunError(f"the state_dict of {own_keys[0]} raised {describe(value)}.")
    raise RunError(
        f"a checkpoint cannot hold the state of {own_keys[0]}{entry}, since it cannot save any "
        f"{type(value).__name__}. Let state_dict return only numbers, text, arrays, tensors, and "
        "lists or dicts of them."
    )


def _keep(tensor: Tensor, tensors: dict[str, Tensor]) -> str:
    name = str(len(tensors))
    tensors[name] = tensor
    return name


def _flatten_table(
    table: Mapping[Any, Any], tensors: dict[str, Tensor], keys: Keys, lost: dict[Keys, str] | None
) -> Any:
    has_plain_keys = all(isinstance(key, str) and not key.startswith("<") for key in table)
    kept = {}
    for key, part in table.items():
        try:
            kept[key] = flatten(part, tensors, (*keys, key), lost if has_plain_keys else None)
        except RunError as error:
            if lost is None or not has_plain_keys:
                raise
            lost[*keys, key] = str(error)
    flat = kept if has_plain_keys else {ITEMS: [flatten([*kept], tensors, keys), [*kept.values()]]}
    factory = getattr(table, "default_factory", None)
    marks = (mark for mark, kind in (TABLES | DEFAULTS).items() if kind is (factory or type(table)))
    mark = None if type(table) is dict else next(marks, None)
    return {mark: flat} if mark else flat


def unflatten(value: Any, tensors: dict[str, Tensor]) -> Any:
    """The inverse of `flatten`. Tensors come back on the CPU."""
    if isinstance(value, list):
        return [unflatten(part, tensors) for part in value]
    if not isinstance(value, dict):
        return value
    table = {key: unflatten(part, tensors) for key, part in value.items()}
    mark, content = next(iter(table.items()), ("", None))
    if mark in COLLECTIONS:
        return COLLECTIONS[mark](content)
    if mark in TABLES:
        return TABLES[mark](content)
    if mark in DEFAULTS:
        return defaultdict(DEFAULTS[mark], table[mark])
    if mark == SCALAR:
        return np.dtype(table[SCALAR][0]).type(table[SCALAR][1])
    if mark in (TENSOR, ARRAY):
        tensor = tensors[str(content)]
        return tensor if mark == TENSOR else tensor.numpy()
    if mark == ITEMS:
        return dict(zip(*table[ITEMS], strict=True))
    return deque(*table[DEQUE]) if mark == DEQUE else table
