"""Running a list of jobs to their end: here in processes, or on a Ray cluster."""

import dataclasses
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from ...configs import ConfigError
from ...configs.files import to_toml
from ...memory.atomic import FolderLock
from .. import trust
from ..display import Display
from ..errors import RunError, Stopped
from ..process import StopRequests, usable_cores
from ..runs import folder, settings
from . import index, sources
from .cluster import on_ray
from .plan import Job, Outcomes
from .processes import cards_for, in_processes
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
    jobs = [under_its_stored_name(job, root) for job in jobs]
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
    with folder.locked(root) as lock:
        (root / PLANNED).mkdir(exist_ok=True)
        for job in jobs:
            if job.name in finished:
                on_finished(job)
        for job in left:
            folder.write_text(planned(root, job.name, "toml"), to_toml(job.config))
            planned(root, job.name, "error").unlink(missing_ok=True)
            trust.remember(job.config)  # A worker on another machine could not.
        if where.ray:
            outcomes = on_ray(left, root.resolve(), where.ray, where.gpus)
        else:
            outcomes = in_processes(left, root, at_once, cards)
        failures = _follow(outcomes, left, lock, on_finished)
        listed = root / index.write(jobs, folder.still_owned(lock)).name
    failed = f", {failures} failed" if failures else ""
    print(f"{len(jobs) - failures} of {len(jobs)} runs are finished{failed}")
    print(f"{listed} lists their scores, and `relive report` compares them.")
    return int(failures > 0)


def under_its_stored_name(job: Job, root: Path) -> Job:
    """Return the job with the name that its folder has, if release 2 began it."""
    is_earlier = job.earlier_name and (root / job.earlier_name / folder.CONFIG).exists()
    return Job(job.earlier_name, job.config) if is_earlier else job


def _with_resources(job: Job, root: Path, where: Where) -> Job:
    """Settle the threads and the device that the job leaves open."""
    # A run keeps the threads that it had, as another number would round differently. A new run
    # gets one, which does the most in all, and repeats whatever runs beside it.
    path = root / job.name
    had = folder.read_config(path).threads if (path / folder.CONFIG).exists() else 0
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
    if (path / folder.CONFIG).exists():
        saved = folder.read_config(path)
        asked = settings.keeping_earlier(dataclasses.asdict(job.config), saved)
        try:
            settings.require_same(asked, dataclasses.asdict(saved), str(path))
        except ConfigError as error:
            raise RunError(f"{error} Give this sweep another --out.") from None
        is_finished = folder.is_finished(folder.read_summary(path), job.config)
        then, now = (settings.essence("callbacks", each.callbacks) for each in (saved, job.config))
        if is_finished and then != now:
            raise RunError(f"{path} had other callbacks. Give this sweep another --out.")
        if is_finished:
            sources.require_unchanged(root, job.name, job.config)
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
            root = folder.still_owned(lock)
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
