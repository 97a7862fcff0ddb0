"""The examples run as they are written."""

import runpy
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
from envs import Bandit
from gymnasium.spaces import Discrete
from helpers import QUICK, ROOT

from relive.memory import ReplayMemory
from relive.training import train

EXAMPLES = ROOT / "examples"


def run(name):
    return runpy.run_path(str(EXAMPLES / name))


def test_own_loop():
    assert max(run("own_loop.py")["returns"]) > 150


def test_continuous_actions():
    done = run("continuous_actions.py")
    assert (len(done["memory"]), done["batch"].action.shape) == (4 * 249, (64, 1))


def test_demonstrations():
    example = run("demonstrations.py")
    example["demonstrate"]("shown.relive")
    assert ReplayMemory.load("shown.relive").transitions().terminated.sum() == 10
    assert len(example["learn"]("shown.relive", **QUICK).memory) == 400


def test_two_memories():
    done = run("two_memories.py")
    choices, effects = done["choices"].transitions(), done["effects"].transitions()
    assert choices.action is None and choices.next_obs["real"].sum(1)[:4].tolist() == [5, 4, 3, 2]
    np.testing.assert_allclose(effects.next_obs, effects.obs + 0.1 * effects.action, atol=1e-6)


def test_own_env_killed_and_resumed_has_no_wrong_sample(monkeypatch):
    with subprocess.Popen([sys.executable, EXAMPLES / "own_env.py"]) as process:
        while not Path("runs/catch/checkpoint.zip").exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    monkeypatch.syspath_prepend(EXAMPLES)
    result = run("own_env.py")["result"]
    assert result.summary["resumed_from_step"] >= 2000 and result.summary["score"] > 0.9
    batch = result.memory.transitions(0, -8)  # The newest windows are still short.
    # The ball falls a row a step, so each row's number tells what all its frames must show.
    row, frames = np.arange(len(batch)) // 4 % 7, np.arange(-3, 1)
    for obs, newest in ((batch.obs, row), (batch.next_obs, np.minimum(row + 3, 7))):
        ball = obs["image"].reshape(-1, 4, 64).argmax(2)
        np.testing.assert_array_equal(ball // 8, (newest[:, None] + frames).clip(0))
        assert (ball % 8 == batch.obs["image"][:, :1].reshape(-1, 1, 64).argmax(2) % 8).all()
    assert result.memory.store.layout.cuts[0].frames == 4


def test_priorities_help_more_the_longer_the_cliffwalk():
    needed = run("blind_cliffwalk.py")["updates_needed"]
    gains = [np.mean([needed(n, False, s) / needed(n, True, s) for s in range(3)]) for n in (3, 9)]
    assert gains[0] < gains[1] > 5


def test_hl_gauss_learns_the_value_of_each_action():
    example = run("own_rule.py")
    settings = QUICK | example["HEAD"] | {"value_max": 2, "atoms": 21, "learning_rate": 0.02}
    result = train(
        partial(Bandit, Discrete(2), 1), rule=example["HLGauss"](), **settings | {"steps": 1500}
    )
    np.testing.assert_allclose(result.agent.values(np.float32([0.5])), [0, 1], atol=0.1)


def test_optuna_prunes_a_trial_that_falls_behind():
    example = run("tune_with_optuna.py")
    study = example["new_study"]()
    for rate in (4e-3, 3e-3, 1e-5):
        study.enqueue_trial({"learning_rate": rate})
    study.optimize(partial(example["objective"], steps=2_400), n_trials=3)
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "COMPLETE", "PRUNED"]


def test_mlflow_gets_the_metrics_of_a_run_and_of_its_resume(monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", Path("mlruns").resolve().as_uri())
    track = run("track_with_mlflow.py")["Track"]
    for steps in (200, 400):
        train(**QUICK | {"steps": steps}, out="run", resume=True, callbacks=[callback := track()])
    history = mlflow.MlflowClient().get_metric_history(callback.run_id, "epsilon")
    assert sorted(point.step for point in history) == [100, 200, 300, 400]
