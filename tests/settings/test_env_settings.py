"""The settings that make the env. They are judged by what the memory holds afterwards."""

import os
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import summary
from settings.probes import Corridor, logged, tiny_run

from relive.agents import DQN

OWN_ENV = """
import os

import gymnasium as gym


class PaysItsProcess(gym.Env):
    observation_space = gym.spaces.Discrete(1)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, float(os.getpid()), True, False, {}


class AddToReward(gym.RewardWrapper):
    def __init__(self, env, amount=1):
        super().__init__(env)
        self.amount = amount

    def reward(self, reward):
        return reward + self.amount
"""


@pytest.fixture
def own_file():
    Path("mine.py").write_text(OWN_ENV)


@pytest.mark.setting("env")
@pytest.mark.parametrize(
    ("name", "states"),
    [
        ("FrozenLake-v1", 16),
        ("gymnasium.envs:FrozenLake8x8-v1", 64),
        ("gymnasium.envs.toy_text:CliffWalkingEnv", 48),
        ("mine.py:PaysItsProcess", 1),
    ],
)
def test_the_env_is_found_by_each_kind_of_name(own_file, name, states):
    result = tiny_run(name, steps=5)
    assert result.agent.observation_space == gym.spaces.Discrete(states)


@pytest.mark.setting("env_kwargs")
def test_env_kwargs_reach_the_env_in_training_and_evaluation():
    result = tiny_run(env_kwargs={"length": 4, "pay": 3}, eval_episodes=2)
    assert set(logged(result, "episode_return")) == {12}
    assert result.summary["eval_returns"] == [12, 12]


@pytest.mark.setting("wrappers")
def test_wrappers_are_applied_in_order_with_their_arguments(own_file):
    clip = {"name": "gymnasium.wrappers:ClipReward", "max_reward": 1.5}
    add_ten = {"name": "mine.py:AddToReward", "amount": 10}
    result = tiny_run(wrappers=["mine.py:AddToReward", clip, add_ten])
    assert set(result.memory.transitions().reward) == {11.5}


@pytest.mark.setting("num_envs")
def test_copies_step_together_and_each_of_their_steps_counts(spy):
    result = tiny_run(num_envs=4)
    assert [len(act.result) for act in spy.acts] == [4] * 10
    assert len(result.memory) == 40
    # The copies have seeds of their own.
    assert len(set(result.memory.transitions().obs[:, 1])) == 40


@pytest.mark.setting("async_envs")
def test_async_copies_run_in_processes_of_their_own(own_file):
    def processes(**settings):
        result = tiny_run("mine.py:PaysItsProcess", steps=4, num_envs=2, **settings)
        return set(logged(result, "episode_return"))

    assert processes() == {os.getpid()}
    assert len(processes(async_envs=True) - {os.getpid()}) == 2


@pytest.mark.setting("frame_stack")
def test_the_agent_sees_a_stack_of_the_latest_observations(spy):
    result = tiny_run(frame_stack=3, steps=4)
    expected = [[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3]]
    assert result.memory.transitions().obs[:, :, 0].tolist() == expected
    assert spy.acts[-1].obs.shape == (1, 3, 2)


@pytest.mark.setting("max_episode_steps")
def test_episodes_are_truncated_and_not_terminated_at_the_limit():
    result = tiny_run(max_episode_steps=3, steps=6, eval_episodes=1)
    rows = result.memory.transitions()
    assert rows.truncated.tolist() == [False, False, True] * 2
    assert not rows.terminated.any()
    assert result.summary["eval_returns"] == [3]


@pytest.mark.setting("max_episode_steps")
@pytest.mark.parametrize(("limit", "length"), [(0, 200), (210, 210)])
def test_the_limit_replaces_the_envs_own(limit, length):
    result = tiny_run("MountainCar-v0", max_episode_steps=limit, steps=220, learning_starts=200)
    assert logged(result, "episode_length") == [length]


@pytest.mark.setting("clip_rewards")
@pytest.mark.parametrize(("clip", "stored"), [(True, {-1, 1}), (False, {-3, 4})])
def test_clipped_rewards_are_learned_from_and_scores_stay_raw(clip, stored):
    result = tiny_run(lambda: Corridor(1, pay=-3, bonus=7), clip_rewards=clip, eval_episodes=3)
    assert set(result.memory.transitions().reward) == stored
    assert set(logged(result, "episode_return")) == {-3, 4}
    assert set(result.summary["eval_returns"]) <= {-3, 4}


# Atari. With nothing random left, a game repeats itself frame for frame.

NOOP = 0
BREAKOUT_FIRE = 1
BREAKOUT_RIGHT = 2
PLAIN_ATARI = {
    "sticky_actions": 0,
    "noop_max": 0,
    "fire_on_reset": False,
    "life_loss_terminal": False,
    "frame_stack": 1,
    "convolutions": [[1, 8, 8]],
    "capacity": 100,
    "learning_starts": 100,
    "threads": 1,
}


@pytest.fixture
def hold(monkeypatch):
    """Plays a game with one action held down, and returns the transitions."""

    def play(game, action, **settings):
        monkeypatch.setattr(DQN, "act", lambda *args, **kwargs: np.array([action]))
        return tiny_run(f"ALE/{game}-v5", **PLAIN_ATARI | settings).memory.transitions()

    return play


def screens(stacks):
    return [stack.tobytes() for stack in stacks]


@pytest.mark.setting("sticky_actions")
def test_with_actions_that_always_stick_the_paddle_never_moves(hold):
    obeying = hold("Breakout", BREAKOUT_RIGHT, steps=6)
    stuck = hold("Breakout", BREAKOUT_RIGHT, steps=6, sticky_actions=1)
    assert len(set(screens(obeying.next_obs[1:]))) > 1
    assert len(set(screens(stuck.next_obs[1:]))) == 1


@pytest.mark.setting("frame_skip")
def test_one_step_of_six_frames_goes_as_far_as_three_of_two(hold):
    short = hold("Freeway", NOOP, steps=12, frame_skip=2)
    long = hold("Freeway", NOOP, steps=4, frame_skip=6)
    assert screens(long.next_obs) == screens(short.next_obs[2::3])
    assert len(set(screens(long.next_obs))) == 4


@pytest.mark.setting("noop_max")
def test_a_game_starts_after_fewer_noops_than_the_limit(hold):
    by_frame = screens(hold("Freeway", NOOP, steps=4, frame_skip=1).obs)
    starts = hold("Freeway", NOOP, steps=40, frame_skip=1, noop_max=4, max_episode_steps=4)
    is_first = np.roll(starts.truncated, 1)
    is_first[0] = True
    first_screens = set(screens(starts.obs[is_first]))
    assert len(first_screens) > 1
    assert first_screens <= set(by_frame)


@pytest.mark.setting("fire_on_reset")
def test_fire_on_reset_serves_the_ball(hold):
    waiting = hold("Breakout", NOOP, steps=10)
    served = hold("Breakout", NOOP, steps=10, fire_on_reset=True)
    assert len(set(screens(waiting.next_obs[2:]))) == 1
    assert len(set(screens(served.next_obs[2:]))) == 8


@pytest.mark.setting("life_loss_terminal")
@pytest.mark.parametrize(("is_terminal", "endings"), [(True, 1), (False, 0)])
def test_a_lost_life_ends_the_stored_episode_but_not_the_game(hold, is_terminal, endings):
    rows = hold("Breakout", BREAKOUT_FIRE, steps=35, life_loss_terminal=is_terminal, out="run")
    assert rows.terminated.sum() == endings
    assert summary("run")["episodes"] == 0
