"""The result of a `state_dict` as JSON and safetensors, so that a checkpoint needs no pickle."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import RunError

# Anything that JSON lacks is written as a table with one of these keys.
TENSOR = "<tensor>"
ARRAY = "<array>"
ITEMS = "<items>"
DEQUE = "<deque>"
COLLECTIONS = {"<tuple>": tuple, "<set>": set}


def flatten(value: Any, tensors: dict[str, Tensor], path: str) -> Any:
    """`value` as JSON holds it. Its tensors and arrays go into `tensors`."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, int | float | str | None):
        return value
    if isinstance(value, Tensor):
        return {TENSOR: _keep(value, tensors)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {ARRAY: _keep(torch.from_numpy(value.copy()), tensors)}
    if isinstance(value, list):
        return [flatten(part, tensors, path) for part in value]
    if isinstance(value, deque):
        return {DEQUE: [flatten(list(value), tensors, path), value.maxlen]}
    if isinstance(value, Mapping):
        return _flatten_table(value, tensors, path)
    for mark, kind in COLLECTIONS.items():
        if isinstance(value, kind):
            return {mark: flatten(list(value), tensors, path)}
    raise RunError(
        f"a checkpoint cannot hold {path}, which is a {type(value).__name__}. Let state_dict "
        "return only numbers, text, arrays, tensors, and lists or dicts of them."
    )


def _keep(tensor: Tensor, tensors: dict[str, Tensor]) -> str:
    name = str(len(tensors))
    tensors[name] = tensor
    return name


def _flatten_table(table: Mapping[Any, Any], tensors: dict[str, Tensor], path: str) -> Any:
    values = [flatten(part, tensors, f"{path}[{key!r}]") for key, part in table.items()]
    if all(isinstance(key, str) and not key.startswith("<") for key in table):
        return dict(zip(table, values, strict=True))
    return {ITEMS: [flatten(list(table), tensors, path), values]}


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
    if mark in (TENSOR, ARRAY):
        tensor = tensors[str(content)]
        return tensor if mark == TENSOR else tensor.numpy()
    if mark == ITEMS:
        return dict(zip(*table[ITEMS], strict=True))
    return deque(*table[DEQUE]) if mark == DEQUE else table
