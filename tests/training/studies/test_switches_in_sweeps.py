"""Sweeps, dry runs and reports take the recurrent, hindsight and offline switches."""

from pathlib import Path

import gymnasium as gym
import pytest
from helpers import QUICK, ROOT, filled, flags, relive

from relive.configs import load
from relive.configs.files import to_toml
from relive.training import train
from relive.training.studies import estimate, plan, scores, sweep, worker

BITS = f"{ROOT}/examples/bit_flipping.py:BitFlipping"
OFFLINE = {"offline": True, "preload": "log.relive", "steps": 20, "hidden": [8]}
SWITCHES = {
    "recurrent": QUICK | {"recurrent": True, "steps": 100, "recurrent_units": 4},
    "hindsight": QUICK | {"hindsight": True, "env": BITS, "steps": 100},
    "offline": OFFLINE,
    "shown": QUICK | {"preload": "log.relive", "demonstration_share": 0.25, "steps": 100},
}


@pytest.fixture(autouse=True)
def a_log(in_an_empty_folder):
    filled(gym.make("CartPole-v1"), 60).save("log.relive")


def in_this_process(jobs, root, at_once):
    for job in jobs:
        worker.attempt(root, job.name)
        yield job, ""


def test_a_sweep_trains_estimates_and_reports_each(capsys, monkeypatch):
    monkeypatch.setattr(estimate, "WARM_UP_STEPS", 40)
    monkeypatch.setattr(estimate, "SECONDS_OF_LEARNING", 0)
    jobs = [
        plan.Job(name, plan.jobs(seeds=[0], settings=settings)[0].config)
        for name, settings in SWITCHES.items()
    ]
    sweep.run(jobs, Path("sweep"), sweep.Where(dry_run=True))
    assert capsys.readouterr().out.count("of RAM  ") == 4
    monkeypatch.setattr(sweep, "in_processes", in_this_process)
    assert sweep.run(jobs, Path("sweep"), sweep.Where(jobs=1)) == 0
    rows = scores.collect(Path("sweep"))
    assert [row.status for row in rows] == ["finished"] * 4
    assert len({row.protocol for row in rows}) == 4
    assert relive(capsys, "report", "sweep")[0] == 0


def test_an_offline_run_resumes_under_the_preset_that_it_named(capsys):
    assert relive(capsys, "train", "cartpole", *flags(OFFLINE), "--out=run")[0] == 0
    result = train(preset="cartpole", **OFFLINE | {"steps": 30}, out="run", resume=True)
    assert result.summary["resumed_from_step"] == 20


def test_a_run_from_before_a_change_to_its_preset_keeps_its_settings_and_its_name():
    earlier = load("der", noise_bias_by_outputs=False, noise_shared=False, skip_newest=0)
    Path("run").mkdir()
    Path("run/config.toml").write_text(to_toml(earlier))
    assert sweep.settings.for_resumed_run(Path("run"), "der", {}).skip_newest == 0
    assert not sweep._is_finished(plan.Job("run", load("der")), Path())
    assert scores.unstarted(earlier).protocol == "der"
    assert scores.unstarted(load("der", skip_newest=0)).protocol == "der skip_newest=0"
