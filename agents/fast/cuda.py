"""Two paths for a GPU: batches sent from pinned memory, and CUDA graphs.

Neither has run on a GPU yet.
"""

import gc
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...memory.nest import Nest, leaves, map_leaves, rebuild
from ..devices import as_tensor
from ..networks.encoders import Custom
from ..rules import built_in_rule
from ..snapshot import Verdict
from . import guard
from .plain import TorchPath

WARM_UP_CALLS = 3
MOST_GRAPHS = 16  # Each keeps its working memory for itself.


class PinnedPath(TorchPath):
    """One copy from pinned memory, which is only queued: the next batch is sampled meanwhile."""

    def __init__(self) -> None:
        super().__init__("the device is a GPU; batches are sent from pinned memory")

    def call(self, agent: Any, method: Callable[..., Nest], *arrays: Nest) -> Nest:
        """Call a method of the agent with the arrays as tensors on its device."""
        packed = pack(arrays, pinned=True).to(agent.device, non_blocking=True)
        return method(*unpack(packed, arrays))


class RecordedGraph(NamedTuple):
    """A graph, with the tensors that it reads and writes."""

    graph: Any
    packed: Tensor
    outputs: Nest


class GraphPath(PinnedPath):
    """Records a method's kernels for each shape of input that recurs, and launches them as one.

    A graph replays no Python, so it knows only the built-in networks and rules.
    """

    def __init__(self, agent: Any) -> None:
        super().__init__()
        self._built = guard.blueprint(agent.online)
        self._guard = Verdict(watches_gradients=True)
        self._stream: Any = None
        self._calls = Counter[Any]()
        self._recordings: dict[Any, RecordedGraph] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Leave the graphs out of a copy.

        A copy of the agent has other weights than those that these graphs read.
        """
        return vars(self) | {"_stream": None, "_calls": Counter(), "_recordings": {}}

    def _objection(self, agent: Any) -> str:
        if agent.learning_rate != agent.config.learning_rate:
            return "a graph cannot follow a learning rate that changes"
        modules = agent.online, agent.target, agent.rule
        return (
            guard.ACTING_ON_GRIDS.replaced()
            or guard.LEARNING.replaced()
            or guard.MEAN_RULE.replaced()
            or guard.overridden_method(
                agent, "_burst", "_update", "_loss", "named_parameters", "_predict"
            )
            or self._guard.objection(self._examine, agent, *modules)
        )

    def _examine(self, agent: Any) -> str:
        # A graph knows nothing of weights that have since been moved or frozen.
        self._calls.clear()
        self._recordings.clear()
        if agent.config.recurrent:
            return "sequences change their shape from batch to batch"
        if isinstance(agent.online.encoder, Custom):
            return "a graph would freeze any branch in your own network"
        if type(agent.rule) is not type(built_in_rule(agent.config)) or "loss" in vars(agent.rule):
            return "a graph would freeze any branch in your own rule"
        changed = guard.changed_layer(agent.online, self._built, "online")
        return changed or guard.changed_layer(agent.target, self._built, "target")

    def describe(self, agent: Any) -> str:
        """Return which code the next update will run on, and why."""
        objection = self._objection(agent)
        return f"plain torch, because {objection}" if objection else "CUDA graphs, as was asked"

    def call(self, agent: Any, method: Callable[..., Nest], *arrays: Nest) -> Nest:
        """Call a method of the agent with the arrays as tensors on its device."""
        if self._objection(agent):
            return super().call(agent, method, *arrays)
        shapes = str(map_leaves(lambda array: f"{array.dtype.str}{array.shape}", arrays))
        kind = method.__name__, shapes
        if kind not in self._recordings:
            self._calls[kind] += 1
            if self._calls[kind] <= WARM_UP_CALLS or len(self._recordings) == MOST_GRAPHS:
                return self._warm_up(agent, method, arrays)
            self._recordings[kind] = self._record(agent, method, arrays)
        graph, packed, outputs = self._recordings[kind]
        packed.copy_(pack(arrays, pinned=True), non_blocking=True)
        graph.replay()
        return map_leaves(torch.clone, outputs)

    def _warm_up(self, agent: Any, method: Callable[..., Nest], arrays: Nest) -> Nest:
        """Make a real call on the stream that will record, so that torch's libraries are set up."""
        self._stream = self._stream or torch.cuda.Stream(agent.device)
        main = torch.cuda.current_stream(agent.device)
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            outputs = super().call(agent, method, *arrays)
        main.wait_stream(self._stream)
        return outputs

    def _record(self, agent: Any, method: Callable[..., Nest], arrays: Nest) -> RecordedGraph:
        gc.collect()  # Freeing another agent's graph in the middle would spoil this one.
        graph = torch.cuda.CUDAGraph()
        with torch.inference_mode(False), _own_workspace():  # Later calls may be in any mode.
            packed = pack(arrays, pinned=False).to(agent.device)
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                outputs = method(*unpack(packed, arrays))
        return RecordedGraph(graph, packed, outputs)


@contextmanager
def _own_workspace() -> Iterator[None]:
    """Give cuBLAS a workspace for one graph.

    As torch.compile does: cuBLAS then works in the graph's memory, which nothing else frees.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


ALIGNMENT = 256  # Bytes. Kernels are chosen by their inputs' alignment, and may round differently.


def pack(arrays: Nest, pinned: bool) -> Tensor:
    """Copy arrays into one block of bytes.

    Torch reuses a pinned block only once the copy from it is done.
    """
    parts = leaves(arrays)
    packed = torch.empty(sum(map(_room, parts)), dtype=torch.uint8, pin_memory=pinned)
    for array, place in zip(parts, _places(packed.numpy(), parts), strict=True):
        place.view(array.dtype).reshape(array.shape)[...] = array
    return packed


def unpack(packed: Tensor, arrays: Nest) -> Nest:
    """Views of `packed`, arranged and typed like the `arrays` that went into it."""
    parts = leaves(arrays)
    views = (
        place.view(as_tensor(np.empty(0, array.dtype)).dtype).view(array.shape)
        for array, place in zip(parts, _places(packed, parts), strict=True)
    )
    return rebuild(arrays, views)


def _room(array: np.ndarray) -> int:
    return -(-array.nbytes // ALIGNMENT) * ALIGNMENT


def _places(packed: Any, parts: list[np.ndarray]) -> Iterator[Any]:
    start = 0
    for array in parts:
        yield packed[start : start + array.nbytes]
        start += _room(array)
