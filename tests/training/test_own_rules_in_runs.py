from pathlib import Path

import numpy as np
import pytest
from helpers import QUICK, TESTS, assert_same_run, flags, relive, weights
from pieces import Cautious, Constant, Stateful
from torch import nn

from relive.configs import ConfigError, load
from relive.training import train
from relive.training.studies import scores

LEARNING = QUICK | {"learning_rate": 0.05, "score": "last"}


def mean_value(result):
    return result.agent.values(result.memory.transitions().obs).mean()


def protocols():
    return [row.protocol for row in scores.collect(Path("runs"))]


@pytest.mark.setting("rule")
def test_a_rule_is_used_from_python_and_from_a_config():
    result = train(**LEARNING, rule=Constant(-7))
    assert mean_value(result) == pytest.approx(-7, abs=0.5)
    assert "the rule Constant in torch" in result.summary["learning_path"]
    Path("mine.toml").write_text(f"rule = {{name = '{TESTS}/pieces.py:Constant', value = -7}}")
    assert_same_run(result.folder, train(preset="mine.toml", **LEARNING).folder)
    assert_same_run(result.folder, train(preset=result.folder / "config.toml").folder)


def test_a_rule_with_parameters_and_state_resumes_exactly(capsys):
    train(**QUICK | {"steps": 150}, rule=Stateful(), out="run")
    assert relive(capsys, "train", "--resume=run", "--steps=300")[0] == 0
    resumed = train(rule=Stateful(), out="run", resume=True, steps=400)
    assert resumed.agent.rule.calls == resumed.summary["updates"]
    assert_same_run("run", train(**QUICK, rule=Stateful()).folder)
    with pytest.raises(ConfigError, match="rule is"):
        train(rule=Cautious(), out="run", resume=True)


def test_a_rule_with_no_name_must_be_given_again(capsys):
    class Local(Cautious):
        pass

    train(**QUICK, rule=Local(0.5), out="run")
    assert load("run/config.toml").rule == "<python> Local(penalty=0.5)"
    assert "train(rule=" in relive(capsys, "train", "--resume=run", "--steps=500")[2]
    assert relive(capsys, "eval", "run")[0] == 0
    assert train(rule=Local(0.5), out="run", resume=True, steps=500).summary["steps"] == 500


def test_each_rule_and_each_network_is_its_own_protocol():
    short = QUICK | {"steps": 60}
    changed = Cautious(0.1)
    changed.penalty = 5
    for seed, rule in enumerate([None, Cautious(0.1), Cautious(penalty=0.1), Cautious(2), changed]):
        train(**short, rule=rule, seed=seed)
    plain, first, same, *others = protocols()
    assert first == same and len({plain, first, *others}) == 4
    for seed, last in enumerate(
        [nn.ReLU(), nn.ReLU(), nn.Tanh(), nn.Dropout(0.1), nn.Dropout(0.2)]
    ):
        train(**short, network=nn.Sequential(nn.Linear(4, 8), last), seed=5 + seed)
    first, same, *others = protocols()[5:]
    assert first == same and len({plain, first, *others}) == 5


def test_a_sweep_varies_a_rule_and_labels_it(capsys, workers_in_this_process):
    Path("sweep").mkdir()
    Path("sweep/mine.py").write_text((TESTS / "pieces.py").read_text())
    Path("sweep/plan.toml").write_text(
        "seeds = [0]\n[vary]\nrule = [{name = 'mine.py:Constant', value = -7}]"
    )
    command = ["sweep", "sweep/plan.toml", *flags(LEARNING), "--label=Mine", "--out=runs"]
    assert relive(capsys, *command)[0] == 0
    (row,) = scores.collect(Path("runs"))
    assert row.label == "Mine" and '"value": -7' in row.protocol
    (run,) = Path("runs").glob("*/summary.json")
    assert_same_run(run.parent, train(**LEARNING, rule=Constant(-7), out="alone").folder)


@pytest.mark.parametrize("fused", [True, False])
def test_a_run_resumes_on_the_other_path(fused, capsys):
    settings = QUICK | {"steps": 200, "score": "last"}
    train(**settings, fused=fused, out="run", quiet=True)
    other = "--no-fused" if fused else "--fused"
    code, said, _ = relive(capsys, "train", "--resume=run", "--steps=210", other)
    assert code == 0 and ("fused is off" in said) == fused
    resumed, straight = (
        train(out="run", resume=True),
        train(**settings | {"steps": 210}, fused=fused),
    )
    np.testing.assert_allclose(*(weights(r.agent).detach() for r in (resumed, straight)), atol=1e-4)
