"""Running a list of jobs to their end: here in processes, or on a Ray cluster."""

import dataclasses
import json
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from ...configs import ConfigError
from ...configs.files import to_toml
from ...configs.privacy import redacted
from ...configs.schema import FIELDS
from ...memory.atomic import FolderLock
from .. import files, settings, trust
from ..display import Display
from ..errors import RunError, Stopped
from ..files import is_cut
from ..system import StopRequests, usable_cores
from . import score_table, sweep_folder
from .launching import cards_for, in_processes, on_ray
from .plan import Job, Outcomes
from .sweep_folder import PLANNED, planned, step_of, write_error


@dataclasses.dataclass(frozen=True)
class Where:
    """Where the runs go: to `jobs` processes here, to a Ray cluster, or nowhere in a dry run."""

    jobs: int | None = None
    ray: str | None = None
    gpus: float = 0
    dry_run: bool = False

    def __post_init__(self) -> None:
        if self.jobs is not None and self.jobs < 1:
            raise RunError(f"--jobs must be at least 1, not {self.jobs}")
        if not 0 <= self.gpus <= 1 or (self.gpus and not self.ray):
            raise RunError("--gpus is a share from 0 to 1, and needs --ray. Here, use --device.")


def run(
    jobs: list[Job], root: Path, where: Where, on_finished: Callable[[Job], None] = lambda job: None
) -> int:
    """Train the jobs that are not finished in `root`. Returns the exit code: 1 if any failed.

    `on_finished` is called for every finished job, including those of earlier calls.
    """
    jobs = [as_it_began(job, root) for job in jobs]
    finished = {job.name for job in jobs if _is_finished(job, root)}
    left = [_with_resources(job, root, where) for job in jobs if job.name not in finished]
    most_threads = max((job.config.threads for job in left), default=1)
    cards = [] if where.ray else cards_for(left)
    at_once = max(1, usable_cores() // most_threads)
    at_once = where.jobs or min(at_once, len(cards) or at_once)
    print(f"{len(jobs)} runs in {root}: {len(finished)} finished, {len(left)} to do", flush=True)
    if where.dry_run:
        from .estimate import print_estimates  # Only a dry run needs torch in this process.

        print_estimates(left, at_once)
        return 0
    with files.locked(root) as lock:
        (root / PLANNED).mkdir(exist_ok=True)
        for job in jobs:
            if job.name in finished:
                on_finished(job)
        for job in left:
            files.write_text(planned(root, job.name, "toml"), to_toml(job.config))
            planned(root, job.name, "error").unlink(missing_ok=True)
            trust.remember(job.config)  # A worker on another machine could not.
        if where.ray:
            outcomes = on_ray(left, root.resolve(), where.ray, where.gpus)
        else:
            outcomes = in_processes(left, root, at_once, cards)
        failures = _follow(outcomes, left, lock, on_finished)
        listed = root / write_index(jobs, files.still_owned(lock)).name
    failed = f", {failures} failed" if failures else ""
    print(f"{len(jobs) - failures} of {len(jobs)} runs are finished{failed}")
    print(f"{listed} lists their scores, and `relive report` compares them.")
    return int(failures > 0)


def as_it_began(job: Job, root: Path) -> Job:
    """Give a job that has been begun its folder's name, and the values that its preset had."""
    if job.earlier_name and (root / job.earlier_name / files.CONFIG).exists():
        job = job._replace(name=job.earlier_name)
    if not (root / job.name / files.CONFIG).exists():
        return job
    saved = files.read_config(root / job.name)
    kept = {key: getattr(saved, key) for key in settings.kept_by(saved, job.preset, job.typed)}
    return job._replace(config=dataclasses.replace(job.config, **kept))


def _with_resources(job: Job, root: Path, where: Where) -> Job:
    """Settle the threads and the device that the job leaves open."""
    # A run keeps the threads that it had, as another number would round differently. A new run
    # gets one, which does the most in all, and repeats whatever runs beside it.
    path = root / job.name
    had = files.read_config(path).threads if (path / files.CONFIG).exists() else 0
    config = dataclasses.replace(job.config, threads=job.config.threads or had or 1)
    if config.memory_directory:  # Only one memory can write to a directory.
        own = Path(config.memory_directory, job.name)
        config = dataclasses.replace(config, memory_directory=str(own))
    # Ray does not hide a node's GPUs from a task that reserved none.
    if where.ray and not where.gpus and config.device == "auto":
        config = dataclasses.replace(config, device="cpu")
    return Job(job.name, config)


def _is_finished(job: Job, root: Path) -> bool:
    """Also refuses a folder whose run has other settings than the job."""
    path = root / job.name
    if (path / files.CONFIG).exists():
        saved = files.read_config(path)
        asked = dataclasses.asdict(job.config)
        try:
            settings.require_same(asked, dataclasses.asdict(saved), str(path))
        except ConfigError as error:
            raise RunError(f"{error} Give this sweep another --out.") from None
        is_finished = files.is_finished(files.read_summary(path), job.config)
        then, now = (settings.essence("callbacks", each.callbacks) for each in (saved, job.config))
        if is_finished and then != now:
            raise RunError(f"{path} had other callbacks. Give this sweep another --out.")
        if is_finished:
            sweep_folder.require_unchanged(root, job.name, job.config)
        return is_finished
    return False


def _follow(
    outcomes: Outcomes, jobs: list[Job], lock: FolderLock, on_finished: Callable[[Job], None]
) -> int:
    """Show the progress and each outcome as it comes. Returns the number of failures."""
    done = 0
    failures = 0
    display = Display(sum(job.config.steps for job in jobs), 0)
    with StopRequests() as stops, closing(display), closing(outcomes):
        for outcome in outcomes:
            root = files.still_owned(lock)
            try:
                stops.check()
            except Stopped as stop:
                message = "Stopped. Run the same command to go on."
                raise Stopped(stop.signal_number, message) from None
            if outcome:
                job, cause = outcome
                done += 1
                if cause:
                    failures += 1
                    write_error(root, job.name, cause)  # A worker that died could not.
                    print(f"{job.name}: FAILED: {cause}", flush=True)
                else:
                    on_finished(job)
                    print(f"{job.name}: finished", flush=True)
            if display.is_due:
                steps = sum(step_of(root / job.name) for job in jobs)
                display.show(steps, f"{done} of {len(jobs)} runs done")
    return failures


INDEX = "runs.csv"


def write_index(jobs: list[Job], root: Path) -> Path:
    """Write a line for each run, with the settings in which the runs differ, the best first."""
    varied = [
        name
        for name in FIELDS
        if any(getattr(job.config, name) != getattr(jobs[0].config, name) for job in jobs)
    ]
    summaries = {job.name: files.read_summary(root / job.name) or {} for job in jobs}
    scores = {job.name: _score(job, summaries[job.name]) for job in jobs}
    cut = ["eval_cut_episodes"] if any(map(is_cut, summaries.values())) else []
    lines: list[list[Any]] = [["folder", *varied, *cut, "final_score"]]
    for name, config, *_ in sorted(
        jobs, key=lambda job: (scores[job.name] is not None, scores[job.name] or 0), reverse=True
    ):
        settings = [_cell(redacted(key, getattr(config, key))) for key in varied]
        lines.append([name, *settings, *map(summaries[name].get, cut), scores[name]])
    path = files.free_path(root / INDEX, _may_replace)
    files.write_text(path, score_table.to_csv([*map(score_table.as_text, line)] for line in lines))
    return path


def _may_replace(path: Path) -> bool:
    """Return whether the file is missing, or has none but our own columns."""
    if not path.is_file():
        return not path.exists()
    first, *middle = path.read_bytes().partition(b"\n")[0].decode(errors="replace").split(",")
    return first == "folder" and set(middle) <= {*FIELDS, "eval_cut_episodes", "final_score"}


def _cell(value: Any) -> Any:
    return value if isinstance(value, str | int | float) else json.dumps(value, ensure_ascii=False)


def _score(job: Job, summary: dict[str, Any]) -> Any:
    return summary.get("score") if summary and files.is_finished(summary, job.config) else None
