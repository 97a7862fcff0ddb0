"""A sweep's runs as Ray tasks. Every node needs Relive, and the sweep's folder at the same path."""

import logging
import os
import time
from pathlib import Path

from ..errors import RunError, describe
from .plan import Job
from .sweep import Outcomes, planned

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
        task = ray.remote(max_retries=LOST_WORKERS_PER_RUN, max_calls=1, num_gpus=gpus)(_train)
        pending = {
            task.options(num_cpus=job.config.threads or 1).remote(
                root, job.name, job.config.steps
            ): job
            for job in jobs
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


def _train(root: Path, name: str, steps: int) -> str:
    """Ray calls this again when it loses the worker, and the run goes on from its checkpoint."""
    from ..run import train

    config, give_up = planned(root, name, "toml"), time.monotonic() + LOCK_WAIT_SECONDS
    if not config.exists():
        return f"a worker cannot see {root}. Give --out a folder on storage that all nodes share."
    while True:
        try:
            train(preset=config, out=root / name, steps=steps, resume=True, quiet=True)
            return ""
        except Exception as error:
            # The worker of a lost node can outlive it by some seconds, and holds the run's lock.
            if "another process" not in str(error) or time.monotonic() > give_up:
                return describe(error)
            time.sleep(1)
