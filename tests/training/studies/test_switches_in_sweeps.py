"""Sweeps, dry runs and reports take the recurrent, hindsight and offline switches."""

from pathlib import Path

import gymnasium as gym
import pytest
from helpers import QUICK, ROOT, filled, flags, relive

from relive.configs import load
from relive.configs.files import to_toml
from relive.training import train
from relive.training.errors import RunError
from relive.training.protocols import varied
from relive.training.studies import estimate, plan, scores, sweep, worker

BITS = f"{ROOT}/examples/bit_flipping.py:BitFlipping"
OFFLINE = {"offline": True, "preload": "log.relive", "steps": 20, "hidden": [8]}
SWITCHES = {
    "recurrent": QUICK | {"recurrent": True, "steps": 100, "recurrent_units": 4},
    "hindsight": QUICK | {"hindsight": True, "env": BITS, "steps": 100},
    "offline": OFFLINE,
    "shown": QUICK | {"preload": "log.relive", "demonstration_share": 0.25, "steps": 100},
}

FIRST_ATARI = {
    "n_step": 4, "augment_shift": 0, "double": True, "frame_differences": 0, "muon": False,
    "learning_rate": 5e-4, "learning_rate_end": 0, "learning_rate_steps": 0, "weight_decay": 0,
}  # fmt: skip


@pytest.fixture(autouse=True)
def a_log(in_an_empty_folder):
    filled(gym.make("CartPole-v1"), 60).save("log.relive")


def in_this_process(jobs, root, *_):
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
    assert sweep.settings.for_resumed_run(Path("run"), "der", {}, False).skip_newest == 0
    job = sweep.as_it_began(plan.Job("run", load("der"), preset="der"), Path())
    assert job.config == earlier and not sweep._is_finished(job, Path())
    assert scores.unstarted(earlier).protocol == "der"
    assert scores.unstarted(load("der", skip_newest=0)).protocol == "der skip_newest=0"


@pytest.mark.parametrize("source", [None, "atari"])
def test_an_atari_run_of_the_first_release_keeps_its_settings_and_its_name(source):
    earlier = load("atari", **FIRST_ATARI)
    Path("run").mkdir()
    Path("run/config.toml").write_text(to_toml(earlier))
    resumed = sweep.settings.for_resumed_run(Path("run"), source, {}, False)
    assert {key: getattr(resumed, key) for key in FIRST_ATARI} == FIRST_ATARI
    job = sweep.as_it_began(plan.Job("run", load("atari"), preset=source), Path())
    assert job.config == earlier and not sweep._is_finished(job, Path())


def test_reports_keep_the_two_versions_of_atari_apart():
    for settings, name, n_step in [(FIRST_ATARI, "atari", "4"), ({}, "atari-v2", "5")]:
        configs = load("atari", **settings), load("atari", **settings | {"n_step": 9})
        names = [scores.unstarted(config).protocol for config in configs]
        assert names == [name, f"{name} n_step=9"]
        assert list(varied(names).values()) == [{"n_step": n_step}, {"n_step": "9"}]


def test_a_users_change_is_not_taken_for_a_presets():
    Path("run").mkdir()
    Path("run/config.toml").write_text(to_toml(load("general", learning_rate=5e-4)))
    with pytest.raises(RunError, match="learning_rate is 0.0005"):
        sweep._is_finished(plan.Job("run", load("general", learning_rate=1e-3)), Path())


def test_pong_fast_keeps_the_settings_that_it_was_tuned_with():
    assert {key: getattr(load("pong-fast"), key) for key in FIRST_ATARI} == FIRST_ATARI
