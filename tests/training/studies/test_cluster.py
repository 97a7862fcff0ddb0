"""A sweep on Ray."""

import subprocess
import sys
from pathlib import Path

import tomli_w
from helpers import QUICK, TESTS, assert_same_run, needs_sealed_ray, summary

from relive.training import train
from relive.training.studies import launching, plan

from .study_parts import held_after


def test_a_node_that_cannot_see_the_sweeps_folder_says_so():
    [job] = plan.jobs(seeds=[0])
    assert "storage that all nodes share" in launching.run_task(Path("elsewhere"), job)


@needs_sealed_ray
def test_runs_survive_the_loss_of_a_ray_node_and_a_sigterm_to_a_worker():
    # Each of a run's two envs is held after 60 steps, which is past the checkpoint at step 100.
    settings = QUICK | {"steps": 1_000, "checkpoint_every": 100, "wrappers": held_after(60)}
    Path("sweep.toml").write_text(tomli_w.dumps({"seeds": [0, 1], "settings": settings}))
    command = ["unshare", "-rn", sys.executable, TESTS / "two_ray_nodes.py", "sweep.toml"]
    subprocess.run(command, check=True, timeout=240)
    runs = sorted(Path("out").glob("*_seed*"))
    resumed_from = [summary(run)["resumed_from_step"] for run in runs]
    assert min(resumed_from) >= 100
    assert any(step % 100 for step in resumed_from), "SIGTERM did not save the run"
    for seed, run in enumerate(runs):
        assert_same_run(run, train(**settings, seed=seed).folder)
