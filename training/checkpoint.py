"""The checkpoint file: one zip, replaced atomically, that holds all of a run's state."""

import dataclasses
import functools
import json
import operator
import warnings
import zipfile
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ..agents.model_file import to_bytes
from ..configs import Config
from ..configs.files import as_written
from ..memory import ReplayMemory, directory, file, saving
from ..memory.atomic import replacing
from ..memory.datasets import steps_in
from ..memory.directory import DamagedDirectory, MissingFrames
from . import files, migrations
from .errors import RunError, describe
from .run import Run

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


def state_of(run: Run) -> dict[str, Any]:
    """Return all of a run but its config and its memory."""
    device = run.agent.device
    on_gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    return {
        "seconds": run.seconds,
        "counters": vars(run.counters) | {"loss_sum": float(run.counters.loss_sum)},
        "torch": {"cpu": torch.get_rng_state(), "cuda": on_gpu},  # For dropout and the like.
    } | {key: piece.state_dict() for key, piece in run.pieces.items()}


def restore(run: Run, saved: Checkpoint) -> None:
    """Bring a new run to where the checkpoint left off."""
    state = saved.state
    for *way, last in saved.lost:
        warnings.warn(f"The checkpoint could not hold {last!r}, so that starts anew.", stacklevel=1)
        with suppress(LookupError, TypeError):
            then, now = (functools.reduce(operator.getitem, way, s) for s in (state, state_of(run)))
            then[last] = now[last]
    with reading(saved.path):
        if missing := {"seconds", "counters", "torch", *run.pieces} - state.keys():
            raise ValueError(f"it lacks the state of the {min(missing)}")
        run.clock_zero -= state["seconds"]
        vars(run.counters).update(vars(type(run.counters)(**state["counters"])))
        state["agent"] = migrations.completed_agent(state["agent"], run.agent)
    for key, piece in run.pieces.items():
        runs_users_code = key in ("explorer", "callbacks", "player")  # Its errors are its own.
        with nullcontext() if runs_users_code else reading(saved.path):
            piece.load_state_dict(state[key])
    torch.set_rng_state(state["torch"]["cpu"])
    if run.agent.device.type == "cuda" and state["torch"]["cuda"] is not None:
        torch.cuda.set_rng_state(state["torch"]["cuda"], run.agent.device)


def to_resume(folder: Path, config: Config) -> Checkpoint | None:
    """Return the folder's checkpoint, or None if its run was killed before it saved one."""
    if not (folder / files.CHECKPOINT).exists():
        if any((folder / name).exists() for name in (files.SUMMARY, files.MODEL)):
            raise RunError(
                f"{folder} has no {files.CHECKPOINT} to go on from. To train it anew, run its "
                f"{files.CONFIG}. To start from its weights, give it as init_from."
            )
        if not files.holds_our_config(folder):
            raise RunError(
                f"{folder} is not a run's folder. To train from its config, give that file."
            )
        return None
    saved = read(folder / files.CHECKPOINT)
    step = saved.state["counters"]["step"]
    if config.steps <= step - config.num_envs:
        raise RunError(f"{folder} is already at step {step:,}. Give --steps the new total.")
    return saved


def write(path: Path, config: Config, state: dict[str, Any], memory: ReplayMemory) -> list[str]:
    """Replace the checkpoint at `path`. Returns a message for each entry that it cannot hold."""
    tensors: dict[str, Tensor] = {}
    lost: dict[Keys, str] = {}
    head = {
        "version": VERSION,
        "config": as_written(config),
        "state": flatten(state, tensors, lost=lost),
        "lost": list(lost),
    }
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("state.json", json.dumps(head))
        archive.writestr("tensors.safetensors", to_bytes(tensors))
        with archive.open("memory.relive", "w", force_zip64=True) as member:
            if memory.disk:  # What is in its directory stays there.
                saving.write_references(memory, member)
            else:
                memory.save(member)
    _keep_frames_for(path, memory)
    return list(lost.values())


def _keep_frames_for(path: Path, memory: ReplayMemory) -> None:
    """Keep the files that the newest checkpoint names, and delete those of the one before."""
    if memory.disk:
        memory.disk.run = str(path.resolve())
        saving.checkpoint(memory, "run")


def read(path: Path) -> Checkpoint:
    """Return all but the memory, from a file of any version."""
    with reading(path), zipfile.ZipFile(path) as archive:
        head = json.loads(archive.read("state.json"))
        if head["version"] > VERSION:
            raise RunError(
                f"{path} has the newer format version {head['version']}. Upgrade relive-rl."
            )
        if head["version"] == 1:
            state = migrations.checkpoint_1_to_2(head, archive)
        else:
            tensors = safetensors.torch.load(archive.read("tensors.safetensors"))
            state = unflatten(head["state"], tensors)
        if head["version"] < 3:
            return Checkpoint(path, head["config"], migrations.checkpoint_2_to_3(state))
        return Checkpoint(path, head["config"], state, head["lost"])


def read_memory(path: Path, directory: str = "") -> ReplayMemory:
    """Return the memory in a checkpoint of any version.

    A resumed run gives its `memory_directory`.
    """
    with reading(path), zipfile.ZipFile(path) as archive, archive.open("memory.relive") as member:
        try:
            folder = Path(directory) if directory else None
            memory = ReplayMemory.read(member, "its memory", whole=False, folder=folder)
            if folder and memory.disk:
                memory.disk.run = str(path.resolve())
                memory.disk.lock()
                _keep_frames_for(path, memory)
            return memory
        except MissingFrames as error:
            raise RunError(
                f"{path} needs the frames in its run's memory_directory: {error} If the directory "
                "has moved, resume with --memory-directory and its new place."
            ) from None
        except DamagedDirectory as error:
            raise RunError(str(error)) from None
        except PermissionError as error:
            raise RunError(f"{error} A run takes it as --memory-directory.") from None


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever a damaged checkpoint raises into one error that names it."""
    try:
        yield
    except MALFORMED as error:
        raise RunError(
            f"{path} is damaged, or is not this run's checkpoint: {error}. Restore it from a copy. "
            "Without one, a new run can still start from this run's model, with init_from."
        ) from None


# Anything that JSON lacks is written as a table with one of these keys.
TENSOR = "<tensor>"
ARRAY = "<array>"
ITEMS = "<items>"
DEQUE = "<deque>"
SCALAR = "<scalar>"
COLLECTIONS = {"<tuple>": tuple, "<set>": set, "<frozenset>": frozenset}
TABLES = {"<Counter>": Counter, "<OrderedDict>": OrderedDict}
DEFAULTS = {f"<defaultdict {kind.__name__}>": kind for kind in (int, float, list, dict, set)}

Keys = tuple[Any, ...]  # The way to a value through nested tables.


def flatten(
    value: Any, tensors: dict[str, Tensor], keys: Keys = (), lost: dict[Keys, str] | None = None
) -> Any:
    """Return `value` as JSON holds it. Its tensors and arrays go into `tensors`.

    What cannot be saved raises an error. With `lost`, it is left out and noted there instead.
    """
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return {SCALAR: [value.dtype.name, value.item()]}
    if isinstance(value, int | float | str | None):
        return value
    if isinstance(value, Tensor) and value.layout == torch.strided:
        return {TENSOR: _keep(value, tensors)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {ARRAY: _keep(torch.from_numpy(value.copy()), tensors)}
    if isinstance(value, list):
        return [flatten(part, tensors, keys) for part in value]
    if isinstance(value, deque):
        return {DEQUE: [flatten(list(value), tensors, keys), value.maxlen]}
    if isinstance(value, Mapping):
        return _flatten_table(value, tensors, keys, lost)
    for mark, kind in COLLECTIONS.items():
        if isinstance(value, kind):
            return {mark: flatten(list(value), tensors, keys)}
    own_keys = keys[keys.index("states") + 1 :] if "states" in keys else keys
    entry = "".join(f"[{key!r}]" for key in own_keys[1:])
    if isinstance(value, Exception) and not entry:
        raise RunError(f"the state_dict of {own_keys[0]} raised {describe(value)}.")
    raise RunError(
        f"a checkpoint cannot hold the state of {own_keys[0]}{entry}, since it cannot save any "
        f"{type(value).__name__}. Let state_dict return only numbers, text, arrays, tensors, and "
        "lists or dicts of them."
    )


def _keep(tensor: Tensor, tensors: dict[str, Tensor]) -> str:
    name = str(len(tensors))
    tensors[name] = tensor
    return name


def _flatten_table(
    table: Mapping[Any, Any], tensors: dict[str, Tensor], keys: Keys, lost: dict[Keys, str] | None
) -> Any:
    has_plain_keys = all(isinstance(key, str) and not key.startswith("<") for key in table)
    kept = {}
    for key, part in table.items():
        try:
            kept[key] = flatten(part, tensors, (*keys, key), lost if has_plain_keys else None)
        except RunError as error:
            if lost is None or not has_plain_keys:
                raise
            lost[*keys, key] = str(error)
    flat = kept if has_plain_keys else {ITEMS: [flatten([*kept], tensors, keys), [*kept.values()]]}
    factory = getattr(table, "default_factory", None)
    marks = (mark for mark, kind in (TABLES | DEFAULTS).items() if kind is (factory or type(table)))
    mark = None if type(table) is dict else next(marks, None)
    return {mark: flat} if mark else flat


def unflatten(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Undo `flatten`. Tensors come back on the CPU."""
    if isinstance(value, list):
        return [unflatten(part, tensors) for part in value]
    if not isinstance(value, dict):
        return value
    table = {key: unflatten(part, tensors) for key, part in value.items()}
    mark, content = next(iter(table.items()), ("", None))
    if mark in COLLECTIONS:
        return COLLECTIONS[mark](content)
    if mark in TABLES:
        return TABLES[mark](content)
    if mark in DEFAULTS:
        return defaultdict(DEFAULTS[mark], table[mark])
    if mark == SCALAR:
        return np.dtype(table[SCALAR][0]).type(table[SCALAR][1])
    if mark in (TENSOR, ARRAY):
        tensor = tensors[str(content)]
        return tensor if mark == TENSOR else tensor.numpy()
    if mark == ITEMS:
        return dict(zip(*table[ITEMS], strict=True))
    return deque(*table[DEQUE]) if mark == DEQUE else table


def size_of(source: str) -> int:
    """Return the number of transitions in a source, or 0 if it cannot be read."""
    with suppress(*MALFORMED, OSError), ExitStack() as opened:
        if files.is_table(source):
            from . import tables  # pyarrow is slow to import.

            return len(tables.read(source))
        path = file_of(source)
        if path is None:
            return steps_in(source)
        if path.name == files.CHECKPOINT:
            saved = opened.enter_context(zipfile.ZipFile(path)).open("memory.relive")
        else:
            saved = (path / directory.CHECKPOINT if path.is_dir() else path).open("rb")
        return int(file.FileReader(opened.enter_context(saved), source).header()["rows"])
    return 0


def file_of(source: str) -> Path | None:
    """Return the saved memory or the checkpoint that a source names. None for a Minari dataset."""
    path = Path(source)
    if (path / files.CONFIG).is_file():
        path /= files.CHECKPOINT
        if not path.is_file():
            raise ValueError(f"that run has no {files.CHECKPOINT}, which would hold its memory")
    if (path / directory.CHECKPOINT).is_file():  # It is a memory's own directory.
        return path
    return path if path.is_file() and path.suffix not in (".hdf5", ".json") else None
