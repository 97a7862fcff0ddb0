"""Starting a sweep's runs: as processes of this machine, or as tasks on Ray."""

import os
import signal
import subprocess
import sys
import time
import warnings
from collections import deque
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from ...configs import Config
from ..errors import Stopped
from ..protocols import protocol_of
from ..system import ray_connection
from . import worker
from .plan import Job, Outcomes
from .sweep_folder import cause_of_failure, planned

WORKER = [sys.executable, "-m", worker.__name__]


def cards_for(jobs: list[Job]) -> list[str]:
    """Return the GPUs that the jobs are to share, as CUDA_VISIBLE_DEVICES names them."""
    configs = [job.config for job in jobs if job.config.device != "cpu"]
    if not configs:
        return []
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    kinds = {(protocol_of(config), config.env): config for config in configs if count}
    if not any(map(_takes_a_gpu, kinds.values())):
        return []
    if any(":" in config.device for config in configs):
        return [""]  # The user has chosen the card.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else list(map(str, range(count)))


def _takes_a_gpu(config: Config) -> bool:
    from ...memory import ReplayMemory
    from .. import pieces
    from ..envs.factory import make_captured

    with suppress(Exception):  # The run itself will report it.
        factory = pieces.training_factory(config, pieces.UserObjects())
        with closing(make_captured(factory, ReplayMemory(1), [0])) as env:
            return pieces.new_agent(config, pieces.UserObjects(), env).device.type == "cuda"
    return False


def in_processes(jobs: list[Job], root: Path, at_once: int, cards: Sequence[str] = ()) -> Outcomes:
    """Give each run a process, so that even a crash takes no other run with it."""
    waiting = deque(jobs)
    running: dict[subprocess.Popen, Job] = {}
    card_of: dict[str, str] = {}
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                job = waiting.popleft()
                in_use = [card_of[other.name] for other in running.values()]
                card_of[job.name] = min(cards, key=in_use.count, default="")
                running[_start(job, root, card_of[job.name])] = job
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


def _start(job: Job, root: Path, card: str) -> subprocess.Popen:
    env = os.environ | ({"CUDA_VISIBLE_DEVICES": card} if card else {})
    command = [*WORKER, str(root.resolve()), job.name]
    with planned(root, job.name, "log").open("wb") as log:
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=env)


def _release(process: subprocess.Popen) -> None:
    """Tell a worker to stop.

    A worker saves its run and stops when its input closes, as it also does if the sweep dies.
    """
    assert process.stdin is not None
    process.stdin.close()


def _in_words(exit_code: int) -> str:
    if exit_code == worker.STOPPED:
        return "a signal stopped its process. Run the same command to go on."
    return f"its process ended with code {exit_code} before the run was done"


LOST_WORKERS_PER_RUN = 10


class Preempted(Exception):
    """A signal stopped a worker, which saved its run first. Ray retries the task."""


def on_ray(jobs: list[Job], root: Path, address: str, gpus: float) -> Outcomes:
    """Give each run a task on the cluster at `address`, with its threads and a share of a GPU."""
    with ray_connection(address) as ray:
        most_threads = max((job.config.threads for job in jobs), default=1)
        _warn_if_no_node_fits(ray.nodes(), most_threads, gpus)
        options: dict[str, Any] = {
            "max_retries": LOST_WORKERS_PER_RUN,
            "retry_exceptions": [Preempted],
            "max_calls": 1,
            "num_gpus": gpus,
        }
        task = ray.remote(**options)(run_task)
        pending = {task.options(num_cpus=job.config.threads).remote(root, job): job for job in jobs}
        while pending:
            ended, _ = ray.wait(list(pending), timeout=0.5)
            for reference in ended:
                job = pending.pop(reference)
                try:
                    cause = ray.get(reference)
                except ray.exceptions.RayError as lost:
                    cause = cause_of_failure(root, job.name, job.config, otherwise=str(lost))
                yield job, cause
            yield None


def _warn_if_no_node_fits(nodes: list[Any], cpus: int, gpus: float) -> None:
    """Not an error, since a cluster may grow."""
    offers = [node["Resources"] for node in nodes if node["Alive"]]
    if not any(offer.get("CPU", 0) >= cpus and offer.get("GPU", 0) >= gpus for offer in offers):
        warnings.warn(
            f"No node has {cpus} CPUs and {gpus:g} GPUs, so the runs wait until one joins. "
            "Lower --threads or --gpus.",
            stacklevel=1,
        )


def run_task(root: Path, job: Job) -> str:
    """Train one run on a node, and return the cause of its failure or "".

    Ray calls this again when it loses the worker, and the run goes on from its checkpoint.
    """
    if not planned(root, job.name, "toml").exists():
        return f"a worker cannot see {root}. Give --out a folder on storage that all nodes share."
    # Ray's handler raises SystemExit, which would pass for the env's own. Until the run takes the
    # signal over there is nothing to save, so the worker can simply die and be replaced.
    rays_handler = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        worker.attempt(root, job.name)
    except Stopped as stop:
        # Ray takes any KeyboardInterrupt for a cancellation, which it never retries.
        raise Preempted(str(stop)) from None
    finally:
        signal.signal(signal.SIGTERM, rays_handler)
    # The files are read here, since shared storage can show them to other nodes with a delay.
    return cause_of_failure(root, job.name, job.config, otherwise="it ended before it was done")
