"""Looking up published scores."""

import functools
import tomllib
from pathlib import Path
from typing import Any

from ...wrappers.atari_pipeline import find_rom, game_id


@functools.cache
def _data() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))


def figure(protocol: str, env: str, steps: int) -> tuple[float, str] | None:
    """Return a score and its source.

    The protocol fixes the sticky actions and the kind of score.
    """
    for entry in _data()["figures"]:
        score = dict(entry["scores"]).get(find_rom(env) or env)
        if (entry["preset"], entry["steps"]) == (protocol, steps) and score is not None:
            return score, entry["source"]
    return None


def lengths(protocol: str, env: str) -> list[int]:
    """Return the numbers of steps that have a published score."""
    every = {entry["steps"] for entry in _data()["figures"]}
    return sorted(steps for steps in every if figure(protocol, env, steps))


def human_normalised(env: str, score: float) -> float | None:
    """Return a score on the scale where 0 is random play and 1 a human tester."""
    random, human = (dict(_data()[who]["scores"]).get(find_rom(env)) for who in ("random", "human"))
    return None if human is None or random is None else (score - random) / (human - random)


def games(suite: str) -> list[str]:
    """Return the ids of the games in "atari-100k" or "atari-57"."""
    is_100k = suite == "atari-100k"
    entry = (
        next(e for e in _data()["figures"] if e["preset"] == "der") if is_100k else _data()["human"]
    )
    return [game_id(rom) for rom, _ in entry["scores"]]
