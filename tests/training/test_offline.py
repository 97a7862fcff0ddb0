"""Learning from logged data alone."""

import runpy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from envs import Bandit, Count, Drift, Masked
from gymnasium import spaces
from helpers import EVERYTHING, QUICK, ROOT, assert_same_run, filled, in_legs, metrics, relive

from relive.agents import DQN
from relive.configs import AgentConfig, ConfigError
from relive.memory import ReplayMemory
from relive.memory.datasets import save_minari
from relive.training import evaluate, train
from relive.training.envs.player import Player
from relive.training.errors import RunError
from relive.training.studies import scores

SHORT = {"offline": True, "steps": 40, "log_every": 20, "batch_size": 8, "hidden": [16]}
SHORT |= {"target_every": 15, "held_out_states": 4}
EXAMPLE = runpy.run_path(str(ROOT / "examples/offline.py"))


@pytest.mark.setting("offline")
def test_an_experts_log_is_enough_and_no_env_is_made(monkeypatch):
    EXAMPLE["log_an_expert"]("expert.relive", steps=3_000)
    with monkeypatch.context() as patch:
        patch.setattr(gym, "make", None)
        patch.setattr(Player, "advance", None)
        result = train(offline=True, preload="expert.relive", steps=1_000)
    summary = result.summary
    assert (summary["updates"], summary["target_updates"], summary["score"]) == (1_000, 4, None)
    assert len(result.memory) == 2_500  # One episode of the six is held out.
    assert np.mean(evaluate(result.agent, "CartPole-v1", episodes=5, seed=0)) > 400
    assert [row.status for row in scores.of_run(result.folder)] == ["finished"]


def test_the_held_out_loss_is_that_of_every_tenth_episode():
    log = filled(Count(3), 36)
    log.save("log.relive")
    result = train(**SHORT, preload="log.relive", gamma=0.5)
    rows = log.transitions()
    is_held_out = np.isin(rows.obs // 100, [2, 12])
    assert result.memory.transitions().obs.tolist() == rows.obs[~is_held_out].tolist()
    expected = result.agent.losses_on(rows[is_held_out])[0].mean().item()
    assert result.summary["held_out_loss"] == pytest.approx(expected)
    assert [line["step"] for line in metrics(result.folder) if "held_out_loss" in line] == [20, 40]


def test_with_an_env_it_validates_and_learns_from_all_the_data(capsys):
    EXAMPLE["log_an_expert"]("log.relive", steps=50)
    settings = SHORT | {"preload": "log.relive", "validate_every": 20, "eval_episodes": 2}
    result = train("CartPole-v1", **settings)
    assert len(result.memory) == 50 and result.summary["score"] > 0
    assert result.summary["random_returns"] == []  # It never explores.
    assert sum("validation_return" in line for line in metrics(result.folder)) == 2
    without = train(**SHORT, preload="log.relive").folder
    assert "Name one with --env" in relive(capsys, "eval", without)[2]
    assert "mean" in relive(capsys, "eval", without, "--env=CartPole-v1", "--episodes=1")[1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("source", ["memory", "run", "minari"])
def test_each_kind_of_source_gives_its_spaces_and_resumes_exactly(source):
    run = train(partial(Masked, "obs" if source == "minari" else "info"), **QUICK | {"steps": 60})
    run.memory.save("log.relive")
    if source == "minari":
        save_minari(run.memory, "masked/log-v0", Masked("obs"))
    preload = {"memory": "log.relive", "run": str(run.folder), "minari": "masked/log-v0"}[source]
    settings = SHORT | EVERYTHING | {"preload": preload, "frame_stack": 1, "n_step": 2}
    legs = in_legs(None, settings, [25, 40])
    assert_same_run("legs", train(**settings).folder)
    assert legs.agent.action_space == spaces.Discrete(6)
    assert source == "minari" or "action_mask" in legs.memory.transitions().next_extras


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3),
        spaces.Box(0, 255, (2, 36, 36), np.uint8),
        spaces.Dict(a=spaces.Box(0, 1, (2,), bool), b=spaces.Tuple([spaces.Box(0, 1, (3,))])),
    ],
)
def test_a_memorys_rows_give_a_network_that_suits_their_env(space):
    memory = filled(Drift(space, 9), 60)
    first = memory.transitions(0, 1)[0]
    memory.add(first.obs, 2, 0.0, first.next_obs)
    memory.save("log.relive")
    agent = train(**SHORT | {"steps": 2}, preload="log.relive").agent
    assert len(evaluate(agent, partial(Drift, space, 9), episodes=1)) == 1


@pytest.mark.setting("conservative")
@pytest.mark.parametrize("distribution", ["none", "quantile"])
def test_the_conservative_loss_is_its_formula(distribution):
    batch = filled(gym.make("CartPole-v1"), 20).transitions()
    both_spaces = spaces.Box(-9, 9, (4,)), spaces.Discrete(2)
    plain, ours = (
        DQN(*both_spaces, AgentConfig(conservative=weight, distribution=distribution), seed=0)
        for weight in (0, 3)
    )
    values = plain.values(batch.obs)
    penalty = np.log(np.exp(values).sum(axis=1)) - values[:, 0]
    torch.testing.assert_close(ours.learn(batch), plain.learn(batch))
    assert ours.loss.item() == pytest.approx(plain.loss.item() + 3 * penalty.mean(), rel=1e-5)
    assert np.diff(ours.values(batch.obs)).mean() < np.diff(values).mean()


@pytest.mark.setting("cloning")
def test_cloning_repeats_the_logged_action_though_it_earns_nothing():
    memory = ReplayMemory(99)
    for action in [0, 0, 0, 1] * 9:
        memory.add(np.float32([0.5]), action, float(action), np.float32([0.5]), terminated=True)
    memory.save("log.relive")
    settings = SHORT | {"steps": 200, "batch_size": 64, "preload": "log.relive", "eval_episodes": 0}
    agent = train(partial(Bandit, spaces.Discrete(2), 1), **settings, cloning=True).agent
    shares = torch.tensor(agent.values(np.float32([0.5]))).softmax(0)
    assert shares.tolist() == pytest.approx([0.75, 0.25], abs=0.06)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"preload": ""}, "offline needs preload"),
        ({"overlap": True}, "never acts, so leave overlap"),
        ({"num_envs": 4}, "never acts, so leave num_envs"),
        ({"score": "training"}, "no training return"),
        ({"hindsight": True}, "need an env"),
        ({"validate_every": 10}, "need an env"),
        ({"cloning": True, "distribution": "quantile"}, "cloning learns no values"),
        ({"preload": "missing.relive"}, "is no file"),
        ({"preload": "nested.relive"}, "must be plain numbers"),
    ],
)
def test_what_makes_no_sense_offline_is_refused_by_name(settings, message):
    memory = ReplayMemory(9)
    memory.add(0.0, {"gear": 1}, 0.0, 1.0)
    memory.save("nested.relive")
    with pytest.raises((ConfigError, RunError), match=message):
        train(**SHORT | {"preload": "nested.relive"} | settings)


def test_continuous_actions_span_those_that_were_logged():
    memory = ReplayMemory(9)
    for action in (0.5, -2.0):
        memory.add(0.0, action, 0.0, 1.0)
    memory.save("log.relive")
    space = train(**SHORT, preload="log.relive").agent.action_space
    assert (space.shape, space.low, space.high) == ((), -2, 0.5)


def test_frames_that_a_run_has_stacked_are_not_stacked_again():
    logged = train(**QUICK, frame_stack=2).folder
    result = train(**SHORT, preload=str(logged), frame_stack=2)
    assert result.memory.sample(1).obs.shape == (1, 2, 4)


def test_it_warns_that_a_memory_cannot_say_which_numbers_are_discrete():
    filled(Drift(spaces.MultiDiscrete([3, 4]), 9), 30).save("log.relive")
    with pytest.warns(UserWarning, match="name the env with --env"):
        train(**SHORT, preload="log.relive")
