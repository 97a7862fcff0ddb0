"""Choosing a device, and two opt-in ways to keep a GPU busy. Neither has run on a GPU yet."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..memory.nest import Nest, leaves, map_leaves

WARM_UP_UPDATES = 3


def find_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = str(name).partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise ValueError(f"torch finds no GPU called {name}. Use the device cpu or auto.")
    return torch.device(name)


class Uploader:
    """Turns arrays into tensors on the device. Frames cross as uint8.

    From pinned memory the copy is queued on a stream of its own and returns at once, so the next
    batch is sampled and sent while the GPU still learns from this one.
    """

    def __init__(self, device: torch.device, pinned: bool) -> None:
        self._device, self._is_cpu = device, device.type == "cpu"
        self._stream = torch.cuda.Stream(device) if pinned and not self._is_cpu else None

    def __call__(self, arrays: Nest) -> Nest:
        return None if arrays is None else map_leaves(self._tensor, arrays)

    def _tensor(self, array: np.ndarray) -> Tensor:
        usable = array.flags.writeable and min(array.strides, default=0) >= 0
        tensor = torch.from_numpy(array if usable else array.copy())
        if self._stream is None:
            return tensor if self._is_cpu else tensor.to(self._device)
        learning = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(self._stream):
            tensor = tensor.pin_memory().to(self._device, non_blocking=True)
        learning.wait_stream(self._stream)
        tensor.record_stream(learning)
        return tensor


class GraphedUpdate:
    """Records an update's kernels once, and replays them with one launch."""

    def __init__(self, update: Callable[..., tuple[Tensor, Tensor]]) -> None:
        self._update, self._calls = update, 0
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: Any) -> tuple[Tensor, Tensor]:
        self._calls += 1
        if self._calls <= WARM_UP_UPDATES:
            return self._on_side_stream(inputs)
        if self._graph is None:
            self._inputs, self._graph = map_leaves(torch.clone, inputs), torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._outputs = self._update(*self._inputs)
        if [x.shape for x in leaves(inputs)] != [x.shape for x in leaves(self._inputs)]:
            raise ValueError("with cuda_graph, every batch must have the size of the first")
        map_leaves(Tensor.copy_, self._inputs, inputs)
        self._graph.replay()
        return map_leaves(torch.clone, self._outputs)

    def _on_side_stream(self, inputs: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
        """Torch asks for this before a recording. These are real updates."""
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            outputs = self._update(*inputs)
        torch.cuda.current_stream().wait_stream(side)
        return outputs
