"""Writing an agent as a file that runs without Relive, and trying that file before it is kept."""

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
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from ..memory.atomic import replacing
from ..memory.nest import Nest, leaves, map_leaves
from .explorers import best_legal
from .model_file import normalized, normalizers, shareable_setup
from .networks.encoders import example_batch, random_batch
from .networks.images import Image, Pixels

if TYPE_CHECKING:
    from .dqn import DQN

SETUP = "relive_env_setup"
MANUAL = "relive_manual"
TRIED_ROWS = 7


class Exported(nn.Module):
    """Goes from the env's own observations to Q-values, with -inf for illegal actions."""

    def __init__(self, agent: "DQN") -> None:
        super().__init__()
        self.network = copy.deepcopy(agent.online).cpu().requires_grad_(False)
        for tensor in self.network.parameters():
            tensor.data = tensor.data.contiguous()
        for module in self.network.modules():
            if isinstance(module, Image):
                module.shortcut = None
            if isinstance(module, Pixels):
                module.uses_bfloat16 = False  # Few runtimes have it, and the weights are float32.
        self._actions = agent.actions
        self._inputs = agent.inputs
        self._normalizers = [tuple(map(torch.tensor, n)) for n in normalizers(agent.env_setup)]

    def forward(self, obs: Nest, state: Tensor | None = None) -> Any:
        values, state = self.values(obs, state, None)
        return values if state is None else (values, state)

    def values(self, obs: Nest, state: Any, mask: Any) -> tuple[Tensor, Any]:
        """Return the Q-values, and a recurrent agent's next state."""
        mask = self._inputs.mask_in(obs) if mask is None else mask
        for mean, deviation in self._normalizers:
            obs = ((obs.double() - mean) / deviation).float()
        outputs, state = (
            (self.network(obs), None) if state is None else self.network.step(obs, state)
        )
        legal = None if mask is None else self._legal(mask)
        return self.network.head.masked(self.network.values(outputs), legal), state

    def _legal(self, mask: Nest) -> Tensor:
        given = torch.cat([part.flatten(1).long() for part in leaves(mask)], dim=1)
        always = torch.cat([given, given[:, :1] * 0, given[:, :1] * 0 + 1], dim=1)
        entries = torch.tensor(self._actions.mask_entries(given.shape[1]))
        return (always[:, entries] != 0).long().amin(dim=-1) > 0


class ExportedPolicy(Exported):
    """Also chooses the env's action."""

    def forward(self, obs: Nest, state: Any = None, mask: Any = None) -> Any:
        values, state = self.values(obs, state, mask)
        actions = self._actions.for_env(values.argmax(dim=-1))
        return values, *([] if state is None else [state]), *leaves(actions)


def write(agent: "DQN", path: str | os.PathLike[str]) -> None:
    """Write the format that the path's suffix names, if it then acts as the agent does."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".onnx", ".pt2"):
        raise ValueError(f"an agent is exported as .onnx or .pt2, not as {Path(path).name}")
    rng = np.random.default_rng(0)
    example = {"obs": random_batch(agent.observation_space, rng, TRIED_ROWS)}
    if agent.config.recurrent:
        example["state"] = rng.random(agent.new_state(TRIED_ROWS).shape, np.float32)
    if suffix == ".onnx" and agent.env_setup.get("has_masks"):
        size = agent.env_setup.get("mask_size") or agent.actions.mask_size
        example["mask"] = rng.random((TRIED_ROWS, size)) < 0.7
    with _quietly():
        data, outputs = (_as_onnx if suffix == ".onnx" else _as_pt2)(agent, example)
    _require_same(agent, example, outputs)
    with replacing(path) as file:
        file.write(data)


def _require_same(agent: "DQN", example: dict[str, Nest], outputs: list[np.ndarray]) -> None:
    obs = normalized(example["obs"], agent.env_setup)
    values = agent.values(obs, state=example.get("state"))
    legal = agent.inputs.legal(obs, example.get("mask"), TRIED_ROWS)
    tolerance = (0.05 if agent.config.bfloat16 else 1e-3) * np.abs(values[values > -np.inf]).max()
    expected = values if legal is None else np.where(legal, values, -np.inf)
    is_same = np.allclose(outputs[0], expected, 0, tolerance)
    if actions := outputs[1 + ("state" in example) :]:
        wanted = leaves(agent.actions.for_env(best_legal(outputs[0], None)))
        is_same = is_same and all(map(np.array_equal, actions, wanted))
    if not is_same:
        raise ValueError(
            "the exported file does not act as the agent does, so it was not written. If the "
            "network is your own, take any branch on its values out of its forward."
        )


def _traced(agent: "DQN", example: dict[str, Nest]) -> tuple[dict[str, Nest], tuple[Nest, ...]]:
    """Return inputs to trace the module with, and their axes of any length."""
    tensors = map_leaves(lambda array: torch.tensor(array[:2]), example)
    rows = torch.export.Dim("rows")
    tensors["obs"] = example_batch(agent.observation_space)
    return tensors, map_leaves(lambda _: {0: rows}, tuple(tensors.values()))


def _as_pt2(agent: "DQN", example: dict[str, Nest]) -> tuple[bytes, list[np.ndarray]]:
    tensors, axes = _traced(agent, example)
    program = torch.export.export(Exported(agent).eval(), (*tensors.values(),), dynamic_shapes=axes)
    program._example_inputs = None  # They would be stored as a pickle.
    for graph in program.graph_module.modules():
        for node in graph.graph.nodes if isinstance(graph, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # It names files of this machine.
    file = io.BytesIO()
    torch.export.save(
        program, file, extra_files={SETUP: json.dumps(shareable_setup(agent.env_setup))}
    )
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    outputs = loaded(*map_leaves(torch.tensor, example).values())
    return file.getvalue(), [output.numpy(force=True) for output in leaves(outputs)]


def _as_onnx(agent: "DQN", example: dict[str, Nest]) -> tuple[bytes, list[np.ndarray]]:
    if not (importlib.util.find_spec("onnxscript") and importlib.util.find_spec("onnxruntime")):
        raise ValueError("ONNX needs a package: pip install 'relive-rl[onnx]'. A .pt2 does not.")
    import onnxruntime

    tensors, axes = _traced(agent, example)
    # As an argument, a dict would be taken for keyword arguments.
    program: Any = torch.onnx.export(
        ExportedPolicy(agent).eval(),
        kwargs=tensors,
        dynamic_shapes=axes,
        dynamo=True,
        verbose=False,
    )
    main = program.model.graph
    for graph in (main, *program.model.functions.values()):
        for node in graph.all_nodes():
            node.metadata_props.clear()  # Their stack traces name files of this machine.
    # The user's names come last, and the inner ones make way for them.
    inner = [value for node in main.all_nodes() for value in node.outputs]
    for value in (*inner, *list(main.initializers.values())):
        value.name = f"relive/{value.name}"
    inputs, outputs = onnx_names(agent)
    for value, name in zip((*main.inputs, *main.outputs), (*inputs, *outputs), strict=True):
        value.name = name
    program.model.metadata_props[SETUP] = json.dumps(shareable_setup(agent.env_setup))
    program.model.metadata_props[MANUAL] = program.model.doc_string = describe_onnx(agent)
    data = program.model_proto.SerializeToString()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
    return data, session.run(None, dict(zip(inputs, leaves(example), strict=True)))


def onnx_names(agent: "DQN") -> tuple[list[str], list[str]]:
    """Return the names of an ONNX file's inputs, and of its outputs."""
    actions = input_names(agent.actions.leaf_spaces, ("action",))
    outputs = ["q_values", *["next_state"] * agent.config.recurrent, *actions]
    names = input_names(example_batch(agent.observation_space))
    inputs = [f"obs.{name}" if name in outputs else name for name in names]
    if agent.config.recurrent:  # A Dict observation may have a part of that name.
        inputs.append("recurrent_state" if "state" in names else "state")
    if agent.env_setup.get("has_masks"):
        inputs.append("action_mask")
    return inputs, outputs


def describe_onnx(agent: "DQN") -> str:
    """Say in a few sentences what a service must give an ONNX file, and keep for it."""
    (inputs, outputs), setup = onnx_names(agent), agent.env_setup
    lines = [f"It takes a batch of {', '.join(inputs)}, and gives {', '.join(outputs)}."]
    if (depth := setup.get("frame_stack", 1)) > 1:
        lines.append(
            f"Keep the last {depth} observations, oldest first, on the axis after the batch's. "
            "At an episode's start, repeat its first one."
        )
    if agent.config.recurrent:
        lines.append(
            f"The state is {agent.config.recurrent_units} floats: zeros at an episode's start, "
            "and from then on the last next_state."
        )
    if setup.get("has_masks"):
        lines.append("The action_mask is the env's own, as one row of bools.")
    if players := setup.get("players"):
        lines.append(f"The seat is the player's place in {players}.")
    wrappers = shareable_setup(setup).get("settings", {}).get("wrappers", ())
    if others := [entry for entry in wrappers if "wrappers:Normalize" not in str(entry)]:
        lines.append(f"These wrappers count as part of the env, so apply them yourself: {others}.")
    return "\n".join(lines)


def input_names(example: Nest, path: tuple[str, ...] = ()) -> list[str]:
    """Name the arrays of a nest: a Dict's parts by their keys, and a Tuple's obs.0 and so on."""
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
    """Hide the exporter's remarks on its own insides, about which a user can do nothing."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
