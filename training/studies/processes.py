"""A sweep's runs as processes of this machine."""

import os
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from ...configs import Config
from ...configs.protocols import protocol_of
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
    from .. import parts
    from ..envs import building

    with suppress(Exception):  # The run itself will report it.
        recipe = parts.training_recipe(config, parts.Given())
        with closing(building.make_captured(recipe, ReplayMemory(1), [0])) as env:
            return parts.new_agent(config, parts.Given(), env).device.type == "cuda"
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
    """A worker saves its run and stops when its input closes, as it also does if the sweep dies."""
    assert process.stdin is not None
    process.stdin.close()


def _in_words(exit_code: int) -> str:
    if exit_code == worker.STOPPED:
        return "a signal stopped its process. Run the same command to go on."
    return f"its process ended with code {exit_code} before the run was done"
