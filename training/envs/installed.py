"""Finding the installed package that registers an env id. Most do so only once imported."""

import contextlib
import importlib.metadata
import re
import subprocess
import sys
from collections.abc import Iterator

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
    """The module whose import registers the id, or "" if no installed one does."""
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
    """Modules that register envs and mention the id's first word. Each follows its package."""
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
    """Importing a script, a test or an example could start anything."""
    names = file.with_suffix("").parts if file.suffix == ".py" else ()
    is_program = any(re.match("__main__|test|example|script", name) for name in names)
    return len(names) > 0 and all(map(str.isidentifier, names)) and not is_program
