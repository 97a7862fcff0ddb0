"""Sweeps on this machine: their outcomes, their interruptions and the named studies."""

import contextlib
import csv
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import tomli_w
from helpers import QUICK, TESTS, flags, summary

from relive.configs import load
from relive.configs.files import to_toml
from relive.training import files
from relive.training.cli import main
from relive.training.studies import launching, plan, reproduce, scores, sweep, sweep_folder, worker

from .study_parts import HOLD, held_after, held_processes, row


@pytest.fixture
def given_jobs(monkeypatch):
    """The jobs that a sweep hands to processes or to Ray. None is run."""
    given = []

    def note(jobs, *args):
        given.extend(jobs)
        yield None

    monkeypatch.setattr(sweep, "in_processes", note)
    monkeypatch.setattr(sweep, "on_ray", note)
    return given


def test_a_sweep_goes_on_past_a_failure_and_does_only_what_is_left(capsys, request):
    Path("sweep.toml").write_text(
        f"envs = ['{TESTS}/envs.py:Faulty']\nseeds = [0]\n"
        "[vary]\nenv_kwargs = [{fault = 'raise'}, {}]"
    )
    command = ["sweep", "sweep.toml", "--out=out", *flags(QUICK)]
    assert main([*command, "--dry-run"]) == 0 and not Path("out").exists()
    said = capsys.readouterr().out
    assert (said.count("would fail"), said.count("of disk")) == (1, 2)
    assert main(command) == 1 and "the simulator broke" in capsys.readouterr().out
    assert sorted(run.status[:6] for run in scores.collect(Path("out"))) == ["failed", "finish"]
    assert main([*command, "--vary=env_kwargs=[{}]"]) == 0 and "0 to do" in capsys.readouterr().out
    assert main([*command, "--gamma=0.5"]) == 1 and "another --out" in capsys.readouterr().err
    request.getfixturevalue("workers_in_this_process")
    assert main([*command, "--vary=env_kwargs=[{}]", "--steps=600"]) == 0
    assert summary(next(Path("out").glob("*/summary.json")).parent)["resumed_from_step"] == 400
    assert (
        main(["report", "out"]) == 0
        and "the simulator broke" in Path("out/report.html").read_text()
    )


def test_a_study_skips_the_runs_that_its_table_holds(monkeypatch, workers_in_this_process):
    monkeypatch.setitem(
        reproduce.STUDIES, "tiny", {"presets": ["cartpole"], "seeds": [0, 1], "settings": QUICK}
    )
    held = scores.unstarted(load("cartpole", **QUICK))._replace(status="finished", score=-7.0)
    scores.write_table([held, row()], Path("table.csv"))
    assert main(["reproduce", "tiny", "--table=table.csv", "--device=cpu", "--threads=2"]) == 0
    [ran] = Path("runs/tiny").glob("*_seed*")
    config = load(ran / "config.toml")
    assert (config.device, config.threads) == ("cpu", 2)
    assert [r.score for r in scores.read_table(Path("table.csv"))] == [
        -7,
        summary(ran)["score"],
        14.8,
    ]
    assert "0: -7, 1: " in Path("runs/tiny/report.md").read_text()
    assert main(["reproduce", "tiny", "--table=table.csv", "--out=other"]) == 0
    assert not list(Path("other").glob("*_seed*"))

    # Seed 0 was once planned in this folder, and the table has it from elsewhere.
    Path("runs/tiny/planned/left-over.toml").write_text(to_toml(load("cartpole", **QUICK)))
    scores.write_table([held], Path("table.csv"))
    assert main(["reproduce", "tiny", "--table=table.csv"]) == 0
    assert "0: -7, 1: " in Path("runs/tiny/report.md").read_text()

    monkeypatch.setitem(reproduce.STUDIES["tiny"], "seeds", [1])
    assert main(["reproduce", "tiny", "--table=new/table.csv"]) == 0
    assert [r.seed for r in scores.read_table(Path("new/table.csv"))] == [1]


def test_a_study_counts_a_run_that_was_labelled_in_its_table_once(
    monkeypatch, workers_in_this_process
):
    study = {"presets": ["cartpole"], "seeds": [0], "settings": QUICK}
    monkeypatch.setitem(reproduce.STUDIES, "tiny", study)
    assert main(["reproduce", "tiny", "--table=table.csv"]) == 0
    [ran] = scores.read_table(Path("table.csv"))
    scores.write_table([ran._replace(label="mine")], Path("table.csv"))
    study["seeds"] = [0, 1]
    assert main(["reproduce", "tiny", "--table=table.csv"]) == 0
    assert [(r.seed, r.label) for r in scores.read_table(Path("table.csv"))] == [
        (0, "mine"),
        (1, ""),
    ]
    page = Path("runs/tiny/report.md").read_text()
    assert (page.count("| mine |"), page.count("| 0: "), page.count("| 1: ")) == (1, 1, 1)


def test_a_resumed_run_keeps_its_threads_unless_told(given_jobs):
    [first, _] = plan.jobs(seeds=[0, 1])
    Path(first.name).mkdir()
    Path(first.name, "config.toml").write_text(to_toml(load("cartpole", threads=3)))
    for settings in ({}, {"threads": 2}):
        sweep.run(plan.jobs(seeds=[0, 1], settings=settings), Path(), sweep.Where())
    assert [job.config.threads for job in given_jobs] == [3, 1, 2, 2]


@pytest.mark.parametrize(
    ("where", "device", "expected"),
    [
        (sweep.Where(ray="somewhere"), "auto", "cpu"),
        (sweep.Where(ray="somewhere"), "cuda:1", "cuda:1"),
        (sweep.Where(ray="somewhere", gpus=0.5), "auto", "auto"),
        (sweep.Where(), "auto", "auto"),
    ],
)
def test_on_ray_a_run_that_reserves_no_gpu_takes_none(given_jobs, where, device, expected):
    [job] = plan.jobs(seeds=[0], settings={"device": device})
    sweep.run([job], Path(), where)
    assert load(sweep_folder.planned(Path(), job.name, "toml")).device == expected


def one_run(**settings):
    """Sweeps a single quick run into the working folder, and returns the exit code and its row."""
    code = sweep.run(plan.jobs(seeds=[0], settings=QUICK | settings), Path(), sweep.Where())
    [only] = scores.collect(Path())
    return code, only


@pytest.mark.parametrize(
    ("exit_code", "cause"),
    [(0, "its process ended with code 0"), (worker.STOPPED, "a signal stopped its process")],
)
def test_a_worker_that_ends_without_a_summary_has_failed(monkeypatch, capsys, exit_code, cause):
    script = f"import os; print('error: only chatter', flush=True); os._exit({exit_code})"
    monkeypatch.setattr(launching, "WORKER", [sys.executable, "-c", script])
    code, only = one_run()
    assert code == 1
    assert only.status.startswith(f"failed: {cause}")
    assert "0 of 1 runs are finished, 1 failed" in capsys.readouterr().out


def test_a_run_with_its_summary_is_finished_however_its_process_ends(monkeypatch):
    script = (
        "import json, pathlib, sys; run = pathlib.Path(*sys.argv[1:]); run.mkdir(); "
        "(run / 'summary.json').write_text(json.dumps({'steps': 400})); sys.exit(3)"
    )
    monkeypatch.setattr(launching, "WORKER", [sys.executable, "-c", script])
    assert sweep.run(plan.jobs(seeds=[0], settings=QUICK), Path(), sweep.Where()) == 0


def test_an_env_that_calls_sys_exit_is_a_failed_run(workers_in_this_process):
    code, only = one_run(wrappers=[f"{Path(__file__).with_name('study_parts.py')}:Exits"])
    assert code == 1
    assert only.status.startswith("failed")
    assert "exit" in only.status.lower()


def test_a_run_that_fails_before_it_has_a_folder_leaves_its_cause(workers_in_this_process):
    code, only = one_run(env="missing.py:Env")
    assert (code, only.status) == (1, "failed: there is no file missing.py")
    assert not list(Path().glob("*_seed0"))


def test_progress_is_the_sum_of_the_steps_in_the_status_files(monkeypatch, capsys, given_jobs):
    monkeypatch.setattr(sweep.Display, "is_due", True)
    jobs = plan.jobs(seeds=range(4), settings={"steps": 100})
    for job, status in zip(jobs, ['{"step": 30}', '{"more": 1, "step": 12}', "[]"], strict=False):
        Path(job.name).mkdir()
        Path(job.name, "status.json").write_text(status)
    sweep.run(jobs, Path(), sweep.Where())
    assert "step 42/400" in capsys.readouterr().out


def test_a_worker_waits_for_the_lock_of_one_that_is_still_saving(monkeypatch, given_jobs):
    [job] = plan.jobs(seeds=[0], settings=QUICK)
    sweep.run([job], Path(), sweep.Where())
    with contextlib.ExitStack() as lock:
        lock.enter_context(files.locked(Path(job.name)))
        with monkeypatch.context() as impatient:
            impatient.setattr(worker, "SECONDS_TO_WAIT_FOR_LOCK", 0)
            worker.attempt(Path(), job.name)
        assert "another process is training" in sweep_folder.read_error(Path(), job.name)

        clock = SimpleNamespace(monotonic=time.monotonic, sleep=lambda seconds: lock.close())
        monkeypatch.setattr(worker, "time", clock)
        worker.attempt(Path(), job.name)
    assert summary(job.name)["steps"] == 400


def has_ended(process):
    """An orphan can stay a zombie, in a container whose first process reaps none."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_worker_of_a_killed_sweep_saves_and_stops(workers_in_this_process, capsys):
    spec = {"seeds": [0], "settings": QUICK | {"wrappers": held_after(10)}}
    Path("sweep.toml").write_text(tomli_w.dumps(spec))
    HOLD.touch()
    command = ["sweep", "sweep.toml", "--out=out"]
    with subprocess.Popen([sys.executable, "-m", "relive.training.cli", *command]) as killed:
        while not held_processes():
            assert killed.poll() is None
            time.sleep(0.05)
        orphan = psutil.Process(held_processes()[0])
        killed.kill()
    HOLD.unlink()

    # The same command starts at once, while the old worker may still hold the run.
    assert main(command) == 0
    assert "1 of 1 runs are finished" in capsys.readouterr().out
    [run] = Path("out").glob("*_seed0")
    assert 20 < summary(run)["resumed_from_step"] < 400
    while not has_ended(orphan):
        time.sleep(0.05)
    assert not list(Path("out/planned").glob("*.error"))


def test_a_worker_whose_env_hangs_ends_after_its_sweep():
    script = (
        "import signal, time; from relive.training.studies import worker; "
        "signal.signal(signal.SIGTERM, lambda *args: None); worker.SECONDS_TO_SAVE = 0; "
        "worker.attempt = lambda *args: time.sleep(60); worker.main('out', 'name')"
    )
    assert subprocess.run([sys.executable, "-c", script], input=b"").returncode == worker.STOPPED


def test_a_sweep_lists_its_runs_with_what_varies_and_the_best_first(workers_in_this_process):
    assert main(["sweep", "--vary=double=[true,false]", "--seeds", "0", "1", *flags(QUICK)]) == 0
    lines = list(csv.DictReader(Path("runs/sweep/runs.csv").read_text().splitlines()))
    assert (
        list(lines[0])[:3] == ["folder", "seed", "double"] and list(lines[0])[-1] == "final_score"
    )
    assert len(lines) == 4
    found = [summary(Path("runs/sweep", line["folder"]))["score"] for line in lines]
    assert [float(line["final_score"]) for line in lines] == found == sorted(found, reverse=True)
    assert all(f"double={line['double']}" in line["folder"] for line in lines)
