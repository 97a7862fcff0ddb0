"""An agent in a file: safetensors, with its spaces and settings as JSON in the metadata."""

import dataclasses
import json
import os
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.torch
from gymnasium import Space, spaces
from torch import Tensor

from ..configs import AgentConfig
from ..memory.atomic import replacing
from .encoders import Custom

if TYPE_CHECKING:
    from .dqn import DQN, Encoder

VERSION = 1
NAME_IN_RUN = "model.safetensors"
MALFORMED = (safetensors.SafetensorError, LookupError, TypeError, ValueError, RuntimeError)


def to_bytes(tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    plain = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    return safetensors.torch.save(plain, metadata)


def _checksum(tensors: dict[str, Tensor]) -> int:
    return zlib.crc32(b"".join(t.numpy(force=True).tobytes() for _, t in sorted(tensors.items())))


def save(agent: "DQN", path: str | os.PathLike[str]) -> None:
    tensors = agent.online.state_dict()
    about = {
        "version": VERSION,
        "config": {f.name: getattr(agent.config, f.name) for f in dataclasses.fields(AgentConfig)},
        "observation_space": space_to_json(agent.observation_space),
        "action_space": space_to_json(agent.action_space),
        "custom_network": isinstance(agent.online.encoder, Custom),
        "checksum": _checksum(tensors),
    }
    with replacing(path) as file:
        file.write(to_bytes(tensors, {"relive": json.dumps(about)}))


def load(
    cls: "type[DQN]", source: str | os.PathLike[str], device: str, network: "Encoder"
) -> "DQN":
    path = Path(source) / NAME_IN_RUN if Path(source).is_dir() else Path(source)
    if not path.is_file():
        raise FileNotFoundError(f"there is no model at {path}. A run writes it when it finishes.")
    about, tensors = _read(path)
    if about["custom_network"] and network is None:
        raise ValueError(f"{path} was trained with your own network. Pass it again as network=...")
    observations, actions = about["spaces"]
    agent = cls(observations, actions, about["config"], device=device, network=network)
    try:
        agent.online.load_state_dict(tensors)
    except RuntimeError as error:
        raise ValueError(f"the weights in {path} do not fit this network: {error}") from None
    agent.target.load_state_dict(tensors)
    return agent


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            about = json.loads(file.metadata()["relive"])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if not about["version"] > VERSION:
            if about["checksum"] != _checksum(tensors):
                raise ValueError("its checksum is wrong")
            return {
                "spaces": [space_from_json(about[f"{n}_space"]) for n in ("observation", "action")],
                "config": AgentConfig(**about["config"]),
                "custom_network": about["custom_network"],
            }, tensors
    except MALFORMED as error:
        raise ValueError(f"{path} is damaged, or is not a Relive model: {error}") from None
    raise ValueError(f"{path} has the newer format version {about['version']}. Upgrade relive-rl.")


def space_to_json(space: Any) -> dict[str, Any]:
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
