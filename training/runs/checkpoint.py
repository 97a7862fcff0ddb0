"""The checkpoint file: one zip, replaced atomically, that holds all of a run's state."""

import dataclasses
import json
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from ...agents.model_file import to_bytes
from ...configs import Config
from ...configs.files import as_written
from ...memory import ReplayMemory, inside
from ...memory.atomic import replacing
from ...memory.shelf import DamagedDirectory, MissingFrames
from ..errors import RunError
from . import trees

VERSION = 3
MALFORMED = (
    zipfile.BadZipFile,
    zlib.error,
    safetensors.SafetensorError,
    EOFError,
    LookupError,
    TypeError,
    ValueError,
    NotImplementedError,
)


@dataclasses.dataclass
class Checkpoint:
    """What a checkpoint file holds. `state` has the state of each piece of the run."""

    path: Path
    settings: dict[str, Any]
    state: dict[str, Any]
    lost: list[list[str]] = dataclasses.field(default_factory=list)  # The keys of missing entries.


def write(path: Path, config: Config, state: dict[str, Any], memory: ReplayMemory) -> list[str]:
    """Replace the checkpoint at `path`. Returns a message for each entry that it cannot hold."""
    tensors: dict[str, Tensor] = {}
    lost: dict[trees.Keys, str] = {}
    head = {
        "version": VERSION,
        "config": as_written(config),
        "state": trees.flatten(state, tensors, lost=lost),
        "lost": list(lost),
    }
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("state.json", json.dumps(head))
        archive.writestr("tensors.safetensors", to_bytes(tensors))
        with archive.open("memory.relive", "w", force_zip64=True) as member:
            inside.save_for_a_run(memory, member)
    inside.run_is_saved(memory, path)
    return list(lost.values())


def read(path: Path) -> Checkpoint:
    """All but the memory, from a file of any version."""
    with reading(path), zipfile.ZipFile(path) as archive:
        head = json.loads(archive.read("state.json"))
        if head["version"] > VERSION:
            raise RunError(
                f"{path} has the newer format version {head['version']}. Upgrade relive-rl."
            )
        if head["version"] == 1:
            return Checkpoint(path, head["config"], _state_of_version_1(head, archive))
        tensors = safetensors.torch.load(archive.read("tensors.safetensors"))
        state = trees.unflatten(head["state"], tensors)
        if head["version"] == 2:
            state["callbacks"]["Resets"] = {"made_at": None}
        return Checkpoint(path, head["config"], state, head.get("lost", []))


def read_memory(path: Path, directory: str = "") -> ReplayMemory:
    """The memory in a checkpoint of any version. A resumed run gives its `memory_directory`."""
    with reading(path), zipfile.ZipFile(path) as archive, archive.open("memory.relive") as member:
        try:
            return inside.load_for_a_run(member, Path(directory) if directory else None, path)
        except MissingFrames as error:
            raise RunError(
                f"{path} needs the frames in its run's memory_directory: {error} If the directory "
                "has moved, resume with --memory-directory and its new place."
            ) from None
        except DamagedDirectory as error:
            raise RunError(str(error)) from None
        except PermissionError as error:
            raise RunError(f"{error} A run takes it as --memory-directory.") from None


def _state_of_version_1(head: dict[str, Any], archive: zipfile.ZipFile) -> dict[str, Any]:
    """Version 1 had one table of counters, and one flat file of the agent's tensors."""
    tensors = safetensors.torch.load(archive.read("agent.safetensors"))
    best = archive.read("best.safetensors")
    counters = head["counters"]

    def group(prefix: str) -> dict[str, Tensor]:
        return {k.removeprefix(prefix): t for k, t in tensors.items() if k.startswith(prefix)}

    validation = {name: counters.pop(name) for name in ("validated_at", "best_return", "best_step")}
    validation["recent_returns"] = counters.pop("recent_returns", [])  # Early files have none.
    validation["best_weights"] = safetensors.torch.load(best) if best else {}
    validation["best_statistics"] = None
    steps = tensors["optimizer.steps"]
    return {
        "seconds": counters.pop("seconds"),
        "counters": counters,
        "agent": {
            "online": group("online."),
            "target": group("target."),
            # By the parameter's place among the trainable ones, which only the agent can name.
            "optimizer": [
                {"mean": tensors[f"means.{i}"], "square": tensors[f"squares.{i}"], "steps": steps}
                for i in range(len(group("means.")))
            ],
            "generator": head["agent_generator"],
        },
        "torch": {"cpu": tensors["torch_generator"], "cuda": tensors.get("cuda_generator")},
        "source": {},
        "loop": {},
        "player": head["player"] | {"statistics": None, "may_swallow_fire": True},
        "callbacks": {"Metrics": {"bytes": head["metrics_bytes"]}, "Validation": validation},
    }


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever a damaged checkpoint raises into one error that names it."""
    try:
        yield
    except MALFORMED as error:
        raise RunError(
            f"{path} is damaged, or is not this run's checkpoint: {error}. Restore it from a copy. "
            "Without one, a new run can still start from this run's model, with init_from."
        ) from None
