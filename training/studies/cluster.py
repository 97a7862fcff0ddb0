"""A sweep's runs as Ray tasks. Every node needs Relive, and the sweep's folder at the same path."""

import signal
import warnings
from pathlib import Path
from typing import Any

from ..errors import Stopped
from ..on_ray import connected
from . import worker
from .plan import Job, Outcomes
from .sweep_folder import cause_of_failure, planned

LOST_WORKERS_PER_RUN = 10


class Preempted(Exception):
    """A signal stopped a worker, which saved its run first. Ray retries the task."""


def on_ray(jobs: list[Job], root: Path, address: str, gpus: float) -> Outcomes:
    """Give each run a task on the cluster at `address`, with its threads and a share of a GPU."""
    with connected(address) as ray:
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
