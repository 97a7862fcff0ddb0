import csv
import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from helpers import QUICK, TESTS, assert_same_run, flags, summary

from relive.configs import ConfigError, load
from relive.configs.files import to_toml
from relive.training import train
from relive.training.cli import main
from relive.training.studies import (
    aggregates,
    plan,
    published,
    report,
    reproduce,
    scores,
    sweep,
    tables,
)


def row(env="ALE/Freeway-v5", seed=0, score=14.8, **changes):
    return scores.Row(
        "der", env, 100_000, seed, "finished", "last", score, 1.0, (1.0, 2.0)
    )._replace(**changes)


def test_a_plan_is_the_product_of_its_lists():
    jobs = plan.jobs(["der", "rainbow"], ["atari-100k"], [3, 4], {"n_step": [1, 5]}, {"steps": 9})
    assert len({job.name for job in jobs}) == 2 * 26 * 2 * 2
    assert jobs[1].name == "der_Alien-v5_n_step=5_seed3" and jobs[1].config.n_step == 5
    assert len(plan.jobs(["nature"], ["atari-57"], [0])) == 57
    assert len(plan.jobs(seeds=[0], vary={"mask_key": ["a b", "a/b", "../a-b"]})) == 3
    assert [len(plan.jobs(**study)) for study in reproduce.STUDIES.values()] == [25, 6, 9, 1]
    with pytest.raises(ConfigError, match="gamma must be at most 1"):
        plan.jobs(vary={"gamma": [0.9, 2]})


def test_a_sweep_goes_on_past_a_failure_and_does_only_what_is_left(capsys):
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
    assert main([*command, "--vary=env_kwargs=[{}]", "--steps=600"]) == 0
    assert summary(next(Path("out").glob("*/summary.json")).parent)["resumed_from_step"] == 400
    assert (
        main(["report", "out"]) == 0
        and "the simulator broke" in Path("out/report.html").read_text()
    )


def test_a_study_skips_the_runs_that_its_table_holds(monkeypatch):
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


def test_a_resumed_run_keeps_its_threads_unless_told(monkeypatch):
    planned = []
    monkeypatch.setattr(
        sweep, "_in_processes", lambda jobs, *_: (planned.extend(jobs) for _ in [0])
    )
    [first, _] = plan.jobs(seeds=[0, 1])
    Path(first.name).mkdir()
    Path(first.name, "config.toml").write_text(to_toml(load("cartpole", threads=3)))
    for settings in ({}, {"threads": 2}):
        sweep.run(plan.jobs(seeds=[0, 1], settings=settings), Path(), sweep.Where())
    assert [job.config.threads for job in planned] == [3, 1, 2, 2]


def test_the_cause_of_a_failure_is_kept_whole():
    Path("log").write_text(f"a warning{sweep.ERROR_MARK}RuntimeError: CUDA error: out of memory\n")
    assert sweep._cause(Path("log"), 1) == "RuntimeError: CUDA error: out of memory"
    Path("log").write_text("warning: an error: of no weight")
    assert sweep._cause(Path("log"), -9) == "its process ended with code -9"


def dopamine_run(path, last_step):
    """An episode ends every 50,000 steps, and its return is its number."""
    path.mkdir(parents=True)
    config = load("dopamine", env="ALE/Breakout-v5", steps=750_000)
    (path / "config.toml").write_text(to_toml(config))
    lines = []
    for step in range(50_000, last_step + 1, 50_000):
        lines += [{"step": step, "episode_return": step / 50_000}, {"step": step, "seconds": step}]
    (path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def test_a_training_return_is_scored_at_each_published_length_that_it_has_passed():
    assert [r.steps for r in scores.of_run(dopamine_run(Path("early"), 450_000))] == [750_000]
    passed, own = scores.of_run(dopamine_run(Path("late"), 600_000))
    assert passed[2:] == (500_000, 0, "finished", "training", np.mean([6, 7, 8, 9, 10]), 5e5, ())
    assert (own.steps, own.status, own.score) == (750_000, "unfinished", None)

    finished = own._replace(status="finished", score=15.0)
    scores.write_table([passed, finished, finished._replace(steps=10**6)], Path("table.csv"))
    assert main(["reproduce", "dopamine", "--table=table.csv"]) == 0
    with open("runs/dopamine/report-results.csv", newline="") as file:
        shown = [(line["Steps"], line["Mean"], line["Published"]) for line in csv.DictReader(file)]
    assert shown == [("500000", "8.0", "6.8"), ("750000", "15.0", "14.7")]


def test_only_like_is_compared_with_like():
    def figure(**settings):
        config = load("der", **{"env": "FreewayNoFrameskip-v4", "seed": 9, "threads": 2} | settings)
        return published.figure(published.protocol_of(config), config.env, config.steps)

    assert figure()[0] == 27.9
    for change in (
        {"sticky_actions": 0.25},
        {"steps": 50_000},
        {"score": "training"},
        {"env": "ALE/Zaxxon-v5"},
    ):
        assert figure(**change) is None
    assert published.protocol_of(load("der", n_step=3)) == "der n_step=3"
    assert published.human_normalised("ALE/Pong-v5", 14.6) == 1


def test_statistics_against_scipy():
    games = list(np.random.default_rng(0).lognormal(size=(7, 5)))

    def trimmed(*samples, axis=-1):
        return scipy.stats.trim_mean(np.concatenate(samples, axis), 0.25, axis)

    assert aggregates.interquartile_mean(games) == pytest.approx(trimmed(*games))
    assert aggregates.median(games) == np.median(np.mean(games, axis=1))
    theirs = scipy.stats.bootstrap(games, trimmed, method="percentile", rng=1).confidence_interval
    assert aggregates.interval(aggregates.interquartile_mean, games) == pytest.approx(
        theirs, rel=0.03
    )


def test_unfinished_runs_count_in_no_mean():
    made = tables.all_tables(
        [row(), row(seed=1, score=29.6), row(seed=2, score=None, status="unfinished")]
    )
    assert made["results"].lines[0][4:8] == (
        "0: 14.8, 1: 29.6, 2: unfinished",
        pytest.approx(22.2),
        pytest.approx(0.75),
        27.9,
    )
    assert tables.results([row(seconds=60.0), row(seed=1, seconds=120.0)]).lines[0][-1] == 1.5
    assert made["aggregates"].lines[0][2:7] == (1, 2, 0.75, 0.5, 1)


def test_a_seed_run_twice_counts_once():
    assert tables.all_tables([row(), row("FreewayNoFrameskip-v4")])["aggregates"].lines[0][2:4] == (
        1,
        1,
    )


def test_a_report_says_when_it_leaves_a_repeat_out():
    with pytest.warns(UserWarning, match="1 of the runs are left out"):
        report.write([row(), row(score=3.0), row(seed=1), row(curve=())], Path())


def test_a_whole_run_outranks_a_longer_ones_score_at_its_length():
    whole, passed, again = row(), row(score=1.0, curve=()), row(score=2.0)
    assert tables.distinct([passed, whole]) == [whole]
    for new, kept in (passed, passed), (whole, whole), (passed, whole), (again, again):
        scores.add_to_table([new], Path("table.csv"))
        assert scores.read_table(Path("table.csv")) == [kept]


def test_the_page_keeps_a_seed_and_its_score_on_one_line():
    page = report.as_html(tables.results([row(), row(seed=1, score=29.6)]))
    assert "<td>0:&nbsp;14.8, 1:&nbsp;29.6</td>" in page


def test_names_stay_text():
    name = '=cmd|"<script>x</script>" $a^$\n![a](b)'
    rows = [row(name, protocol=name, score=-3.0), row(name, 1, None, status=f"failed: {name}")]
    report.write(rows, Path())
    assert "<script>" not in Path("report.html").read_text()
    assert all(text not in Path("report.md").read_text() for text in ("<script>", "cmd|", "![a]"))
    with open("report-results.csv", newline="") as file:
        assert {line[0] for line in csv.reader(file)} == {"Env", "'" + name}
    scores.write_table(rows, Path("table.csv"))
    assert scores.read_table(Path("table.csv")) == rows


def has_network_namespaces():
    return (
        shutil.which("unshare")
        and subprocess.run(["unshare", "-rn", "true"], capture_output=True).returncode == 0
    )


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")
@pytest.mark.skipif(
    not has_network_namespaces(), reason="Ray starts only where it can reach nothing"
)
def test_a_run_survives_the_loss_of_its_ray_node():
    settings = QUICK | {
        "steps": 16_000,
        "checkpoint_every": 1_000,
        "validate_every": 8_000,
        "update_every": 8,
    }
    command = [
        "unshare",
        "-rn",
        sys.executable,
        TESTS / "two_ray_nodes.py",
        json.dumps(flags(settings)),
    ]
    subprocess.run(command, check=True, timeout=240)
    runs = sorted(Path("out").glob("*_seed*"))
    assert sorted("resumed_from_step" in summary(run) for run in runs) == [False, True]
    for seed, run in enumerate(runs):
        assert_same_run(run, train(**settings, seed=seed).folder)
