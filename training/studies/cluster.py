"""A sweep's runs as Ray tasks. Every node needs Relive, and the sweep's folder at the same path."""

import logging
import os
import time
import warnings
from pathlib import Path
from typing import Any

from ..errors import Locked, RunError, describe
from .plan import Job
from .sweep import Outcomes, planned
from .worker import train_planned

LOST_WORKERS_PER_RUN = 10
LOCK_WAIT_SECONDS = 60


def on_ray(jobs: list[Job], root: Path, address: str, gpus: float) -> Outcomes:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        import ray
    except ModuleNotFoundError:
        raise RunError("--ray needs a package: pip install 'relive-rl[ray]'") from None
    ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    try:
        most_threads = max((job.config.threads for job in jobs), default=1)
        _warn_if_no_node_fits(ray.nodes(), most_threads, gpus)
        task = ray.remote(max_retries=LOST_WORKERS_PER_RUN, max_calls=1, num_gpus=gpus)(_train)
        pending = {
            task.options(num_cpus=job.config.threads).remote(root, job.name): job for job in jobs
        }
        while pending:
            for ready in ray.wait(list(pending), timeout=0.5)[0]:
                try:
                    error = ray.get(ready)
                except ray.exceptions.RayError as lost:
                    error = str(lost)
                yield pending.pop(ready), error
            yield None
    finally:
        ray.shutdown()


def _warn_if_no_node_fits(nodes: list[Any], cpus: int, gpus: float) -> None:
    """Not an error, since a cluster may grow."""
    offers = [node["Resources"] for node in nodes if node["Alive"]]
    if not any(offer.get("CPU", 0) >= cpus and offer.get("GPU", 0) >= gpus for offer in offers):
        warnings.warn(
            f"No node has {cpus} CPUs and {gpus:g} GPUs, so the runs wait until one joins. "
            "Lower --threads or --gpus.",
            stacklevel=1,
        )


def _train(root: Path, name: str) -> str:
    """Ray calls this again when it loses the worker, and the run goes on from its checkpoint."""
    config, give_up = planned(root, name, "toml"), time.monotonic() + LOCK_WAIT_SECONDS
    if not config.exists():
        return f"a worker cannot see {root}. Give --out a folder on storage that all nodes share."
    while True:
        try:
            train_planned(root, name)
            return ""
        except Exception as error:
            # The worker of a lost node can outlive it by some seconds, and holds the run's lock.
            if not isinstance(error, Locked) or time.monotonic() > give_up:
                return describe(error)
            time.sleep(1)
