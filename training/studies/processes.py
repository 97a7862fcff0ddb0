"""A sweep's runs as processes of this machine."""

import subprocess
import sys
import time
from collections import deque
from pathlib import Path

from . import worker
from .plan import Job, Outcomes
from .sweep_folder import cause_of_failure, planned

WORKER = [sys.executable, "-m", worker.__name__]


def in_processes(jobs: list[Job], root: Path, at_once: int) -> Outcomes:
    """Give each run a process, so that even a crash takes no other run with it."""
    waiting = deque(jobs)
    running: dict[subprocess.Popen, Job] = {}
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                job = waiting.popleft()
                running[_start(job, root)] = job
            ended = [process for process in running if process.poll() is not None]
            for process in ended:
                job = running.pop(process)
                _release(process)
                ending = _in_words(process.returncode)
                yield job, cause_of_failure(root, job.name, job.config, otherwise=ending)
            time.sleep(0.1)
            yield None
    finally:
        for process in running:
            _release(process)
        for process in running:
            process.wait()


def _start(job: Job, root: Path) -> subprocess.Popen:
    command = [*WORKER, str(root.resolve()), job.name]
    with planned(root, job.name, "log").open("wb") as log:
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log)


def _release(process: subprocess.Popen) -> None:
    """A worker saves its run and stops when its input closes, as it also does if the sweep dies."""
    assert process.stdin is not None
    process.stdin.close()


def _in_words(exit_code: int) -> str:
    if exit_code == worker.STOPPED:
        return "a signal stopped its process. Run the same command to go on."
    return f"its process ended with code {exit_code} before the run was done"
