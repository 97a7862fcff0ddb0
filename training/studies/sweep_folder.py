"""The files through which a sweep and its workers tell each other about a run."""

from pathlib import Path

from ...configs import Config
from ..runs import folder

PLANNED = "planned"  # Holds each run's config and log, and the error of each run that failed.


def planned(root: Path, name: str, suffix: str) -> Path:
    """A run's toml, log or error file. These exist even if the run's own folder does not."""
    return root / PLANNED / f"{name}.{suffix}"


def write_error(root: Path, name: str, cause: str) -> None:
    """Record why a run failed."""
    # A path that is not valid Unicode must not hide the error that mentions it.
    folder.write_text(planned(root, name, "error"), cause.encode(errors="replace").decode())


def read_error(root: Path, name: str) -> str:
    """Why a run failed, or "" if no failure is recorded."""
    path = planned(root, name, "error")
    return path.read_text("utf-8") if path.exists() else ""


def cause_of_failure(root: Path, name: str, config: Config, otherwise: str) -> str:
    """Judge a run whose worker has ended. Returns "" only if its summary shows it finished.

    An exit code proves nothing, since an env can end its process with any code. `otherwise` is
    the cause for a run whose worker had no chance to record one.
    """
    if folder.is_finished(folder.read_summary(root / name), config):
        return ""
    return read_error(root, name) or otherwise


def step_of(run: Path) -> int:
    """How far the run in this folder has come, or 0 if it has not said."""
    step = folder.read_status(run).get("step")
    return step if isinstance(step, int) else 0
