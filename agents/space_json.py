"""Gymnasium spaces as JSON, for the model file."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces


def space_to_json(space: Any) -> dict[str, Any]:
    """A description from which `space_from_json` makes an equal space."""
    if isinstance(space, spaces.Dict):
        return {"dict": [[key, space_to_json(part)] for key, part in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"tuple": [space_to_json(part) for part in space]}
    if isinstance(space, spaces.MultiBinary):
        return {"binary": space.shape}
    if isinstance(space, spaces.Box):
        low, high = (_compact(bound) for bound in (space.low, space.high))
        return {"box": space.shape, "low": low, "high": high, "dtype": space.dtype.name}
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return {"discrete": sizes.tolist(), "start": space.start.tolist(), "dtype": space.dtype.name}


def _compact(bound: np.ndarray) -> Any:
    return bound.flat[0].item() if bound.size and (bound == bound.flat[0]).all() else bound.tolist()


def space_from_json(data: dict[str, Any]) -> Space:
    """The inverse of `space_to_json`."""
    if "dict" in data:
        return spaces.Dict([(key, space_from_json(part)) for key, part in data["dict"]])
    if "tuple" in data:
        return spaces.Tuple(map(space_from_json, data["tuple"]))
    if "binary" in data:
        return spaces.MultiBinary(data["binary"][0] if len(data["binary"]) == 1 else data["binary"])
    if "box" in data:
        low, high = (np.full(data["box"], data[key], data["dtype"]) for key in ("low", "high"))
        return spaces.Box(low, high, dtype=data["dtype"])
    kind = spaces.Discrete if isinstance(data["discrete"], int) else spaces.MultiDiscrete
    return kind(data["discrete"], start=data["start"], dtype=data["dtype"])
