"""From presets, envs, seeds and lists of values to the runs of a sweep."""

import dataclasses
import hashlib
import itertools
import math
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...configs import Config, ConfigError
from ...configs.files import PRESETS, anchored, checked_settings, read_toml
from ...configs.privacy import redacted
from ...configs.values import nearest
from ..files import slug
from ..settings import for_new_run, require_effect, typed_by_user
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
    """One run of a sweep: the name of its folder, and its settings."""

    name: str
    config: Config
    earlier_name: str = ""  # The folder's name in release 2, which may hold a path or a key.
    preset: str = ""
    typed: tuple[str, ...] = ()  # The settings that the sweep gives on top of the preset.


# Each job as it ends, with the cause of its failure or "". None comes between them, while waiting.
Outcomes = Generator[tuple[Job, str] | None, None, None]


@dataclasses.dataclass(frozen=True)
class Choice:
    """A varied value. It names a folder as it was written, wherever its files were found."""

    written: Any
    value: Any


def read_file(path: Path) -> dict[str, Any]:
    """Return the arguments of `jobs` that a sweep file gives.

    Paths are looked for beside it first.
    """
    spec = read_toml(path)
    try:
        _require_known_parts(spec)
        return spec | _with_paths_found(spec, path.parent)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _require_known_parts(spec: dict[str, Any]) -> None:
    for key, value in spec.items():
        if key not in KEYS:
            raise ConfigError(
                f"{key!r} is no part of a sweep. Did you mean {nearest(key, KEYS, 1)}? "
                "A run's settings go under [settings], and lists of them under [vary]."
            )
        if not isinstance(value, KEYS[key]):
            raise ConfigError(f"{key} must be a {'list' if KEYS[key] is list else 'table'}")


def _with_paths_found(spec: dict[str, Any], folder: Path) -> dict[str, Any]:
    def found(key: str, value: Any) -> Any:
        return anchored(checked_settings({key: value}), folder)[key]

    def preset(name: str) -> str:
        is_beside = name not in PRESETS and (folder / name).is_file()
        return str(folder / name) if is_beside else name

    vary = {}
    for key, values in spec.get("vary", {}).items():
        _require_list(key, values)
        vary[key] = [Choice(value, found(key, value)) for value in values]
    return {
        "presets": [preset(str(name)) for name in spec.get("presets", ())],
        "envs": [found("env", env) for env in spec.get("envs", ())],
        "settings": {key: found(key, value) for key, value in spec.get("settings", {}).items()},
        "vary": vary,
    }


def jobs(
    presets: Sequence[str] = (),
    envs: Sequence[str] = (),
    seeds: Sequence[int] = (0, 1, 2),
    vary: Mapping[str, Any] = {},
    settings: Mapping[str, Any] = {},
) -> list[Job]:
    """Return a job for each combination.

    Every config is made here, so a bad one stops no run midway.
    """
    for key, values in {"seeds": seeds, **vary}.items():
        _require_list(key, values)
    if taken := {"seed", "out"} & {*vary, *settings}:
        raise ConfigError(f"a sweep sets {taken.pop()} itself. Use --seeds and --out.")
    envs = [env for name in envs for env in SUITES.get(str(name), [name])]
    axes: list[Any] = [seeds, presets or [""], envs or [""], *vary.values()]
    _require_few_enough(axes)
    found: dict[str, Job] = {}
    for seed, preset, env, *values in itertools.product(*axes):
        choices = dict(zip(vary, map(_as_choice, values), strict=True))
        given = {**settings, "env": env} if env else {**settings}
        given |= {key: choice.value for key, choice in choices.items()}
        config = for_new_run(preset, given | {"seed": seed})
        earlier_name = _name(preset, config.env, seed, {k: c.written for k, c in choices.items()})
        # runs.csv lists the names, so they hold no path and no text argument.
        shown = {key: redacted(key, choice.written) for key, choice in choices.items()}
        name = _name(redacted("preload", preset), redacted("env", config.env), seed, shown)
        if name in found and found[name].config != config:
            # Rarely, as for Pong-v5 and ALE/Pong-v5, two runs come to one name. The last keeps it.
            other = next(f"{name}-{n}" for n in itertools.count(2) if f"{name}-{n}" not in found)
            found[other] = found[name]._replace(name=other, earlier_name="")
        found[name] = Job(name, config, earlier_name, preset, tuple(given))
    configs = [job.config for job in found.values()]
    varied = {key: max((_as_choice(v).value for v in vary[key]), key=bool) for key in vary}
    for preset in presets or [""]:
        require_effect(typed_by_user(preset, {**settings, **varied}), configs)
    return list(found.values())


def _require_list(key: str, values: Any) -> None:
    if not isinstance(values, list | tuple | range) or not values:
        raise ConfigError(f"{key} needs a list of one or more values, not {values!r}")


def _require_few_enough(axes: list[Any]) -> None:
    sizes = [len(axis) for axis in axes if len(axis) > 1]
    if math.prod(sizes) > MOST_RUNS:
        raise ConfigError(
            f"lists of {' x '.join(map(str, sizes))} values make {math.prod(sizes):,} runs, and a "
            f"sweep can have {MOST_RUNS:,} at most. Shorten the lists, or split the sweep."
        )


def _as_choice(value: Any) -> Choice:
    return value if isinstance(value, Choice) else Choice(value, value)


def _name(preset: str, env: str, seed: int, varied: dict[str, Any]) -> str:
    """Readable, and with a hash where making it fit a file name could make two alike.

    A sweep finds its earlier runs by these names, so they must never change.
    """
    parts = [preset] if preset else []
    parts.append(env.replace("ALE/", "").replace("MinAtar/", "MinAtar-"))
    parts += [f"{key}={value}" for key, value in varied.items()]
    text = "_".join(parts)
    tail = "" if slug(text) == text else "-" + hashlib.sha256(text.encode()).hexdigest()[:6]
    return f"{slug(text)}{tail}_seed{seed}"
