"""From an env's name to the function that makes it. Every command finds an env in this way."""

import contextlib
import functools
import importlib
import importlib.metadata
import inspect
import multiprocessing
import re
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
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
from .. import user_code
from ..errors import RunError

# Packages that register their ids only once imported, and how to get them.
PACKAGES = {
    "MinAtar/": ("minatar.gym", "relive-rl[minatar]"),
    "MiniGrid-": ("minigrid", "minigrid"),
    "highway-": ("highway_env", "highway-env"),
}


def is_atari(name: str) -> bool:
    """Return whether the name is a game's. An id that someone else has registered is theirs."""
    if name.removeprefix("ale_py:").startswith("ALE/"):
        return bool(rom_name(name))
    if find_rom(name) is None:
        return False
    spec = registered(name)
    return spec is None or "ale_py" in str(spec.entry_point)


def is_worker() -> bool:
    """Return whether this process runs one env for an AsyncVectorEnv."""
    return multiprocessing.current_process().name.startswith("Worker<")


def find_maker(name: str, max_steps: int, render: bool = False) -> Callable[..., gym.Env]:
    """Return the function that makes the env of that name.

    `max_steps` replaces a registered time limit. With `render`, the env draws if it can.
    """
    module_name, _, env_id = name.rpartition(":")
    module = user_code.import_module(module_name) if module_name else _import_known_package(env_id)
    spec = registered(env_id)
    could_be_callable = module_name and all(part.isidentifier() for part in env_id.split("."))
    if name == user_code.NAMELESS or (could_be_callable and (hasattr(module, env_id) or not spec)):
        maker = creator = user_code.find(name, "env")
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
    """Return whether the function can be called with that keyword."""
    parameters = inspect.signature(function).parameters.values()
    return any(p.name == keyword or p.kind == p.VAR_KEYWORD for p in parameters)


def registered(env_id: str) -> Any:
    """Return the id's spec, if there is one. An id with no version means the newest."""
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


SECONDS = 20  # For trying the candidates, after which the id is simply reported as unknown.
MOST_CANDIDATES = 20

# It runs in a process of its own, so that no stranger's import can change or crash ours.
TRIAL = """
import contextlib, importlib, sys
import gymnasium

env_id, *modules = sys.argv[1:]
for module in modules:
    with contextlib.suppress(BaseException), contextlib.redirect_stdout(sys.stderr):
        importlib.import_module(module)
    if any(env_id in (known, known.rpartition("-v")[0]) for known in gymnasium.registry):
        print("\\n" + module)
        sys.exit(0)
sys.exit(1)
"""


def module_that_registers(env_id: str) -> str:
    """Return the module whose import registers the id, or "" if no installed one does."""
    candidates = list(dict.fromkeys(_candidates(env_id)))[:MOST_CANDIDATES]
    if not candidates:
        return ""
    # With -P, no file in the working directory can pass for one of those modules.
    command = [sys.executable, "-P", "-c", TRIAL, env_id, *candidates]
    with contextlib.suppress(subprocess.SubprocessError):
        trial = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=SECONDS, check=True
        )
        named = set(trial.stdout.decode(errors="replace").split())
        return next((module for module in candidates if module in named), "")
    return ""


def _candidates(env_id: str) -> Iterator[str]:
    """Yield the modules that register envs and mention the id's first word, packages first."""
    # Ids are often put together in a loop, so the whole of one may stand nowhere in the source.
    word = re.match(r"[A-Za-z][a-z]*[A-Z]*[a-z]*|", env_id)[0].lower().encode()  # type: ignore[index]
    for file in _files_of_gymnasiums_users():
        with contextlib.suppress(OSError):
            source = file.read_binary().lower()
            if word and b"register" in source and b"gymnasium" in source and word in source:
                parts = [part for part in file.with_suffix("").parts if part != "__init__"]
                yield parts[0]
                yield ".".join(parts)


def _files_of_gymnasiums_users() -> Iterator[importlib.metadata.PackagePath]:
    for package in importlib.metadata.distributions():
        # One that needs Gymnasium only for an extra, as Ray does, is no collection of envs.
        needs = [line.lower() for line in package.requires or () if "extra ==" not in line]
        if package.name != "relive-rl" and any(line.startswith("gymnasium") for line in needs):
            yield from filter(_is_library_module, package.files or ())


def _is_library_module(file: importlib.metadata.PackagePath) -> bool:
    """Return whether a file is a module that is safe to import.

    Importing a script, a test or an example could start anything.
    """
    names = file.with_suffix("").parts if file.suffix == ".py" else ()
    is_program = any(re.match("__main__|test|example|script", name) for name in names)
    return len(names) > 0 and all(map(str.isidentifier, names)) and not is_program
