"""Looking up published scores, and telling which protocol a run followed."""

import dataclasses
import functools
import json
import tomllib
from pathlib import Path
from typing import Any

from ...configs import Config, load
from ...configs.files import PRESETS
from ...wrappers.atari_pipeline import find_rom, game_id

# Settings that leave a protocol what it is.
INCIDENTAL = (
    "env", "seed", "steps", "out", "device", "threads", "checkpoint_every", "log_every",
    "tensorboard", "async_envs", "fused", "cuda_pinned", "cuda_graph", "eval_episodes",
    "eval_envs", "held_out_states",
)  # fmt: skip


@functools.cache
def _data() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))


@functools.cache
def _presets() -> dict[str, dict[str, Any]]:
    return {name: dataclasses.asdict(load(name)) for name in PRESETS}


def protocol_of(config: Config) -> str:
    """The nearest preset, followed by each setting in which `config` departs from it."""
    ours = {k: v for k, v in dataclasses.asdict(config).items() if k not in INCIDENTAL}
    changes = {
        name: [k for k in ours if ours[k] != theirs[k]] for name, theirs in _presets().items()
    }
    name = min(changes, key=lambda n: (len(changes[n]), _presets()[n]["env"] != config.env))
    return " ".join(
        [name, *(f"{key}={json.dumps(ours[key], ensure_ascii=False)}" for key in changes[name])]
    )


def figure(protocol: str, env: str, steps: int) -> tuple[float, str] | None:
    """A score and its source. The protocol fixes the sticky actions and the kind of score."""
    for entry in _data()["figures"]:
        score = dict(entry["scores"]).get(find_rom(env) or env)
        if (entry["preset"], entry["steps"]) == (protocol, steps) and score is not None:
            return score, entry["source"]
    return None


def lengths(protocol: str, env: str) -> list[int]:
    """The numbers of steps that have a published score."""
    every = {entry["steps"] for entry in _data()["figures"]}
    return sorted(steps for steps in every if figure(protocol, env, steps))


def human_normalised(env: str, score: float) -> float | None:
    """0 is random play and 1 a human tester."""
    random, human = (dict(_data()[who]["scores"]).get(find_rom(env)) for who in ("random", "human"))
    return None if human is None or random is None else (score - random) / (human - random)


def games(suite: str) -> list[str]:
    is_100k = suite == "atari-100k"
    entry = (
        next(e for e in _data()["figures"] if e["preset"] == "der") if is_100k else _data()["human"]
    )
    return [game_id(rom) for rom, _ in entry["scores"]]
