"""From an env's name to the function that makes it. Every command finds an env in this way."""

import contextlib
import functools
import importlib
import inspect
import multiprocessing
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import (
    find_highest_version,
    get_env_id,
    load_env_creator,
    parse_env_id,
)

from ...configs.values import nearest
from ...wrappers.atari_pipeline import find_rom, game_ids, rom_name
from .. import importing
from ..errors import RunError
from .installed import module_that_registers

# Packages that register their ids only once imported, and how to get them.
PACKAGES = {
    "MinAtar/": ("minatar.gym", "relive-rl[minatar]"),
    "MiniGrid-": ("minigrid", "minigrid"),
    "highway-": ("highway_env", "highway-env"),
}


def is_atari(name: str) -> bool:
    """Whether the name is a game's. An id that someone else has registered is theirs."""
    if name.removeprefix("ale_py:").startswith("ALE/"):
        return bool(rom_name(name))
    if find_rom(name) is None:
        return False
    spec = registered(name)
    return spec is None or "ale_py" in str(spec.entry_point)


def is_worker() -> bool:
    """Whether this process runs one env for an AsyncVectorEnv."""
    return multiprocessing.current_process().name.startswith("Worker<")


def find_maker(name: str, max_steps: int, render: bool = False) -> Callable[..., gym.Env]:
    """`max_steps` replaces a registered time limit. With `render`, the env draws if it can."""
    module_name, _, env_id = name.rpartition(":")
    module = importing.import_module(module_name) if module_name else _import_known_package(env_id)
    spec = registered(env_id)
    could_be_callable = module_name and all(part.isidentifier() for part in env_id.split("."))
    if name == importing.NAMELESS or (could_be_callable and (hasattr(module, env_id) or not spec)):
        maker = creator = importing.find(name, "env")
    elif spec:
        # The adapter checks all that Gymnasium's checker does, and at every step.
        options: Any = {"max_episode_steps": max_steps or None, "disable_env_checker": True}
        maker = functools.partial(gym.make, spec.id, **options)
        entry = spec.entry_point
        creator = load_env_creator(entry) if isinstance(entry, str) else entry
    else:
        raise _unknown(env_id)
    if render and takes(creator, "render_mode"):
        return lambda **options: maker(**options | {"render_mode": "rgb_array"})
    return maker


def takes(function: Any, keyword: str) -> bool:
    """Whether the function can be called with that keyword."""
    parameters = inspect.signature(function).parameters.values()
    return any(p.name == keyword or p.kind == p.VAR_KEYWORD for p in parameters)


def registered(env_id: str) -> Any:
    """The id's spec, if there is one. An id with no version means the newest."""
    with contextlib.suppress(gym.error.Error):
        namespace, name, version = parse_env_id(env_id)
        if version is None:
            env_id = get_env_id(namespace, name, find_highest_version(namespace, name))
    return gym.registry.get(env_id)


def _unknown(env_id: str) -> RunError:
    if module := module_that_registers(env_id):
        return RunError(
            f"there is no env {env_id!r} until the installed module {module} is imported. "
            f"Give the env as {module}:{env_id}"
        )
    hint = nearest(env_id, [*gym.registry, *game_ids()])
    return RunError(
        f"there is no env {env_id!r}. Did you mean {hint}? "
        "For your own, give package:Id, module:callable or file.py:callable."
    )


def _import_known_package(env_id: str) -> Any:
    for prefix, (module_name, package) in PACKAGES.items():
        if env_id.startswith(prefix) and env_id not in gym.registry:
            try:
                module = importlib.import_module(module_name)
            except ImportError:
                raise RunError(f"{env_id} needs a package: pip install '{package}'") from None
            with warnings.catch_warnings(action="ignore"), contextlib.suppress(AttributeError):
                module.register_envs()
