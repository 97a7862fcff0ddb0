"""Choosing a device, and three ways to call a function of tensors on it with arrays.

Frames cross as uint8. None of this has run on a GPU yet.
"""

import gc
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..configs import AgentConfig
from ..memory.nest import Nest, map_leaves
from .packing import as_tensor, pack, unpack

WARM_UP_CALLS = 3
MOST_GRAPHS = 16  # Each keeps its working memory for itself.


def find_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = str(name).partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise ValueError(f"torch finds no GPU called {name}. Use the device cpu or auto.")
    return torch.device(name)


def make_runner(
    device: torch.device, config: AgentConfig, weights: list[Tensor], is_custom: bool
) -> "Plain":
    """A graph replays no Python, so it would freeze any branch in a user's own encoder."""
    if device.type == "cpu" or not (config.cuda_graph or config.cuda_pinned):
        return Plain(device)
    return Graphed(device, weights) if config.cuda_graph and not is_custom else Pinned(device)


class Plain:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __call__(self, function: Callable[..., Nest], *arrays: Nest) -> Nest:
        return function(*map_leaves(lambda array: as_tensor(array).to(self._device), arrays))


class Pinned(Plain):
    """One copy from pinned memory, which is only queued: the next batch is sampled meanwhile."""

    def __call__(self, function: Callable[..., Nest], *arrays: Nest) -> Nest:
        packed = pack(arrays, pinned=True).to(self._device, non_blocking=True)
        return function(*unpack(packed, arrays))


class Recording(NamedTuple):
    graph: Any
    packed: Tensor
    outputs: Nest


class Graphed(Pinned):
    """Records a method's kernels for each shape of input that recurs, and launches them as one."""

    def __init__(self, device: torch.device, weights: list[Tensor]) -> None:
        super().__init__(device)
        self._weights, self._stream = weights, torch.cuda.Stream(device)
        self._calls, self._recordings = Counter[Any](), dict[Any, Recording]()

    def __reduce__(self) -> Any:
        """A copy of the agent has other weights than those that these graphs read."""
        return Graphed, (self._device, self._weights)

    def __call__(self, function: Callable[..., Nest], *arrays: Nest) -> Nest:
        shapes = str(map_leaves(lambda array: f"{array.dtype.str}{array.shape}", arrays))
        # A graph knows nothing of weights that have since been moved or frozen.
        kind = function.__name__, shapes, *((w.data_ptr(), w.requires_grad) for w in self._weights)
        if kind not in self._recordings:
            self._calls[kind] += 1
            if self._calls[kind] <= WARM_UP_CALLS or len(self._recordings) == MOST_GRAPHS:
                return self._warm_up(function, arrays)
            self._recordings[kind] = self._record(function, arrays)
        graph, packed, outputs = self._recordings[kind]
        packed.copy_(pack(arrays, pinned=True), non_blocking=True)
        graph.replay()
        return map_leaves(torch.clone, outputs)

    def _warm_up(self, function: Callable[..., Nest], arrays: Nest) -> Nest:
        """A real call, on the stream that will record, so that torch's libraries are set up."""
        main = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            outputs = super().__call__(function, *arrays)
        main.wait_stream(self._stream)
        return outputs

    def _record(self, function: Callable[..., Nest], arrays: Nest) -> Recording:
        gc.collect()  # Freeing another agent's graph in the middle would spoil this one.
        graph, stream = torch.cuda.CUDAGraph(), self._stream
        with torch.inference_mode(False), _own_workspace():  # Later calls may be in any mode.
            packed = pack(arrays, pinned=False).to(self._device)
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                outputs = function(*unpack(packed, arrays))
        return Recording(graph, packed, outputs)


@contextmanager
def _own_workspace() -> Iterator[None]:
    """As torch.compile does: cuBLAS then works in the graph's memory, which nothing else frees."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
