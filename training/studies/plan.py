"""From presets, envs, seeds and lists of values to the runs of a sweep."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...configs import Config, ConfigError
from ...configs.files import PRESETS, anchored, checked_settings, read_toml
from ...configs.values import nearest
from ..folder import slug
from ..settings import for_new_run
from . import published

KEYS = {"presets": list, "envs": list, "seeds": list, "vary": dict, "settings": dict}
MOST_RUNS = 100_000
SUITES = {
    "classic": ["CartPole-v1", "Acrobot-v1", "MountainCar-v0", "LunarLander-v3"],
    "minatar": [
        f"MinAtar/{g}-v0" for g in ("Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders")
    ],
    "atari-100k": published.games("atari-100k"),
    "atari-57": published.games("atari-57"),
}


class Job(NamedTuple):
    name: str  # Of its folder.
    config: Config


def read_file(path: Path) -> dict[str, Any]:
    spec = read_toml(path)
    for key, value in spec.items():
        if key not in KEYS:
            raise ConfigError(
                f"{path}: {key!r} is no part of a sweep. Did you mean {nearest(key, KEYS, 1)}? "
                "A run's settings go under [settings], and lists of them under [vary]."
            )
        if not isinstance(value, KEYS[key]):
            raise ConfigError(f"{path}: {key} must be a {'list' if KEYS[key] is list else 'table'}")
    spec["presets"] = [
        p if str(p) in PRESETS else str(path.parent / str(p)) for p in spec.get("presets", ())
    ]
    spec["envs"] = [anchored({"env": env}, path.parent)["env"] for env in spec.get("envs", ())]
    spec["settings"] = anchored(checked_settings(spec.get("settings", {})), path.parent)
    return spec


def jobs(
    presets: Sequence[str] = (),
    envs: Sequence[str] = (),
    seeds: Sequence[int] = (0, 1, 2),
    vary: Mapping[str, Any] = {},
    settings: Mapping[str, Any] = {},
) -> list[Job]:
    """Every config is made here, so a bad one is found before any run starts."""
    for key, values in {"seeds": seeds, **vary}.items():
        if not isinstance(values, list | tuple | range) or not values:
            raise ConfigError(f"{key} needs a list of one or more values, not {values!r}")
    if taken := {"seed", "out"} & {*vary, *settings}:
        raise ConfigError(f"a sweep sets {taken.pop()} itself. Use --seeds and --out.")
    envs = [env for name in envs for env in SUITES.get(str(name), [name])]
    axes = itertools.product(seeds, presets or [""], envs or [""], *vary.values())
    found: dict[str, Job] = {}
    for seed, preset, env, *values in itertools.islice(axes, MOST_RUNS + 1):
        varied = dict(zip(vary, values, strict=True))
        config = for_new_run(
            preset, {**settings, **({"env": env} if env else {}), **varied, "seed": seed}
        )
        name = _name(preset, config, varied)
        found[name] = Job(name, config)
    if len(found) > MOST_RUNS:
        raise ConfigError(f"a sweep can have {MOST_RUNS:,} runs at most. Split it.")
    return list(found.values())


def _name(preset: str | None, config: Config, varied: dict[str, Any]) -> str:
    """Readable, and with a hash where making it fit a file name could make two alike."""
    env = config.env.replace("ALE/", "").replace("MinAtar/", "MinAtar-")
    parts = [
        *([preset] if preset else []),
        env,
        *(f"{key}={value}" for key, value in varied.items()),
    ]
    text = "_".join(parts)
    tail = "" if slug(text) == text else "-" + hashlib.sha256(text.encode()).hexdigest()[:6]
    return f"{slug(text)}{tail}_seed{config.seed}"
