"""The files through which a sweep and its workers tell each other about a run."""

import functools
import hashlib
import os
import sys
from pathlib import Path

from ...configs import Config
from ...memory.datasets import texts_in
from .. import files, user_code
from ..errors import RunError, is_users

PLANNED = "planned"  # Holds each run's config and log, and the error of each run that failed.


def planned(root: Path, name: str, suffix: str) -> Path:
    """Return a run's toml, log or error file. These exist even if the run's own folder does not."""
    return root / PLANNED / f"{name}.{suffix}"


def write_error(root: Path, name: str, cause: str) -> None:
    """Record why a run failed."""
    # A path that is not valid Unicode must not hide the error that mentions it.
    files.write_text(planned(root, name, "error"), cause.encode(errors="replace").decode())


def read_error(root: Path, name: str) -> str:
    """Return why a run failed, or "" if no failure is recorded."""
    path = planned(root, name, "error")
    return path.read_text("utf-8") if path.exists() else ""


def cause_of_failure(root: Path, name: str, config: Config, otherwise: str) -> str:
    """Judge a run whose worker has ended. Returns "" only if its summary shows it finished.

    An exit code proves nothing, since an env can end its process with any code. `otherwise` is
    the cause for a run whose worker had no chance to record one.
    """
    if files.is_finished(files.read_summary(root / name), config):
        return ""
    return read_error(root, name) or otherwise


def step_of(run: Path) -> int:
    """Return how far the run in this folder has come, or 0 if it has not said."""
    step = files.read_status(run).get("step")
    return step if isinstance(step, int) else 0


DATA_FILES = (files.CHECKPOINT, files.MODEL, "memory.relive", "data/metadata.json")


def named_sources(config: Config) -> dict[str, str]:
    """Return the digest of each file that a config names, as code, as data or in an argument."""
    code = (
        config.env,
        config.eval_env,
        config.wrappers,
        config.network,
        config.rule,
        config.explorer,
    )
    arguments = config.env_kwargs, config.eval_env_kwargs, config.preload, config.init_from
    arguments += config.test_env, config.test_env_kwargs, config.baselines  # type: ignore[assignment]
    paths = [user_code.users_file(text) or text for text in texts_in((code, arguments))]
    paths += map(user_code.users_file, map(user_code.name_in, config.callbacks))  # type: ignore[arg-type]
    for data in filter(None, (config.preload, config.init_from)):
        paths += [Path(data, name) for name in DATA_FILES]
    return _digests(paths)


def imported_sources() -> dict[str, str]:
    """Return the digest of each of the user's modules that this process has imported."""
    paths = [vars(module).get("__file__") for module in list(sys.modules.values()) if module]
    return _digests([file for file in paths if isinstance(file, str) and is_users(file)])


def _digests(paths: list) -> dict[str, str]:
    found = [os.path.abspath(path) for path in paths if path and os.path.isfile(path)]
    return {file: _digest(file, os.stat(file).st_ctime_ns, os.stat(file).st_size) for file in found}


@functools.cache
def _digest(path: str, *version: int) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def record_sources(root: Path, name: str, digests: dict[str, str]) -> None:
    """Write down the files that a run is trained with."""
    files.write_json(planned(root, name, "sources"), digests)


def require_unchanged(root: Path, name: str, config: Config) -> None:
    """Refuse a finished run whose files have been edited since."""
    named = named_sources(config)
    then = files.read_json(planned(root, name, "sources"))
    if then is None:  # Only the clock can tell.
        scored_at = (root / name / files.SUMMARY).stat().st_mtime
        changed = [file for file in named if os.path.getmtime(file) > scored_at]
    else:
        changed = [file for file, digest in named.items() if digest not in then.values()]
        changed += [file for file, digest in _digests(list(then)).items() if digest != then[file]]
    if changed:
        raise RunError(
            f"{changed[0]} has changed since {root / name} was trained, so its score may no longer "
            "hold. Give this sweep another --out, or undo the change."
        )
