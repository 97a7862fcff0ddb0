"""A checkpoint: one zip file, replaced atomically, that holds all of a run's state."""

import dataclasses
import json
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError

from ..agents import state as agent_state
from ..memory import ReplayMemory
from ..memory.atomic import replacing
from .errors import RunError
from .trainer import Counters, Trainer

VERSION = 1
MALFORMED = (
    zipfile.BadZipFile,
    zlib.error,
    SafetensorError,
    EOFError,
    LookupError,
    TypeError,
    ValueError,
    NotImplementedError,
)


def save(trainer: Trainer, path: Path, metrics_bytes: int) -> None:
    trainer.require_finite()
    tensors, generator = agent_state.state_of(trainer.agent)
    state = {
        "version": VERSION,
        "config": dataclasses.asdict(trainer.config),
        "counters": vars(trainer.counters) | {"loss_sum": float(trainer.counters.loss_sum)},
        "metrics_bytes": metrics_bytes,
        "agent_generator": generator,
        "player": trainer.player.state(),
    }
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("state.json", json.dumps(state))
        archive.writestr("agent.safetensors", tensors)
        archive.writestr("best.safetensors", trainer.best_weights)
        with archive.open("memory.relive", "w", force_zip64=True) as member:
            trainer.memory.save(member)


@dataclasses.dataclass
class Checkpoint:
    path: Path
    state: dict[str, Any]
    tensors: bytes
    best_weights: bytes
    memory: ReplayMemory

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        with _reading(path), zipfile.ZipFile(path) as archive:
            state = json.loads(archive.read("state.json"))
            if state["version"] > VERSION:
                raise RunError(
                    f"{path} has the newer format version {state['version']}. Upgrade relive-rl."
                )
            with archive.open("memory.relive") as member:
                memory = ReplayMemory.load(member)
            tensors = archive.read("agent.safetensors"), archive.read("best.safetensors")
        return cls(path, state, *tensors, memory)

    def restore(self, trainer: Trainer) -> None:
        agent, player, idle_rng = trainer.agent, trainer.player, np.random.default_rng(0)
        with _reading(self.path):
            trainer.counters = Counters(**self.state["counters"])
            agent_state.restore(agent, self.tensors, self.state["agent_generator"])
        trainer.best_weights = self.best_weights
        player.restore(
            self.state["player"], lambda: agent.act(player.obs, 1.0, mask=player.mask, rng=idle_rng)
        )


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except MALFORMED as error:
        raise RunError(
            f"{path} is damaged, or is not this run's checkpoint: {error}. Restore it from a copy, "
            "or delete it to train the run again from its start."
        ) from None
