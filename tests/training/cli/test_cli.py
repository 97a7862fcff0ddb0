from pathlib import Path

import pytest
from helpers import QUICK, TESTS, flags, relive, summary
from PIL import Image

from relive.configs.schema import FIELDS
from relive.training.envs.checking import same_bytes

FAULTY = f"{TESTS}/envs.py:Faulty"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --env CartPol-v1", "Did you mean 'CartPole-v1'"),
        ("train --env ALE/Pog-v5", "ALE/Pong-v5"),
        ("train rainbo", "Did you mean 'rainbow'"),
        ("train missing.toml", "not a file"),
        ("train --env Pendulum-v1 --action-bins 1", "at least 2"),
        ("train --env missing.py:make", "no file missing.py"),
        ("train --env missing:Env-v0", "cannot import missing"),
        ("train --env json:dump_s", "Did you mean 'dumps'"),
        ("train --env-kwargs {colour=1}", "colour"),
        ("train --capacity 0", "capacity must be at least 1"),
        ("train --batch-size -1", "batch_size must be at least 1"),
        ("train --steps many", "--steps takes a number"),
        ("train --stpes 5", "Did you mean '--steps'"),
        ("train --device cuda:99", "no GPU"),
        ("train --preload missing.relive", "is no file"),
        ("train --resume missing", "not a run's folder"),
        ("train nature --env CartPole-v1 --num-envs 0", "num_envs"),
        ("eval missing", "not a run's folder"),
        ("plot missing", "not a run's folder"),
        ("presets dre", "'der'"),
    ],
)
@pytest.mark.draws
def test_bad_input_gets_one_message_and_leaves_nothing(capsys, arguments, message):
    code, _, error = relive(capsys, *arguments.split())
    assert code != 0 and error.startswith("error: ") and message in error
    assert len(error.splitlines()) <= 2 and not list(Path().glob("runs/*"))


def test_help_and_presets(capsys):
    short = relive(capsys, "train", "--help")[1]
    assert len(short.splitlines()) < 70 and "--help-all" in short
    whole = " ".join(relive(capsys, "train", "--help-all")[1].split())
    assert all(f"--{name.replace('_', '-')}" in whole for name in FIELDS)
    assert whole.count("(default") >= len(FIELDS)
    assert "sb3-cartpole" in relive(capsys, "presets")[1]
    assert "[zoo-rainbow]" in relive(capsys, "presets", "rainbow")[1]


@pytest.mark.draws
def test_train_eval_record_and_plot(capsys):
    runs = ["_a $x^$ b", "other"]
    for run in runs:
        assert relive(capsys, "train", *flags(QUICK), "--out", run)[0] == 0
    said = relive(capsys, "eval", "other", "--video", "play.gif")[1]
    assert f"mean {summary('other')['eval_return_mean']:.6g} over 2 episodes" in said
    assert Image.open("play.gif").n_frames > 2
    assert relive(capsys, "eval", "other", "--episodes", "0", "--video", "play.mp4")[0] == 0
    assert b"ftyp" in Path("play.mp4").read_bytes()[:12]
    assert relive(capsys, "plot", *runs, "--out", "both.svg")[0] == 0
    assert runs[0] in Path("both.svg").read_text().replace("\\$", "$")


def test_a_script_that_trains_on_import_is_named(capsys):
    Path("script.py").write_text("from relive.training import train\ntrain()\n")
    assert "__main__" in relive(capsys, "train", "--env", "script.py:make")[2]


@pytest.mark.parametrize(
    "env", ["CartPole-v1", "Taxi-v4", "Blackjack-v1", "ALE/Breakout-v5", FAULTY]
)
def test_check_passes_a_sound_env(capsys, env):
    code, said, _ = relive(capsys, "check", env)
    assert code == 0, said
    assert "all 600 transitions equal" in said and "bytes a transition" in said


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("reuse", "reuses its observation array"),
        ("outside", "outside its space"),
        ("nan", "holds NaN"),
        ("reward", "reward is NaN"),
        ("seed", "ignores its seed"),
        ("endless", "No episode ended"),
        ("raise", "the simulator broke"),
    ],
)
def test_check_names_each_fault(capsys, fault, message):
    code, said, _ = relive(capsys, "check", FAULTY, "--env-kwargs", f"{{fault = '{fault}'}}")
    assert code == 1 and message in said


def test_check_counts_an_extra_key_as_a_difference():
    assert same_bytes({"a": 1, "b": 2}, {"b": 2, "a": 1})
    assert not same_bytes({"a": 1}, {"a": 1, "b": 2})
