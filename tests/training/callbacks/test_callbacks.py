from collections import deque
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from envs import Count
from helpers import (
    EVERYTHING,
    QUICK,
    TESTS,
    assert_same_run,
    flags,
    metrics,
    relive,
    weights,
    with_dropout,
)
from pieces import At, CountEpisodes

from relive.agents import DQN
from relive.configs import ConfigError
from relive.training import Callback, evaluate, train
from relive.training.errors import RunError
from relive.training.studies import scores


class Diary(Callback):
    def __init__(self):
        self.entries = []

    def on_start(self, run):
        self.entries.append(("start", run.step, run.folder.is_dir()))

    def on_episode(self, run, episode):
        self.entries.append(
            ("episode", run.step, episode.total_reward, episode.length, episode.info)
        )

    def on_step(self, run):
        self.entries.append(("step", run.step, len(run.memory)))

    def on_validation(self, run, score):
        self.entries.append(("validation", run.step, score))

    def on_end(self, run):
        self.entries.append(("end", run.step, run.summary["score"]))


def logged(folder, name):
    return [line[name] for line in metrics(folder) if name in line]


@pytest.mark.filterwarnings("ignore")
def test_the_hooks_come_in_order_and_only_for_training_episodes():
    diary = Diary()
    settings = {"steps": 3, "num_envs": 1, "validate_every": 2, "clip_rewards": True}
    train(partial(Count, 2), **QUICK | settings, callbacks=[diary])
    assert diary.entries == [
        ("start", 0, True),
        ("step", 1, 1),
        ("episode", 2, 3, 2, {"k": 2}),
        ("step", 2, 2),
        ("validation", 2, 3),
        ("step", 3, 3),
        ("end", 3, 3),
    ]


class Nosy(Callback):
    """Only watches, but draws from every generator that the run has."""

    def on_step(self, run):
        batch = run.memory.sample(4)
        run.agent.act(batch.obs, 0.5, noise=True)
        run.log({"noise": torch.rand(()), "q": run.agent.values(batch.obs).max()})

    def on_validation(self, run, score):
        run.log({"mine": np.mean(evaluate(run.agent, "CartPole-v1", 2))})

    def on_log(self, run, line):
        line.clear()
        run.log({"echo": torch.rand(1)})


@pytest.mark.parametrize("settings", [{}, EVERYTHING, {"network": with_dropout}])
def test_callbacks_that_only_watch_change_no_weight(settings):
    settings = QUICK | settings | {"steps": 200}
    watched, alone = train(**settings, callbacks=[Nosy(), Diary()]), train(**settings)
    assert torch.equal(weights(watched.agent), weights(alone.agent))
    assert logged(watched.folder, "episode_return") == logged(alone.folder, "episode_return")
    assert len(set(logged(watched.folder, "noise"))) == 100


@pytest.mark.parametrize(
    "hook", ["on_start", "on_step", "on_episode", "on_validation", "on_log", "on_end"]
)
@pytest.mark.parametrize("error", [LookupError("mine"), KeyboardInterrupt()])
def test_an_exception_reaches_the_caller_unchanged_after_a_checkpoint(hook, error):
    def fail(self, run, *_):
        if run.step >= 200 or hook == "on_start":
            raise error

    failing = type("Failing", (Callback,), {hook: fail})()
    with pytest.raises(type(error)) as raised:
        train(**QUICK, out="run", callbacks=[failing, CountEpisodes()])
    assert raised.value is error and Path("run/checkpoint.zip").exists()
    mended = type("Failing", (Callback,), {})()
    resumed = train(out="run", resume=True, callbacks=[mended, CountEpisodes()])
    assert resumed.summary["resumed_from_step"] >= 200 * (hook != "on_start")
    assert_same_run("run", train(**QUICK, callbacks=[CountEpisodes()]).folder)


@pytest.mark.setting("callbacks")
def test_a_config_names_callbacks_and_their_state_resumes(capsys):
    Path("mine.toml").write_text(
        f"callbacks = [{{name = '{TESTS}/pieces.py:CountEpisodes', start = 100}}]"
    )
    assert relive(capsys, "train", "mine.toml", *flags(QUICK), "--out=run")[0] == 0
    assert relive(capsys, "train", "--resume=run", "--steps=600")[0] == 0
    counts = logged("run", "count")
    assert counts == list(range(101, 101 + len(logged("run", "episode_return"))))
    assert (
        relive(capsys, "train", *flags(QUICK), "--callbacks=pieces:CountEpisodes", "--out=b")[0]
        == 0
    )
    assert logged("b", "count")[0] == 1


def test_the_state_of_a_callback_that_is_left_out_is_kept():
    train(**QUICK, out="run", callbacks=[first := CountEpisodes()])
    train(out="run", resume=True, steps=500, callbacks=[])
    train(out="run", resume=True, callbacks=[Diary(), again := CountEpisodes()])
    assert again.count == first.count > 0


def test_state_comes_back_as_it_was_or_is_refused_at_the_start():
    class Keeper(Callback):
        def __init__(self, state=None):
            self.state = state

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    plain = {"a": (1, None), (2, 3): {4}, "<tuple>": deque([1.5], 3), "big": 2**100}
    arrays = [np.arange(3, dtype=np.uint8)[::-1], torch.ones(2, dtype=torch.float64)]
    train(**QUICK, out="run", callbacks=[Keeper({"plain": plain, "arrays": arrays})])
    train(out="run", resume=True, callbacks=[keeper := Keeper()])
    assert keeper.state["plain"] == plain and keeper.state["plain"]["<tuple>"].maxlen == 3
    assert repr(keeper.state["arrays"]) == repr(arrays)
    with pytest.raises(RunError, match=r"step 0.*Keeper\['x'\], since it cannot save any object"):
        train(**QUICK, callbacks=[Keeper({"x": object()})])


def test_stop_ends_a_run_that_is_scored_and_can_go_on():
    result = train(**QUICK, out="run", callbacks=[At(120, lambda run: run.stop())])
    assert (result.summary["steps"], result.summary["stopped_by"]) == (120, "callback")
    assert [(row.status, row.steps) for row in scores.of_run(result.folder)] == [("finished", 120)]
    train(out="run", resume=True, callbacks=[])
    assert_same_run("run", train(**QUICK).folder)


@pytest.mark.parametrize("line", [{"episode_return": 9}, {"step": 1}, {"mine": [1, 2]}])
def test_log_refuses_what_would_spoil_the_metrics(line):
    with pytest.raises(ValueError, match="cannot log"):
        train(**QUICK, callbacks=[At(2, lambda run: run.log(line))])


def test_what_is_no_callback_is_refused():
    with pytest.raises(TypeError, match="instance"):
        train(**QUICK, callbacks=[Diary])
    with pytest.raises(RunError, match="subclass of relive.training.Callback"):
        train(**QUICK, callbacks=["collections:Counter"])


@pytest.mark.setting("log_info")
@pytest.mark.filterwarnings("ignore::relive.training.errors.EnvWarning")
def test_log_info_is_logged_for_each_episode_and_reported_in_evaluation(capsys):
    with pytest.warns(UserWarning, match="'absent'"):
        result = train(partial(Count, 3), **QUICK, log_info=["k", "absent"])
    assert set(logged(result.folder, "k")) == set(logged(result.folder, "validation_k")) == {3}
    assert result.summary["eval_info"] == {"k": 3, "absent": None}
    assert "Mean k: 3" in capsys.readouterr().out


@pytest.mark.setting("learning_rate_end", "learning_rate_steps")
@pytest.mark.parametrize("fused", [True, False])
def test_the_learning_rate_falls_linearly_on_either_path(fused):
    moves = {}

    class Measure(Callback):
        def on_step(self, run):
            moves[run.step] = weights(run.agent).detach()

    schedule = {"learning_rate": 0.01, "learning_rate_end": 0, "learning_rate_steps": 200}
    result = train(**QUICK | schedule, fused=fused, callbacks=[Measure()])
    assert logged(result.folder, "learning_rate") == pytest.approx([0.005, 0, 0, 0])
    # Adam's first step moves a weight by exactly the rate.
    assert (moves[52] - moves[50]).abs().max().item() == pytest.approx(0.0075, rel=1e-3)
    assert torch.equal(moves[200], moves[400]) and not torch.equal(moves[198], moves[200])
    assert ("compiled update" in result.summary["learning_path"]) == fused
    higher = train(**QUICK | schedule | {"learning_rate_end": 0.02})
    assert logged(higher.folder, "learning_rate")[-1] == 0.02
    with pytest.raises(ConfigError, match="needs learning_rate_steps"):
        train(learning_rate_end=1e-5)


def test_the_run_says_which_path_it_takes_and_when_that_changes(capsys):
    freeze = At(150, lambda run: run.agent.online.advantage[0].requires_grad_(False))
    result = train(**QUICK | {"steps": 300}, score="last", out="run", callbacks=[freeze])
    said = capsys.readouterr().out
    assert "Learning by the compiled update" in said
    assert "moved to plain torch, because online.advantage.0.weight is frozen" in said
    further = train(out="run", resume=True, steps=400, callbacks=[])
    assert torch.equal(*(r.agent.online.advantage[0].weight for r in (result, further)))
    assert DQN.load("run").act(np.zeros(4)) in (0, 1)
