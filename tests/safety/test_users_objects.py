"""A user's objects stay as they are, and what a user types has its effect or is refused."""

import signal
import threading
from collections import Counter, defaultdict
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from envs import Bandit, Faulty
from gymnasium import spaces
from helpers import QUICK, assert_same_run, relive, weights
from pieces import At, CountEpisodes, Stateful, interrupt
from torch import nn

from relive.agents import DQN
from relive.agents.resets import shrink_and_perturb
from relive.configs import AgentConfig, ConfigError
from relive.training import Callback, checkpoint, train
from relive.training.errors import RunError, Stopped

pytestmark = pytest.mark.filterwarnings("ignore")
SHORT = QUICK | {"steps": 100, "quiet": True}
CARTPOLE = gym.make("CartPole-v1")


@pytest.mark.parametrize("through_a_function", [False, True])
def test_agents_share_nothing_with_each_other_or_with_the_user(through_a_function):
    module, rule = nn.Linear(4, 4), Stateful()
    rule.lock = threading.Lock()
    before = module.weight.clone()
    network = (lambda space: module) if through_a_function else module
    first, second = (train(**SHORT, network=network, rule=rule) for _ in range(2))
    assert torch.equal(module.weight, before) and rule.log_scale == 0 and module.training
    assert torch.equal(weights(first.agent), weights(second.agent))
    assert not torch.equal(first.agent.online.encoder.module.weight, before)
    loaded = [DQN.load(first.folder, network=network, rule=rule) for _ in range(2)]
    loaded[1].learn(first.memory.sample(8))
    assert torch.equal(weights(loaded[0]), weights(first.agent))


def test_a_callback_that_holds_the_original_is_refused():
    watcher, rule = CountEpisodes(), Stateful()
    watcher.rule = rule
    with pytest.raises(RunError, match="run.agent.rule"):
        train(**SHORT, rule=rule, callbacks=[watcher])


@pytest.mark.parametrize("fix", [nn.Module.eval, lambda module: module.requires_grad_(False)])
def test_a_frozen_or_evaluating_encoder_keeps_its_statistics(fix):
    kept, free = (nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(2))
    trained = train(**SHORT, network=nn.Sequential(fix(kept), free)).agent.online.encoder.module
    assert not trained[0][1].running_mean.any() and trained[1][1].running_mean.any()


def test_what_came_from_python_must_be_passed_again():
    train(**SHORT, out="run", callbacks=[CountEpisodes()], rule=Stateful())
    with pytest.raises(RunError, match="CountEpisodes came from Python"):
        train(out="run", resume=True, steps=120)
    with pytest.raises(ConfigError, match="had the callback CountEpisodes"):
        train(out="run", resume=True, steps=120, callbacks=[At(0, print)])
    result = train(out="run", resume=True, steps=120, callbacks=[])
    with pytest.raises(ValueError, match="rule=MyRule"):
        DQN.load("run").learn(result.memory.sample(8))


def test_a_callbacks_state_comes_back_in_its_own_types():
    state = [np.float32(0.1), np.int8(3), np.bool_(True), Counter("aab"), defaultdict(list, a=[1])]
    back = checkpoint.unflatten(checkpoint.flatten(state, {}), {})
    assert back == state and list(map(type, back)) == list(map(type, state))
    assert back[-1]["new"] == []


class Signalling(Faulty):
    armed = False

    def step(self, action):
        if Signalling.armed:
            Signalling.armed = False
            signal.raise_signal(signal.SIGTERM)
        return super().step(action)


@pytest.mark.parametrize("stop", [lambda run: setattr(Signalling, "armed", True), interrupt])
def test_a_stop_in_the_validation_before_a_reset_loses_neither(stop):
    settings = QUICK | {"reset_every": 100, "validate_every": 202}
    with pytest.raises((Stopped, KeyboardInterrupt)):
        train(Signalling, **settings, out="stopped", callbacks=[At(202, stop)])
    resumed = train(Signalling, out="stopped", resume=True, callbacks=[At(0, stop)])
    whole = train(Signalling, **settings, callbacks=[At(0, stop)])
    assert_same_run(resumed.folder, whole.folder)


@pytest.mark.parametrize("name", ["on_episode_end", "_on_step", "on_training_start"])
def test_a_hook_that_would_never_be_called_is_refused(name):
    with pytest.raises(RunError, match=f"{name} is no hook"):
        train(**SHORT, callbacks=[type("Mine", (Callback,), {name: lambda self: True})()])


def test_a_helper_may_be_named_like_a_hook_and_false_stops_the_run():
    class Mine(Callback):
        def on_step(self, run):
            return self.on_time(run)

        def on_time(self, run):
            return run.step < 20

    assert train(**SHORT, callbacks=[Mine()]).summary["steps"] == 20


@pytest.mark.parametrize(
    ("habit", "our_way"),
    [
        ("agent.epsilon = 0.1", "epsilon=0.1"),
        ("agent.exploration_rate = 0.1", "epsilon_end"),
        ("agent.gamma = 0.9", r"train\(gamma="),
        ("agent.buffer_size = 9", "capacity"),
        ("agent.load('model')", "DQN.load"),
        ("agent.predict(0)", "agent.act"),
        ("agent.learn(1000)", "relive.training.train"),
        ("train(steps=8, callbacks=[At(8, lambda run: setattr(run, 'epsilon', 0))])", "epsilon_"),
    ],
)
def test_a_habit_from_another_library_is_refused_with_our_way(habit, our_way):
    agent = DQN(CARTPOLE.observation_space, CARTPOLE.action_space)
    with pytest.raises((AttributeError, TypeError), match=our_way):
        exec(habit, globals(), {"agent": agent})


@pytest.mark.parametrize(
    "settings",
    [
        {"loss": "clipped", "distribution": "quantile"},
        {"update_every": 3, "offline": True, "preload": "log"},
        {"conservative": 2.0, "cloning": True},
        {"alpha": 0.7},
        {"atoms": 11},
        {"double": True, "rule": "pieces:Cautious"},
        {"epsilon_end": 0.2, "actors": 2},
        {"sticky_actions": 0.1},
        {"muon": True},
        {"huber_threshold": 2.0, "loss": "squared"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_typed_setting_that_does_nothing_is_refused(settings):
    with pytest.raises(ConfigError, match=f"{next(iter(settings))} does nothing"):
        train(**settings, steps=8)
    assert not Path("runs").exists()


def test_idle_settings_may_be_stored_or_serve_a_part_of_a_sweep(capsys):
    Path("mine.toml").write_text("alpha = 0.7")
    assert "alpha does nothing" in relive(capsys, "train", "mine.toml")[2]
    assert "alpha does nothing" in relive(capsys, "sweep", "--vary", "alpha=[0.1,0.2]")[2]
    train(**SHORT, out="run", prioritized=False, alpha=0.7)
    assert train(preset="run/config.toml").summary["steps"] == 100
    from relive.training.studies import plan

    assert len(plan.jobs(vary={"distribution": ["none", "quantile"]}, settings={"atoms": 5})) == 6


@pytest.mark.parametrize("init", ["xavier", "fan-in"])
def test_spectral_norms_follow_new_weights(init):
    config = AgentConfig(impala_width=1, spectral_norm=True, init=init, hidden=[8])
    agent = DQN(spaces.Box(0, 255, (1, 36, 36), np.uint8), spaces.Discrete(2), config, seed=0)
    for _ in range(2):
        for network in (agent.online, agent.target):
            layers = [layer for layer in network.modules() if hasattr(layer, "parametrizations")]
            norms = [torch.linalg.matrix_norm(layer.weight.flatten(1), 2) for layer in layers]
            assert len(norms) == 12 and 0.99 < min(norms) <= max(norms) < 1.15
        shrink_and_perturb(agent, 0.0, seed=1)


def test_an_lstm_as_the_encoder_is_told_of_recurrent():
    with pytest.raises(ValueError, match="recurrent=True"):
        train(**SHORT, network=nn.LSTM(4, 8))


def test_workers_know_an_id_that_only_this_process_registered(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Notebook-v0", lambda: gym.make("CartPole-v1").unwrapped)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    settings = {"num_envs": 1, "steps": 5, "eval_episodes": 0, "score": "last", "validate_every": 0}
    assert train(spec.id, **settings, async_envs=True).summary["steps"] == 5
    with pytest.raises(RunError, match="Did you mean 'Notebook-v0'"):
        train("Notebok-v0", **settings, async_envs=True)


def test_an_env_file_may_lie_in_a_package_that_is_not_installed():
    files = {"__init__": "", "base": "from envs import Faulty", "sub/__init__": ""}
    files["sub/env"] = "from ..base import Faulty\nimport uninstalled.base"
    Path("project/uninstalled/sub").mkdir(parents=True)
    for name, text in files.items():
        Path(f"project/uninstalled/{name}.py").write_text(text)
    assert train("project/uninstalled/sub/env.py:Faulty", **SHORT).summary["score"] == 30


def test_a_short_run_gets_one_piece_of_advice_on_epsilon():
    settings = QUICK | {"epsilon_steps": 10_000, "learning_rate": 0.1}
    diagnoses = train(lambda: Bandit(spaces.Discrete(2), 1), **settings).summary["diagnoses"]
    assert "only one action" in str(diagnoses) and str(diagnoses).count("epsilon_steps") == 1
