"""Running a list of jobs to their end: here in processes, or on a Ray cluster."""

import dataclasses
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path

from ...configs import ConfigError
from ...configs.files import to_toml
from .. import folder, settings
from ..errors import RunError, Stopped
from ..process import StopRequests, usable_cores
from ..progress import Display
from .plan import Job

PLANNED = "planned"  # Holds each run's config, and the error of each that failed.
ERROR_MARK = "\nerror: "  # Before the cause in the log of a failed run.
Outcomes = Iterator[tuple[Job, str] | None]  # A job with its error or "", or None while waiting.


@dataclasses.dataclass(frozen=True)
class Where:
    jobs: int | None = None
    ray: str | None = None
    gpus: float = 0
    dry_run: bool = False

    def __post_init__(self) -> None:
        if self.jobs is not None and self.jobs < 1:
            raise RunError(f"--jobs must be at least 1, not {self.jobs}")
        if not 0 <= self.gpus <= 1 or (self.gpus and not self.ray):
            raise RunError("--gpus is a share from 0 to 1, and needs --ray. Here, use --device.")


def planned(root: Path, name: str, suffix: str) -> Path:
    return root / PLANNED / f"{name}.{suffix}"


def run(
    jobs: list[Job], root: Path, where: Where, on_finished: Callable[[Job], None] = lambda job: None
) -> int:
    """Returns the exit code: 1 if any run failed."""
    finished = {job.name for job in jobs if _is_finished(job, root)}
    left = [_with_threads(job, root) for job in jobs if job.name not in finished]
    most_threads = max((job.config.threads for job in left), default=1)
    at_once = where.jobs or max(1, usable_cores() // most_threads)
    print(
        f"{len(jobs)} runs in {root}: {len(finished)} finished, {len(left)} to do",
        flush=True,
    )
    if where.dry_run:
        from .estimate import print_estimates

        print_estimates(left, at_once)
        return 0
    with folder.locked(root):
        (root / PLANNED).mkdir(exist_ok=True)
        for job in jobs:
            if job.name in finished:
                on_finished(job)
        for job in left:
            folder.write_text(planned(root, job.name, "toml"), to_toml(job.config))
            planned(root, job.name, "error").unlink(missing_ok=True)
        if where.ray:
            from .cluster import on_ray

            outcomes = on_ray(left, root.resolve(), where.ray, where.gpus)
        else:
            outcomes = _in_processes(left, root, at_once)
        failures = _follow(outcomes, left, root, on_finished)
    print(
        f"{len(jobs) - failures} of {len(jobs)} runs are finished"
        + f", {failures} failed" * bool(failures)
    )
    return int(failures > 0)


def _with_threads(job: Job, root: Path) -> Job:
    """Unless told, a run keeps the threads that it had, as others would round differently.

    A new run gets one, which does the most in all, and repeats whatever runs beside it.
    """
    path = root / job.name
    had = folder.read_config(path).threads if (path / folder.CONFIG).exists() else 0
    return Job(job.name, dataclasses.replace(job.config, threads=job.config.threads or had or 1))


def _is_finished(job: Job, root: Path) -> bool:
    path = root / job.name
    if (path / folder.CONFIG).exists():
        try:
            settings.require_same(
                dataclasses.asdict(job.config),
                dataclasses.asdict(folder.read_config(path)),
                str(path),
            )
        except ConfigError as error:
            raise RunError(f"{error} Give this sweep another --out.") from None
    return folder.is_finished(folder.read_summary(path), job.config)


def _follow(
    outcomes: Outcomes, jobs: list[Job], root: Path, on_finished: Callable[[Job], None]
) -> int:
    done = failures = 0
    display = Display(sum(job.config.steps for job in jobs), 0, quiet=False)
    with StopRequests() as stops, closing(display), closing(outcomes):  # type: ignore[type-var]
        for outcome in outcomes:
            try:
                stops.check()
            except Stopped as stop:
                raise Stopped(
                    stop.signal_number, "Stopped. Run the same command to go on."
                ) from None
            if outcome:
                job, error = outcome
                done, failures = done + 1, failures + bool(error)
                if error:
                    folder.write_text(planned(root, job.name, "error"), error)
                else:
                    on_finished(job)
                print(f"{job.name}: {f'FAILED: {error}' if error else 'finished'}", flush=True)
            if display.is_due:
                steps = sum(_last_step(root / job.name) for job in jobs)
                display.show(steps, f"{done} of {len(jobs)} runs done")
    return failures


def _last_step(path: Path) -> int:
    with suppress(OSError, ValueError, IndexError), (path / folder.METRICS).open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 1000))
        return int(file.read().rsplit(b'{"step": ', 1)[1].split(b",")[0])
    return 0


def _in_processes(jobs: list[Job], root: Path, at_once: int) -> Outcomes:
    """A process for each run, so that even a crash takes no other with it."""
    waiting, running = jobs[::-1], list[tuple[Job, subprocess.Popen]]()
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                running.append((waiting[-1], _start(waiting.pop(), root)))
            for job, process in [pair for pair in running if pair[1].poll() is not None]:
                running.remove((job, process))
                yield job, _cause(planned(root, job.name, "log"), process.returncode)
            time.sleep(0.1)
            yield None
    finally:
        for _, process in running:
            process.terminate()  # It saves a checkpoint first.
        for _, process in running:
            process.wait()


def _cause(log: Path, exit_code: int) -> str:
    if not exit_code:
        return ""
    _, has_said, cause = log.read_text("utf-8", "replace").rpartition(ERROR_MARK)
    return cause.strip() if has_said else f"its process ended with code {exit_code}"


def _start(job: Job, root: Path) -> subprocess.Popen:
    command = [sys.executable, "-m", "relive.training.studies.worker", root.resolve(), job.name]
    with planned(root, job.name, "log").open("wb") as log:
        return subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
