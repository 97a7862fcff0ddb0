"""Writing an agent's Q-function as a file that runs without Relive."""

import copy
import importlib.util
import io
import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from ..memory.atomic import replacing
from ..memory.nest import Nest, map_leaves
from .networks import QNetwork
from .networks.encoders import example_batch
from .networks.images import Image, Pixels

OUTPUTS = ("q_values", "next_state")
STATE = "state"
SETUP = "relive_env_setup"


class QValues(nn.Module):
    """From a batch of observations, in their space's dtypes, to (rows, actions) Q-values."""

    def __init__(self, network: QNetwork) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).cpu().requires_grad_(False)
        for tensor in self.network.parameters():
            tensor.data = tensor.data.contiguous()
        for module in self.network.modules():
            if isinstance(module, Image):
                module.shortcut = None
            if isinstance(module, Pixels):
                module.uses_bfloat16 = False  # Few runtimes have it, and the weights are float32.

    def forward(self, obs: Nest) -> Tensor:
        return self.network.values(self.network(obs))


class RecurrentQValues(QValues):
    """It also takes the state, which is zeros at an episode's start, and gives the next."""

    def forward(self, obs: Nest, state: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        outputs, state = self.network.step(obs, state)
        return self.network.values(outputs), state


def write(
    network: QNetwork, space: Space, env_setup: dict[str, Any], path: str | os.PathLike[str]
) -> None:
    """The path's suffix chooses the format. `env_setup` is stored beside the graph, as JSON."""
    encode = {".onnx": _as_onnx, ".pt2": _as_pt2}.get(Path(path).suffix.lower())
    if encode is None:
        raise ValueError(f"an agent is exported as .onnx or .pt2, not as {Path(path).name}")
    example = {"obs": example_batch(space)}
    if network.core is not None:
        example[STATE] = torch.zeros(2, network.core.hidden_size)
    module = RecurrentQValues(network) if STATE in example else QValues(network)
    with replacing(path) as file, _quietly():
        file.write(encode(module.eval(), example, json.dumps(env_setup)))


def _any_batch_size(example: dict[str, Nest]) -> tuple[Nest, ...]:
    rows = torch.export.Dim("rows")
    return map_leaves(lambda _: {0: rows}, tuple(example.values()))


def _as_pt2(module: QValues, example: dict[str, Nest], setup: str) -> bytes:
    arguments = tuple(example.values())
    program = torch.export.export(module, arguments, dynamic_shapes=_any_batch_size(example))
    program._example_inputs = None  # They would be stored as a pickle.
    for graph in program.graph_module.modules():
        for node in graph.graph.nodes if isinstance(graph, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # It names files of this machine.
    file = io.BytesIO()
    torch.export.save(program, file, extra_files={SETUP: setup})
    return file.getvalue()


def _as_onnx(module: QValues, example: dict[str, Nest], setup: str) -> bytes:
    if not importlib.util.find_spec("onnxscript"):
        raise ValueError("ONNX needs a package: pip install 'relive-rl[onnx]'. A .pt2 does not.")
    names = input_names(example["obs"])
    if STATE in example:  # A Dict observation may have a part of that name.
        names.append(f"recurrent_{STATE}" if STATE in names else STATE)
    program: Any = torch.onnx.export(
        module,
        kwargs=example,  # As an argument, a dict would be taken for keyword arguments.
        input_names=names,
        output_names=list(OUTPUTS[: len(example)]),
        dynamic_shapes=_any_batch_size(example),
        dynamo=True,
        verbose=False,
    )
    for graph in (program.model.graph, *program.model.functions.values()):
        for node in graph.all_nodes():
            node.metadata_props.clear()  # Their stack traces name files of this machine.
    program.model.metadata_props[SETUP] = setup
    return program.model_proto.SerializeToString()


def input_names(example: Nest, path: tuple[str, ...] = ()) -> list[str]:
    """ONNX has no nested inputs: a Dict's parts go by their keys, and a Tuple's by obs.0 etc."""
    if isinstance(example, dict):
        return [name for key in example for name in input_names(example[key], (*path, str(key)))]
    path = path or ("obs",)
    if isinstance(example, tuple):
        return [
            name for i, part in enumerate(example) for name in input_names(part, (*path, str(i)))
        ]
    return [".".join(path)]


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter remarks on its own insides, about which a user can do nothing."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
