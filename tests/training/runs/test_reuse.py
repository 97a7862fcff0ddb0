"""A run's agent, weights and memory, used again."""

import copy
import shutil
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from envs import Count, Faulty
from helpers import FIXTURES, QUICK, TESTS, metrics, relive, weights
from pieces import At, interrupt

from relive.agents import DQN
from relive.training import evaluate, protocols, train
from relive.training.errors import RunError
from relive.training.studies import scores

pytestmark = pytest.mark.filterwarnings("ignore::relive.training.errors.EnvWarning")
COUNT = f"{TESTS}/envs.py:Count"


@pytest.mark.setting("init_from")
@pytest.mark.filterwarnings("ignore:The run ended")
@pytest.mark.parametrize("source", ["first", "first/model.safetensors"])
def test_init_from_starts_both_networks_with_the_weights(source):
    first = train(**QUICK, out="first").agent
    second = train(**QUICK | {"steps": 10}, init_from=source, seed=1).agent
    assert torch.equal(weights(second), weights(first))
    torch.testing.assert_close(second.target.state_dict(), first.online.state_dict())


def test_weights_that_do_not_fit_are_refused_by_layer_and_shape():
    train(**QUICK, out="first")
    with pytest.raises(
        RunError, match=r"advantage.0.weight has shape \(16, 4\) there and .*\(16, 6\)"
    ):
        train("Acrobot-v1", **QUICK, init_from="first", out="second")
    with pytest.raises(RunError, match="value.0.weight is missing there"):
        train(**QUICK, init_from="first", dueling=True, out="second")
    assert not Path("second").exists()


def test_a_fine_tuned_run_resumes_without_its_source():
    train(**QUICK, out="first")
    train(**QUICK, init_from="first", out="second")
    shutil.rmtree("first")
    assert train(out="second", resume=True, steps=420).summary["steps"] == 420


@pytest.mark.setting("eval_env", "eval_env_kwargs")
@pytest.mark.parametrize(
    ("settings", "score"),
    [
        ({"eval_env_kwargs": {"length": 5}}, 10),
        ({"eval_env": COUNT, "eval_env_kwargs": {"pay": 7}}, 21),
        ({"eval_env": partial(Count, 4)}, 10),
        ({"eval_env": Count(2)}, 3),
    ],
)
def test_validation_and_the_score_use_the_other_env(settings, score):
    result = train(COUNT, **QUICK, env_kwargs={"length": 3, "pay": 2}, **settings)
    lines = metrics(result.folder)
    assert {line["episode_return"] for line in lines if "episode_return" in line} == {6}
    assert {line["validation_return"] for line in lines if "validation_return" in line} == {score}
    assert result.summary["score"] == score


def test_an_eval_env_that_does_not_suit_is_refused_before_training():
    with pytest.raises(RunError, match="Acrobot-v1 has the actions Discrete.3."):
        train(**QUICK, eval_env="Acrobot-v1", out="run")
    assert not Path("run").exists()


def test_eval_takes_another_env_for_a_run_or_a_lone_model(capsys):
    train(partial(Count, 3), **QUICK, frame_stack=2, out="run")
    assert "--env" in relive(capsys, "eval", "run")[2]
    shutil.copy("run/model.safetensors", "lone.safetensors")
    for source in ("run", "lone.safetensors"):
        arguments = ["--env", COUNT, "--env-kwargs={length=4}", "--episodes=3", "--log-info=k"]
        said = relive(capsys, "eval", source, *arguments)[1]
        assert "mean 10 over 3 episodes" in said and "Mean k: 4" in said
    assert "built for" in relive(capsys, "eval", "run", "--env=CartPole-v1")[2]


def test_evaluate_repeats_a_runs_own_evaluation_however_the_env_is_given():
    wrappers = ["gymnasium.wrappers:TimeAwareObservation"]
    result = train(**QUICK | {"eval_episodes": 5, "eval_envs": 1}, frame_stack=2, wrappers=wrappers)
    wrapped = gym.wrappers.TimeAwareObservation(gym.make("CartPole-v1"))
    for agent in (result.agent, DQN.load(result.folder)):
        for env in (
            "CartPole-v1",
            partial(gym.make, "CartPole-v1"),
            gym.make("CartPole-v1"),
            wrapped,
        ):
            assert evaluate(agent, env, 5, 0, eval_envs=1) == result.summary["eval_returns"]
    assert evaluate(agent, "CartPole-v1", 5, seed=1) != evaluate(agent, "CartPole-v1", 5, seed=2)
    with pytest.raises(ValueError, match="only the returns"):
        evaluate(agent, "CartPole-v1", 1, log_info=["is_success"])


def test_a_model_file_names_a_wrapper_but_never_imports_it():
    Path("mine.py").write_text("import gymnasium\nclass Mine(gymnasium.Wrapper): ...")
    result = train(**QUICK, wrappers=["mine.py:Mine"])
    assert len(evaluate(result.agent, "CartPole-v1", 2)) == 2
    with pytest.raises(RunError, match="never runs code"):
        evaluate(DQN.load(result.folder), "CartPole-v1")
    assert len(evaluate(DQN.load(result.folder), "CartPole-v1", 2, wrappers=["mine.py:Mine"])) == 2


def test_an_interrupted_runs_agent_loads_and_is_scored(capsys):
    seen = []
    callbacks = [At(150, lambda run: seen.append(copy.deepcopy(run.agent))), At(150, interrupt)]
    with pytest.raises(KeyboardInterrupt):
        train(**QUICK, out="run", callbacks=callbacks)
    assert torch.equal(weights(DQN.load("run")), weights(seen[0]))
    assert "over 2 episodes" in relive(capsys, "eval", "run")[1]


def test_an_interrupted_run_of_release_1_is_scored_from_its_checkpoint(capsys):
    shutil.copytree(FIXTURES / "release-1/rmsprop", "run")
    finished = relive(capsys, "eval", "run")[1]
    Path("run/model.safetensors").unlink()
    assert relive(capsys, "eval", "run")[1] == finished != ""


def test_preload_takes_a_run_and_says_what_it_drops():
    first = train(**QUICK, out="first").memory.transitions(n_step=1)
    second = train(**QUICK, preload="first", seed=1).memory
    assert sorted(second.transitions(0, 400).obs.tolist()) == sorted(first.obs.tolist())
    with pytest.warns(UserWarning, match="holds 400 transitions.*capacity is 300.*100 are dropped"):
        train(**QUICK, preload="first", capacity=300)


def test_an_env_object_is_played_itself_or_copied_and_is_left_as_it_was():
    class Mine(Faulty):
        def close(self):
            raise AssertionError("closed")

    env = Mine()
    alone = {key: value for key, value in QUICK.items() if key != "num_envs"}
    result = train(env, **alone)
    assert env.steps > 400 and result.summary["score"] == 30 and "reset" not in vars(env)
    assert torch.equal(weights(result.agent), weights(train(Faulty, **alone, num_envs=1).agent))
    env = Faulty()
    assert torch.equal(weights(train(env, **QUICK).agent), weights(train(Faulty, **QUICK).agent))
    assert env.steps == 0


def test_an_env_object_that_cannot_be_copied_gets_advice_that_works():
    env = Faulty()
    env.handle = (line for line in "")
    with pytest.raises(RunError, match="cannot be copied.*num_envs=1"):
        train(env, **QUICK)
    assert train(env, **QUICK | {"num_envs": 1}).summary["score"] == 30
    with pytest.raises(RunError, match="not one Gymnasium Env.*num_envs"):
        train(gym.make_vec("CartPole-v1", 2))


@pytest.mark.setting("label")
def test_a_label_names_a_run_in_the_report_and_may_be_changed(capsys):
    train(**QUICK, label="first try", out="runs/a")
    train(out="runs/a", resume=True, label="<b>Mine</b>")
    assert relive(capsys, "report", "runs")[0] == 0
    assert "&lt;b&gt;Mine" in Path("runs/report.html").read_text()


def test_a_new_preset_renames_no_earlier_run(monkeypatch):
    shutil.copytree(FIXTURES / "release-1/cartpole", "runs/old")
    train(**QUICK, out="runs/new")
    before = scores.collect(Path("runs"))
    monkeypatch.setitem(protocols.PRESETS, "later", Path("runs/new/config.toml"))
    train(**QUICK, out="later")
    assert scores.of_run(Path("later"))[0].protocol == "later"
    assert [row.protocol for row in scores.collect(Path("runs"))] == [r.protocol for r in before]
