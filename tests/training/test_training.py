import importlib.util
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from envs import Count, Masked
from helpers import QUICK, TESTS, assert_same_run, metrics, summary

from relive.agents import DQN, devices
from relive.configs import Config, load
from relive.configs.files import PRESETS
from relive.training import evaluate, train
from relive.training.envs.factory import EnvFactory
from relive.training.errors import RunError
from relive.training.evaluation import Evaluator
from relive.training.system import torch_settings


@pytest.mark.draws
def test_the_default_solves_cartpole_and_leaves_a_whole_folder():
    result = train()
    assert result.summary["eval_return_mean"] >= 475 and result.summary["eval_episodes"] == 100
    names = {
        "config.toml",
        "metrics.jsonl",
        "model.safetensors",
        "summary.json",
        "curves.png",
        "checkpoint.zip",
    }
    assert names <= {path.name for path in result.folder.iterdir()}
    states = result.memory.held_out_states(9)
    np.testing.assert_array_equal(
        DQN.load(result.folder).values(states), result.agent.values(states)
    )


@pytest.mark.parametrize("num_envs", [1, 4, 40])
def test_periods_count_steps_over_all_envs(num_envs):
    schedule = {"steps": 1000, "learning_starts": 0, "update_every": 10, "target_every": 25}
    result = train(**QUICK | schedule | {"num_envs": num_envs})
    assert (result.summary["target_updates"], result.summary["updates"]) == (40, 100)


def test_sb3_cartpole_bursts_when_stable_baselines3_does():
    result = train(preset="sb3-cartpole", steps=1280, eval_episodes=0)
    assert result.summary["updates"] == 2 * 128  # At steps 1,024 and 1,280.


@pytest.mark.parametrize("async_envs", [False, True])
def test_every_episode_is_logged_whole_with_raw_rewards(async_envs):
    settings = {
        "steps": 60,
        "async_envs": async_envs,
        "clip_rewards": True,
        "eval_episodes": 0,
        "score": "last",
    }
    result = train(partial(Count, 3), **QUICK | settings)
    episodes = [
        (m["episode_length"], m["episode_return"])
        for m in metrics(result.folder)
        if "episode_return" in m
    ]
    assert episodes == [(3, 6)] * 20
    assert set(result.memory.transitions(n_step=1).reward) == {1}


def test_evaluation_does_not_favour_short_episodes():
    lengths = iter([1, 30])
    agent = DQN(Count(1).observation_space, Count(1).action_space)
    returns = evaluate(agent, lambda: Count(next(lengths), pay=1), 4, eval_envs=2)
    assert sorted(returns) == [1, 1, 1, 30]


def test_a_seed_decides_the_run_whatever_else_the_process_draws():
    train(**QUICK, seed=7, out="a")
    np.random.rand()
    torch.rand(1)
    assert_same_run("a", train(**QUICK, seed=7).folder)
    assert_same_run("a", train(preset="a/config.toml").folder)
    assert metrics("a") != metrics(train(**QUICK, seed=8).folder)


def test_torchs_settings_are_given_back():
    def state():
        return (
            torch.get_num_threads(),
            (torch.tensor(1e-38) / 100).item(),
            torch.get_rng_state().tolist(),
        )

    before = state()
    train(**QUICK, threads=2)
    assert state() == before


def test_never_overwrites_a_run():
    assert train(**QUICK).folder != train(**QUICK, learning_rate=0.1).folder
    with pytest.raises(RunError, match="not empty.*--resume"):
        train(**QUICK, out="runs/CartPole-v1-seed0")


@pytest.mark.parametrize("where", ["info", "obs"])
@pytest.mark.parametrize("frame_stack", [1, 2])
def test_no_illegal_action_is_ever_taken(where, frame_stack):
    result = train(partial(Masked, where), **QUICK, frame_stack=frame_stack)
    assert result.summary["episodes"] == 2 * (200 // 7)
    assert ("action_mask" in result.memory.sample(1).next_extras) == (where == "info")


@pytest.mark.parametrize(
    "name",
    [
        "CartPole",
        "gymnasium.envs:CartPole-v1",
        "gymnasium.envs.classic_control:CartPoleEnv",
        f"{TESTS}/envs.py:Masked",
        "Taxi-v4",
        "Blackjack-v1",
        "FrozenLake-v1",
    ],
)
@pytest.mark.filterwarnings("ignore:.*latest versioned")
def test_ways_to_name_an_env(name):
    assert train(name, **QUICK).summary["updates"] > 0


def test_keyword_arguments_and_wrappers():
    wrappers = [
        "gymnasium.wrappers:FlattenObservation",
        {"name": "gymnasium.wrappers:TimeLimit", "max_episode_steps": 3},
    ]
    result = train("FrozenLake-v1", **QUICK, env_kwargs={"map_name": "8x8"}, wrappers=wrappers)
    assert result.agent.observation_space.shape == (64,)
    assert max(line.get("episode_length", 0) for line in metrics(result.folder)) == 3


def test_text_in_an_observation_is_left_out_with_a_warning():
    def make():
        env = gym.make("CartPole-v1")
        space = gym.spaces.Dict(x=env.observation_space, mission=gym.spaces.Text(9))
        return gym.wrappers.TransformObservation(
            env, lambda x: {"x": x, "mission": "balance"}, space
        )

    with pytest.warns(UserWarning, match="mission"):
        assert list(train(make, **QUICK).agent.observation_space) == ["x"]


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_every_preset_starts_and_updates(name):
    config = load(name)
    for part, package in (("MinAtar", "minatar"), ("Lunar", "Box2D")):
        if part in config.env and not importlib.util.find_spec(package):
            pytest.skip(f"needs {package}")
    short = {
        "steps": max(16, config.update_every),
        "learning_starts": 8,
        "num_envs": 1,
        "threads": 1,
    }
    short |= {"eval_episodes": 0, "batch_size": 2}
    result = train(preset=name, **short).summary
    assert result["updates"] > 0 and result["score_kind"] == config.score.replace("best", "last")
    assert result["eval_return_mean"] is None


def test_the_three_kinds_of_score():
    best = train(**QUICK | {"score": "best", "validate_every": 100})
    validations = {
        m["validation_return"]: m["step"] for m in metrics(best.folder) if "validation_return" in m
    }
    assert best.summary["model_step"] == validations[max(validations)]
    assert best.summary["score"] == best.summary["eval_return_mean"]
    assert train(**QUICK, score="last").summary["model_step"] == 400
    result = train(**QUICK, score="training", score_steps=100)
    recent = [
        m["episode_return"]
        for m in metrics(result.folder)
        if "episode_return" in m and m["step"] > 300
    ]
    assert summary(result.folder)["score"] == pytest.approx(np.mean(recent))


def test_mean_max_q_is_taken_on_the_held_out_states():
    result = train(**QUICK, score="last")
    expected = result.agent.values(result.memory.held_out_states(8)).max(axis=1).mean()
    assert [m["mean_max_q"] for m in metrics(result.folder) if "mean_max_q" in m][-1] == expected


def test_tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(Path(train(**QUICK, tensorboard=True).folder, "tensorboard")))
    assert [event.step for event in events.Reload().Scalars("epsilon")] == [100, 200, 300, 400]


def test_max_episode_steps_replaces_a_registered_limit():
    lines = metrics(
        train("MountainCar-v0", **QUICK | {"num_envs": 1}, max_episode_steps=300).folder
    )
    assert [line["episode_length"] for line in lines if "episode_length" in line] == [300]


def test_a_mask_that_reset_does_not_give_is_refused():
    class Late(Count):
        def step(self, action):
            return *super().step(action)[:4], {"action_mask": np.ones(2)}

    with pytest.raises(RunError, match="reset does not"):
        train(partial(Late, 3), **QUICK)


@pytest.mark.skipif(not devices.OPENMP, reason="this torch has no GNU-style OpenMP")
def test_every_thread_flushes_denormals_during_a_run_and_none_after():
    def denormals():
        return int((torch.full([2**17], 1e-37) / 1000).view(torch.int32).count_nonzero())

    was = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        before = denormals()  # This starts the second thread.
        with torch_settings(2, seed=0):
            during = denormals()
        assert (before, during, denormals()) == (2**17, 0, 2**17)
    finally:
        torch.set_num_threads(was)


def test_bursts_and_the_training_score_follow_their_settings():
    settings = {"update_every": 50, "updates_per_burst": 3, "score_episodes": 4}
    result = train(**QUICK | settings, score="training")
    returns = [m["episode_return"] for m in metrics(result.folder) if "episode_return" in m]
    assert result.summary["updates"] == 3 * (400 - 50) // 50
    assert result.summary["score"] == pytest.approx(np.mean(returns[-4:]))


def test_a_validation_in_steps_plays_the_episodes_that_start_within_them():
    config = Config(eval_envs=2, eval_max_steps=5)
    env = gym.make(config.env)
    agent = DQN(env.observation_space, env.action_space, config, seed=0)
    played = Evaluator(EnvFactory(config)).play(agent, np.random.default_rng(0), np.inf, steps=21)
    assert [episode.total_reward for episode in played] == [5] * 6
