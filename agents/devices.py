"""Choosing a device, and putting arrays on it."""

import warnings

import numpy as np
import torch
from torch import Tensor

from ..memory.nest import Nest, map_leaves


def find_device(name: str | torch.device) -> torch.device:
    """Return the device called `name`, where "auto" is a GPU if there is one that works."""
    if name == "auto":
        try:
            return find_device("cuda" if torch.cuda.is_available() else "cpu")
        except ValueError as error:
            warnings.warn(f"Using the CPU, because {error}", stacklevel=1)
            return torch.device("cpu")
    kind, _, index = str(name).partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise ValueError(f"torch finds no GPU called {name}. Use the device cpu or auto.")
    try:
        torch.ones(1, device=name).add_(1).item()
    except RuntimeError as error:
        raise ValueError(
            f"this build of torch cannot compute on {name} ({str(error).splitlines()[0]}). "
            "Install one that supports the card, or use the device cpu."
        ) from None
    return torch.device(name)


def as_tensor(array: np.ndarray) -> Tensor:
    """A tensor that shares the array's memory, where torch can."""
    usable = array.flags.writeable and min(array.strides, default=0) >= 0
    return torch.from_numpy(array if usable else array.copy())


def on_device(arrays: Nest, device: torch.device) -> Nest:
    """The arrays as tensors of the same dtypes, so frames cross to a GPU as bytes."""
    tensors = map_leaves(lambda array: as_tensor(np.asarray(array)), arrays)
    return tensors if device.type == "cpu" else map_leaves(lambda t: t.to(device), tensors)
