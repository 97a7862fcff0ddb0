"""From runs to rows, and from rows to the tables and curves of a report."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import scipy.stats

from relive.configs import load
from relive.configs.files import to_toml
from relive.training.cli import main
from relive.training.protocols import protocol_of
from relive.training.studies import pictures, published, report, scores, tables

from .study_parts import row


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
    assert passed[2:9] == (500_000, 0, "finished", "training", np.mean([6, 7, 8, 9, 10]), 5e5, ())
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
        return published.figure(protocol_of(config), config.env, config.steps)

    assert figure()[0] == 27.9
    for change in (
        {"sticky_actions": 0.25},
        {"steps": 50_000},
        {"score": "training"},
        {"env": "ALE/Zaxxon-v5"},
    ):
        assert figure(**change) is None
    assert protocol_of(load("der", n_step=3)) == "der n_step=3"
    assert published.human_normalised("ALE/Pong-v5", 14.6) == 1


def test_statistics_against_scipy():
    games = list(np.random.default_rng(0).lognormal(size=(7, 5)))

    def trimmed(*samples, axis=-1):
        return scipy.stats.trim_mean(np.concatenate(samples, axis), 0.25, axis)

    assert tables.interquartile_mean(games) == pytest.approx(trimmed(*games))
    assert tables.median(games) == np.median(np.mean(games, axis=1))
    theirs = scipy.stats.bootstrap(games, trimmed, method="percentile", rng=1).confidence_interval
    assert tables.interval(tables.interquartile_mean, games) == pytest.approx(theirs, rel=0.03)


def test_unfinished_runs_count_in_no_mean():
    made = tables.all_tables(
        [row(), row(seed=1, score=29.6), row(seed=2, score=None, status="unfinished")]
    )
    seeds, mean, low, high, normalised, published = made["results"].lines[0][4:10]
    assert (seeds, published) == ("0: 14.8, 1: 29.6, 2: unfinished", 27.9)
    assert (mean, normalised) == pytest.approx((22.2, 0.75)) and low < 14.8 < 29.6 < high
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


def legend(rows):
    [axes] = pictures.draw_together(rows).axes
    return [text.get_text() for text in axes.get_legend().get_texts()]


@pytest.mark.parametrize("status", ["failed", "failed: it diverged", "unfinished", "excluded"])
def test_a_row_that_is_not_finished_counts_nowhere_even_with_a_score(status):
    finished = [row(), row(seed=1, score=29.6)]
    spoiled = row(seed=2, score=900.0, seconds=6e4, curve=(900.0, 900.0), status=status)
    clean = tables.all_tables(finished)
    made = tables.all_tables([*finished, spoiled])
    [line] = made["results"].lines
    assert line[4] == f"0: 14.8, 1: 29.6, 2: {status.partition(':')[0]}"
    assert line[5:] == clean["results"].lines[0][5:]
    assert made["aggregates"] == clean["aggregates"]
    assert made["incomplete"].lines == [("ALE/Freeway-v5", "der", 2, status)]
    [axes] = pictures.draw_together([*finished, spoiled]).axes
    assert max(max(line.get_ydata()) for line in axes.lines) == 27.9  # The published star.


def test_labels_name_groups_of_their_own_and_the_protocol_finds_the_published_score():
    rows = [
        row(label="ours"),
        row(label="ours", seed=1, score=29.6),
        row(label="theirs", score=0.0),
        row(label="theirs", seed=1, status="failed"),
    ]
    made = tables.all_tables(rows)
    shown = [(line[1], line[5], line[9]) for line in made["results"].lines]
    assert shown == [("ours", pytest.approx(22.2), 27.9), ("theirs", 0, 27.9)]
    assert [(line[0], line[3]) for line in made["aggregates"].lines] == [("ours", 2), ("theirs", 1)]
    assert [line[1] for line in made["incomplete"].lines] == ["theirs"]
    assert legend(rows) == ["ours", "theirs"]


@pytest.mark.parametrize(
    ("first", "second", "names"),
    [
        ("ours", "ours", ["ours (der)", "ours (der n_step=3)"]),
        ("", "der", ["der", "der (der n_step=3)"]),
    ],
)
def test_one_name_for_two_protocols_is_told_apart_and_never_averaged(first, second, names):
    rows = [row(label=first), row(label=second, protocol="der n_step=3", seed=1, score=0.0)]
    made = tables.all_tables(rows)
    assert [line[1] for line in made["results"].lines] == names
    assert [line[5] for line in made["results"].lines] == [14.8, 0]
    assert [line[0] for line in made["aggregates"].lines] == names
    assert legend(rows) == names


def test_a_runs_label_reaches_its_row_on_one_line():
    config = load("der")
    object.__setattr__(config, "label", " my\n agent ")
    made = scores.unstarted(config)
    assert made.label == "my agent"
    assert made.protocol == "der"


def test_labels_stay_text():
    label = "=1|<b>*x*</b> $a^$"
    rows = [row(label=label), row(label="_hidden")]
    report.write(rows, Path())
    assert "<td>=1|&lt;b&gt;*x*&lt;/b&gt; $a^$</td>" in Path("report.html").read_text()
    assert r"| =1\|\<b\>\*x\*\</b\> \$a^\$ |" in Path("report.md").read_text()
    with open("report-results.csv", newline="") as file:
        assert [line["Protocol"] for line in csv.DictReader(file)] == [f"'{label}", "_hidden"]
    assert legend(rows) == [r"=1|<b>*x*</b> \$a^\$", " _hidden"]
