"""An agent in a file: safetensors, with its spaces and settings as JSON in the metadata."""

import dataclasses
import json
import os
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from gymnasium import Space, spaces
from torch import Tensor

from ..configs import AgentConfig
from ..configs.privacy import redacted
from ..memory.atomic import replacing
from .actions import MOST_OUTPUTS
from .networks.encoders import Custom

VERSION = 3
NAME_IN_RUN = "model.safetensors"
MALFORMED = (safetensors.SafetensorError, LookupError, TypeError, ValueError, RuntimeError)
MISFITS_SHOWN = 4


class Model(NamedTuple):
    """What a model file holds."""

    weights: dict[str, Tensor]
    observation_space: Space
    action_space: Space
    config: AgentConfig
    has_own_network: bool
    has_own_rule: bool
    env_setup: dict[str, Any]


def describe(agent: Any, has_own_rule: bool) -> Model:
    """Return the model of a DQN."""
    return Model(
        agent.online.state_dict(),
        agent.observation_space,
        agent.action_space,
        agent.config,
        isinstance(agent.online.encoder, Custom),
        has_own_rule,
        shareable_setup(agent.env_setup),
    )


def shareable_setup(env_setup: dict[str, Any]) -> dict[str, Any]:
    """Return an agent's `env_setup` without the paths and the text arguments of its wrappers."""
    if "env_kwargs" in env_setup:
        env_setup = env_setup | {"env_kwargs": redacted("env_kwargs", env_setup["env_kwargs"])}
    if "wrappers" not in env_setup.get("settings", {}):
        return env_setup
    wrappers = redacted("wrappers", env_setup["settings"]["wrappers"])
    return env_setup | {"settings": env_setup["settings"] | {"wrappers": wrappers}}


def normalizers(setup: dict[str, Any]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the mean and deviation of each `NormalizeObservation` in training, innermost first."""
    tables = [table for table in setup.get("statistics", ()) if table["of"] == "obs_rms"]
    epsilons = setup.get("epsilons", [1e-8] * len(tables))
    if len(epsilons) != len(tables):
        raise ValueError(
            "another wrapper changed this agent's observations after NormalizeObservation, so only "
            "evaluate can prepare them. Train without NormalizeObservation, which the default "
            "does not need, or make it the last wrapper."
        )
    pairs = zip(tables, epsilons, strict=True)
    return [(np.array(t["mean"]), np.sqrt(np.array(t["var"]) + eps)) for t, eps in pairs][::-1]


def to_bytes(tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """Return safetensors of any tensors, wherever and however they lie in memory."""
    plain = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    return safetensors.torch.save(plain, metadata)


def write(model: Model, path: str | os.PathLike[str]) -> None:
    """Replace `path` atomically."""
    about = {
        "version": VERSION,
        "config": {f.name: getattr(model.config, f.name) for f in dataclasses.fields(AgentConfig)},
        "observation_space": space_to_json(model.observation_space),
        "action_space": space_to_json(model.action_space),
        "custom_network": model.has_own_network,
        "custom_rule": model.has_own_rule,
        "env_setup": model.env_setup,
    }
    about["checksum"] = _checksum(about, model.weights)
    with replacing(path) as file:
        file.write(to_bytes(model.weights, {"relive": json.dumps(about)}))


def _checksum(about: dict[str, Any], weights: dict[str, Tensor]) -> int:
    """Return the CRC-32 of the weights.

    From version 2 on, it covers their names and `about` too.
    """
    checksum = 0
    for name in sorted(weights):
        flat = weights[name].detach().cpu().contiguous().reshape(-1)
        checksum = zlib.crc32(flat.view(torch.uint8).numpy().tobytes(), checksum)
    if about["version"] == 1:
        return checksum
    layout = {name: [str(tensor.dtype), *tensor.shape] for name, tensor in weights.items()}
    return zlib.crc32(json.dumps([about, layout], sort_keys=True).encode(), checksum)


def read(source: str | os.PathLike[str]) -> Model:
    """Return the model in a file of any version, or in a run's folder."""
    path = Path(source) / NAME_IN_RUN if Path(source).is_dir() else Path(source)
    if not path.is_file():
        raise FileNotFoundError(f"there is no model at {path}. A run writes it at each checkpoint.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            about = json.loads(file.metadata()["relive"])
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if not about["version"] > VERSION:
            return _checked_model(about, weights)
    except MALFORMED as error:
        raise ValueError(f"{path} is damaged, or is not a Relive model: {error}") from None
    raise ValueError(f"{path} has the newer format version {about['version']}. Upgrade relive-rl.")


def _checked_model(about: dict[str, Any], weights: dict[str, Tensor]) -> Model:
    checksum = about.pop("checksum")
    if checksum != _checksum(about, weights):
        raise ValueError("its checksum is wrong")
    return Model(
        weights,
        space_from_json(about["observation_space"]),
        space_from_json(about["action_space"]),
        AgentConfig(**{"max_joint_actions": MOST_OUTPUTS} | about["config"]),  # New in version 3.
        about["custom_network"],
        about.get("custom_rule", False),  # Version 1 has neither this nor the next.
        about.get("env_setup", {}),
    )


def give_weights(weights: dict[str, Tensor], agent: Any, source: str) -> None:
    """Load them into both networks of a DQN, or else name the layers that do not fit."""
    if agent.online.return_bounds is not None and "return_bounds" not in weights:
        raise ValueError(
            f"{source} has no atoms that follow the rewards. If it is categorical, give the "
            "value_min and value_max that it was trained with, such as -10 and 10."
        )
    require_fit(weights, agent.online.state_dict(), source)
    agent.online.load_state_dict(weights)
    agent.target.load_state_dict(weights)


def require_fit(theirs: dict[str, Tensor], ours: dict[str, Tensor], source: str) -> None:
    """Raise a ValueError unless the weights from `source` have our names and shapes."""

    def shape(weights: dict[str, Tensor], name: str) -> str:
        return f"has shape {tuple(weights[name].shape)}" if name in weights else "is missing"

    misfits = [
        f"{name} {shape(theirs, name)} there and {shape(ours, name)} here"
        for name in ours | theirs
        if shape(theirs, name) != shape(ours, name)
    ]
    if misfits:
        more = len(misfits) - MISFITS_SHOWN
        raise ValueError(
            f"the weights in {source} do not fit this network: {'; '.join(misfits[:MISFITS_SHOWN])}"
            f"{f'; and {more} more' if more > 0 else ''}. Use the same spaces and network settings."
        )


def space_to_json(space: Any) -> dict[str, Any]:
    """Return a description from which `space_from_json` makes an equal space."""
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
    """Undo `space_to_json`."""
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


def normalized(obs: Any, setup: dict[str, Any]) -> Any:
    """Return observations as the `NormalizeObservation` wrappers of an `env_setup` showed them."""
    for mean, deviation in normalizers(setup):
        obs = ((obs - mean) / deviation).astype("float32")
    return obs
