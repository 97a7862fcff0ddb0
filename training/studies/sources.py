"""The user's files that a run of a sweep depends on, so that an edit cannot go unnoticed."""

import functools
import hashlib
import os
import sys
from pathlib import Path

from ...configs import Config
from ...memory.datasets import texts_in
from .. import importing
from ..errors import RunError, is_users
from ..runs import folder
from .sweep_folder import planned

DATA_FILES = (folder.CHECKPOINT, folder.MODEL, "memory.relive", "data/metadata.json")


def named_by(config: Config) -> dict[str, str]:
    """Return the digest of each file that a config names, as code, as data or in an argument."""
    code = config.env, config.eval_env, config.wrappers, config.network, config.rule
    arguments = config.env_kwargs, config.eval_env_kwargs, config.preload, config.init_from
    paths = [importing.users_file(text) or text for text in texts_in((code, arguments))]
    paths += map(importing.users_file, map(importing.name_in, config.callbacks))  # type: ignore[arg-type]
    for data in filter(None, (config.preload, config.init_from)):
        paths += [Path(data, name) for name in DATA_FILES]
    return _digests(paths)


def imported() -> dict[str, str]:
    """Return the digest of each of the user's modules that this process has imported."""
    files = [vars(module).get("__file__") for module in list(sys.modules.values()) if module]
    return _digests([file for file in files if isinstance(file, str) and is_users(file)])


def _digests(paths: list) -> dict[str, str]:
    files = [os.path.abspath(path) for path in paths if path and os.path.isfile(path)]
    return {file: _digest(file, os.stat(file).st_ctime_ns, os.stat(file).st_size) for file in files}


@functools.cache
def _digest(path: str, *version: int) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def record(root: Path, name: str, digests: dict[str, str]) -> None:
    """Write down the files that a run is trained with."""
    folder.write_json(planned(root, name, "sources"), digests)


def require_unchanged(root: Path, name: str, config: Config) -> None:
    """Refuse a finished run whose files have been edited since."""
    named = named_by(config)
    then = folder.read_json(planned(root, name, "sources"))
    if then is None:  # Only the clock can tell.
        scored_at = (root / name / folder.SUMMARY).stat().st_mtime
        changed = [file for file in named if os.path.getmtime(file) > scored_at]
    else:
        changed = [file for file, digest in named.items() if digest not in then.values()]
        changed += [file for file, digest in _digests(list(then)).items() if digest != then[file]]
    if changed:
        raise RunError(
            f"{changed[0]} has changed since {root / name} was trained, so its score may no longer "
            "hold. Give this sweep another --out, or undo the change."
        )
