import sys
from functools import partial

import numpy as np
import pytest
from ale_py import Action, ALEInterface, roms
from ale_py.vector_env import AtariVectorEnv

from relive.memory import ReplayMemory
from relive.wrappers import atari, capture
from relive.wrappers.atari_pipeline import Dice, allow_swallowed_fire

FIRE = np.array([1])


def play_a_game(env, action):
    env.reset(seed=0)
    steps, score, lives, over = 0, 0, [], False
    while not over:
        _, reward, terminated, truncated, info = env.step(action)
        steps, score, over = steps + 1, score + reward[0], terminated[0] or truncated[0]
        lives.append(info["lives"][0])
    return steps, score, lives


def test_no_ops_and_the_frame_skip_count_frames():
    env = atari("pong", noop_max=8, frame_skip=3, fire_on_reset=False, num_envs=2)
    env.reset(seed=0)
    starts = np.array([env.reset()[1]["episode_frame_number"] for _ in range(30)])
    assert set(starts.flat) == set(range(8))
    assert list(env.step(np.zeros(2, int))[4]["episode_frame_number"]) == list(starts[-1] + 3)


def test_a_lost_life_is_terminal_while_the_game_goes_on():
    env = atari("BreakoutNoFrameskip-v4", ReplayMemory(2000))
    steps, _, lives = play_a_game(env, FIRE)
    assert sorted(set(lives)) == [0, 1, 2, 3, 4, 5]
    assert (len(env.memory), env.memory.transitions().terminated.sum()) == (steps, 5)


def test_a_policy_that_never_fires_stops_at_the_step_cap():
    env = atari("breakout", ReplayMemory(200), fire_on_reset=False, max_episode_steps=60)
    assert play_a_game(env, np.array([0]))[0] == 60
    last = env.memory.transitions(-1)
    assert last.truncated[0] and last.discount[0] > 0


def test_scores_are_raw_and_stored_rewards_clipped():
    env = atari("ALE/SpaceInvaders-v5", ReplayMemory(200), max_episode_steps=150)
    score = play_a_game(env, FIRE)[1]
    rewards = env.memory.transitions().reward
    assert set(rewards) == {0, 1} and score >= 5 * rewards.sum()


@pytest.mark.parametrize(
    "name", ["ALE/Pong-v5", "PongNoFrameskip-v4", "ale_py:ALE/Pong-v5", "pong"]
)
def test_frames_are_skipped_once_whatever_the_id(name):
    env = atari(name)
    before = env.reset(seed=0)[1]["episode_frame_number"][0]
    assert env.step(FIRE)[4]["episode_frame_number"][0] - before == 4


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_emulators_stacks_come_back_exactly_and_are_stored_once(mode):
    env = AtariVectorEnv("pong", 2, max_num_frames_per_episode=160, autoreset_mode=mode)
    AtariVectorEnv("pong", 1, autoreset_mode="SameStep" if mode == "NextStep" else "NextStep")
    env, seen = capture(env, ReplayMemory(200, compress=False)), []
    obs, waiting = env.reset(seed=0)[0], np.zeros(2, bool)
    for _ in range(100):
        next_obs, _, _, truncated, info = env.step(np.array([2, 3]))
        for i in np.flatnonzero(~waiting):
            seen.append(
                (
                    obs[i],
                    (info["final_obs"] if truncated[i] and mode == "SameStep" else next_obs)[i],
                )
            )
        obs, waiting = next_obs, truncated & (mode == "NextStep")
    batch = env.memory.transitions()
    np.testing.assert_array_equal(np.stack([batch.obs, batch.next_obs], 1), seen)
    assert env.memory.nbytes < 1.5 * 7056 * len(batch)


def test_an_action_out_of_range_is_refused_before_it_hangs_the_emulator():
    env = atari("pong", ReplayMemory(10))
    env.reset(seed=0)
    with pytest.raises(ValueError, match="outside the action space"):
        env.step(np.array([99]))


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_refuses_life_loss_info(mode):
    env = capture(
        AtariVectorEnv("breakout", 1, life_loss_info=True, autoreset_mode=mode), ReplayMemory(10)
    )
    env.reset(seed=0)
    with pytest.raises(RuntimeError, match="life_loss_info"):
        for _ in range(200):
            env.step(FIRE)


def test_refuses_partial_batches_and_unknown_games():
    with pytest.raises(ValueError, match="batch_size"):
        capture(AtariVectorEnv("pong", 2, batch_size=1), ReplayMemory(10))
    with pytest.raises(ValueError, match="ALE/Breakout-v5"):
        atari("ALE/Brekout-v5")


def served_games(env, reset):
    """Whether the ball appears in each env's next game of no-ops, which `reset` starts."""
    reset()
    still = np.zeros(env.num_envs, int)
    stacks = [env.step(still)[0] for _ in range(5)]
    return (stacks[-1][:, -1] != stacks[-1][:, -2]).any(axis=(1, 2)).tolist()


@pytest.mark.parametrize("sticky_actions", [0.25, 0.6])
def test_every_game_of_breakout_is_served(sticky_actions):
    env = atari("ALE/Breakout-v5", num_envs=2, sticky_actions=sticky_actions, max_episode_steps=5)
    served = served_games(env, partial(env.reset, seed=0))
    for _ in range(6):
        served += served_games(env, env.reset)
        served += served_games(env, partial(env.step, np.zeros(2, int)))  # Autoreset does it.
        # One env is reset by hand, and the other by the step after that.
        env.reset(seed=np.array([-1]), options={"reset_mask": np.array([False, True])})
        served += served_games(env, partial(env.step, np.zeros(2, int)))[:1]
    assert served == [True] * 32


def test_games_are_served_without_a_seed_and_a_lost_life_waits_for_the_agent():
    env = atari("breakout", ReplayMemory(200), max_episode_steps=150)
    assert all(served_games(env, env.reset)[0] for _ in range(8))
    env.memory.clear()
    steps, _, lives = play_a_game(env, np.array([0]))
    assert (steps, set(lives)) == (150, {5, 4})
    assert not env.memory.transitions().action.any()


def test_as_in_release_1_some_games_are_not_served():
    env = atari("breakout", ReplayMemory(9))
    allow_swallowed_fire(env)
    plain = AtariVectorEnv("breakout", 1, repeat_action_probability=0.25)
    games = [
        [served_games(each, partial(each.reset, seed=seed))[0] for seed in [0] + [None] * 11]
        for each in (env, plain)
    ]
    assert games[0] == games[1] and set(games[0]) == {True, False}


def test_after_a_seeded_reset_the_games_follow_from_the_seed_and_the_actions():
    env = atari("breakout", num_envs=2, max_episode_steps=3, sticky_actions=0.5)
    second = {"reset_mask": np.array([False, True])}
    env.reset(seed=0)

    def games_of_the_second_env(actions_of_the_first):
        seen = [env.reset(seed=np.array([7]), options=second)[0][1]]
        for action in actions_of_the_first:
            obs, _, _, truncated, _ = env.step(np.array([action, 2]))
            seen.append(obs[1])
            if truncated[1]:
                seen.append(env.reset(seed=np.array([-1]), options=second)[0][1])
        return np.array(seen)

    assert np.array_equal(games_of_the_second_env([0] * 13), games_of_the_second_env([3] * 13))


@pytest.mark.skipif(sys.platform != "linux", reason="reads a generator as libstdc++ writes it")
def test_the_dice_follow_a_game_whose_reset_takes_frames():
    emulator = ALEInterface()
    emulator.setInt("random_seed", 5)
    emulator.loadROM(roms.get_rom_path("air_raid"))
    dice = None
    for frames in (3, 700, 0):
        emulator.reset_game()
        began_at = emulator.getFrameNumber() - emulator.getEpisodeFrameNumber()
        dice = dice.at_next_game(began_at) if dice else Dice.seeded(5, began_at)
        _, words, position, *_ = dice.generator.get_state()
        twister = " ".join(map(str, [*words, position]))
        assert twister.encode() in emulator.cloneState(include_rng=True).serialize()
        for _ in range(frames):
            emulator.act(Action.FIRE)
    assert dice.unrolled_frames == 8
