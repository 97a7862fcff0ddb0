import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from envs import Bandit, Count, Faulty
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeAwareObservation, TransformObservation
from gymnasium.wrappers.vector import DictInfoToList
from helpers import filled, play, rows
from naive import as_bytes

from relive.memory import ReplayMemory
from relive.wrappers import capture

NEXT, SAME, OFF = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED


def test_the_last_row_of_an_episode_keeps_its_final_observation():
    assert rows(filled(Count(3, "trunc"), 6))[2:4] == [(102, 3, 103, 0.5), (200, 1, 201, 0.5)]


@pytest.mark.parametrize(("end", "discount"), [("trunc", 0.5), ("term", 0), ("both", 0)])
def test_only_termination_stops_the_bootstrap(end, discount):
    assert rows(filled(Count(3, end), 3))[-1][3] == discount


@pytest.mark.parametrize("vector", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize(("mode", "count"), [(NEXT, 17), (SAME, 24), (OFF, 24)])
def test_each_autoreset_mode_stores_only_real_steps(vector, mode, count):
    env = vector([partial(Count, 2), partial(Count, 3, "trunc")], autoreset_mode=mode)
    stored = rows(filled(env, 12, by_hand=mode == OFF))
    assert len(stored) == count
    assert all(next_obs == obs + 1 for obs, _, next_obs, _ in stored)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_episode_statistics_above_capture_are_untouched(mode):
    env = capture(SyncVectorEnv([partial(Count, 3)], autoreset_mode=mode), ReplayMemory(50))
    env, logged = gym.wrappers.vector.RecordEpisodeStatistics(env), []
    env.reset()
    for _ in range(12):
        *_, terminated, _, info = env.step(np.zeros(1, int))
        if terminated[0]:
            logged.append((info["episode"]["l"][0], info["episode"]["r"][0]))
            if mode == OFF:
                env.reset(options={"reset_mask": terminated})
    assert set(logged) == {(3, 6)}


@pytest.mark.parametrize("shape", [(), (1,), (1, 4), (5, 5, 3)])
@pytest.mark.parametrize(("padding", "first"), [("reset", [100] * 3), ("zero", [0, 0, 100])])
def test_first_stack(shape, padding, first):
    memory = filled(Count(9, shape=shape, as_dict=True), 4, frame_stack=3, padding=padding)
    obs = memory.transitions().obs["a"]
    assert obs.shape == (4, 3, *shape)
    assert obs.reshape(4, 3, -1)[[0, 3], :, -1].tolist() == [first, [101, 102, 103]]


def test_episodes_shorter_than_the_stack():
    assert rows(filled(Count(1, "trunc"), 2, frame_stack=3)) == [
        ([100, 100, 100], 1, [100, 100, 101], 0.5),
        ([200, 200, 200], 1, [200, 200, 201], 0.5),
    ]


def test_zero_padding_stays_inside_the_space():
    space = spaces.Dict(a=spaces.Box(1, 5, (1,)), b=spaces.Discrete(3, start=5))
    env = capture(
        Bandit(spaces.Discrete(2), 0, space), ReplayMemory(5), frame_stack=2, padding="zero"
    )
    obs, _ = env.reset(seed=0)
    assert (obs["a"][0, 0], obs["b"][0]) == (1, 5)


@pytest.mark.parametrize("depth", [None, 3])
def test_passes_check_env_and_never_copies_the_memory(depth, monkeypatch):
    monkeypatch.setattr(ReplayMemory, "__reduce__", lambda self: pytest.fail("copied"))
    memory = ReplayMemory(100)
    env = capture(gym.make("CartPole-v1"), memory, frame_stack=depth)
    with pytest.warns(UserWarning):  # That the env is wrapped.
        check_env(env, skip_render_check=True)
    assert gym.wrappers.RecordEpisodeStatistics(env).spec.to_json()
    twin, before = copy.deepcopy(env), len(memory)
    twin.reset()
    twin.step(0)
    assert twin.memory is memory and len(memory) == before + 1


def test_changing_a_returned_or_reused_array_changes_no_row():
    memory, seen = ReplayMemory(10), []
    env = capture(Faulty("reuse"), memory)
    obs, _ = env.reset(seed=0)
    for _ in range(3):
        seen.append(obs.copy())
        obs = env.step(0)[0]
    np.testing.assert_array_equal(memory.transitions().obs, seen)


def test_an_observation_of_another_float_dtype_is_rounded_for_the_agent_too():
    wide = gym.wrappers.TransformObservation(Faulty(), lambda x: x / np.float64(3), None)
    env = capture(wide, ReplayMemory(10))
    obs, _ = env.reset(seed=0)
    env.step(0)
    assert env.memory.transitions().obs[0].tobytes() == obs.tobytes()


def test_a_hook_changes_only_what_is_stored_and_before_the_n_step_sum():
    class Pays(Count):
        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, [0, 7, -3, 20][self.k - 1], *rest

    memory = ReplayMemory(10, n_step=2, gamma=0.5)
    env = capture(Pays(4), memory, hook=lambda step: step._replace(reward=np.sign(step.reward)))
    env.reset()
    assert sum(env.step(0)[1] for _ in range(4)) == 24
    assert memory.transitions(n_step=1).reward.tolist() == [0, 1, -1, 1]
    assert memory.transitions().reward.tolist() == [0.5, 0.5, -0.5, 1]


def test_native_cartpole_which_ignores_the_reset_mask():
    env = capture(gym.make_vec("CartPole-v1", 2), ReplayMemory(50), frame_stack=2)
    env.reset(seed=0)
    play(env, 2, by_hand=False)
    obs, _ = env.reset(options={"reset_mask": np.array([True, False])})
    np.testing.assert_array_equal(obs[:, 0], obs[:, 1])
    play(env, 1, by_hand=False)
    np.testing.assert_array_equal(env.memory.transitions(-2).obs, obs)


def test_a_dummy_step_is_skipped_even_when_it_pays():
    env = gym.wrappers.vector.TransformReward(SyncVectorEnv([partial(Count, 2)]), lambda r: r + 1)
    assert [row[1] for row in rows(filled(env, 6, by_hand=False))] == [2, 3, 2, 3]


@pytest.mark.parametrize(
    "make", [partial(Count, 1), lambda: SyncVectorEnv([partial(Count, 1)], autoreset_mode=OFF)]
)
def test_a_step_needs_an_episode(make):
    env = capture(make(), ReplayMemory(10))
    with pytest.raises(gym.error.ResetNeeded, match="reset"):
        play(env, 1)
    env.reset()
    with pytest.raises(gym.error.ResetNeeded, match="reset"):
        play(env, 2, by_hand=False)
    assert len(env.memory) == 1


@pytest.mark.parametrize("action", [2, -1, 0.5, [0, 1], "left", np.nan])
def test_a_bad_action_never_reaches_the_env(action):
    single = capture(Count(5), ReplayMemory(10))
    vector = capture(SyncVectorEnv([partial(Count, 5)]), single.memory)
    for env, bad in ((single, action), (vector, [action])):
        env.reset()
        with pytest.raises((ValueError, TypeError), match="action"):
            env.step(bad)
        play(env, 1)
    assert [row[0] for row in rows(single.memory)] == [100, 100]


def test_no_window_jumps_over_a_refused_step():
    rewards, constant = (
        iter([1, np.nan, 1]),
        gym.wrappers.TransformObservation(Count(9), np.zeros_like, None),
    )
    env = capture(
        gym.wrappers.TransformReward(constant, lambda _: next(rewards)), ReplayMemory(9, n_step=3)
    )
    env.reset()
    env.step(0)
    with pytest.raises(ValueError, match="finite"):
        env.step(0)
    env.step(0)
    assert env.memory.transitions().reward.tolist() == [1, 1]


def test_refuses_to_fill_a_workers_copy():
    memory = ReplayMemory(10)
    env = AsyncVectorEnv([lambda: capture(Count(3), memory)])
    with pytest.raises(RuntimeError, match="Wrap the vector env"), pytest.warns(UserWarning):
        env.reset()
    env.close(terminate=True)


def test_refuses_a_reset_that_an_unshared_async_env_would_repeat():
    env = capture(AsyncVectorEnv([partial(Count, 1)], shared_memory=False), ReplayMemory(10))
    env.reset()
    with pytest.raises(RuntimeError, match="shared_memory=False"):
        play(env, 1)
    env.close()


def test_refuses_a_final_observation_that_was_overwritten():
    with pytest.raises(RuntimeError, match="reuses its observation array"):
        filled(SyncVectorEnv([partial(Faulty, "reuse")], autoreset_mode=SAME), 30, by_hand=False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"frame_stack": 0}, "at least 1"),
        ({"frame_stack": 10**6}, "at most 256"),
        ({"padding": "edge"}, "'reset' or 'zero'"),
        ({"memory": []}, "needs a ReplayMemory"),
        ({"env": "CartPole-v1"}, "gymnasium.make"),
        ({"env": Bandit(spaces.Discrete(2), 0, spaces.Text(5))}, "no fixed shape"),
        ({"memory": ReplayMemory(5, frame_stack=2), "frame_stack": 3}, "only one"),
        ({"info_keys": ["lives"]}, "info has no 'lives'"),
        ({"hook": lambda step: 1.0}, "must return a Step"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        env = capture(**{"env": Count(3), "memory": ReplayMemory(5)} | arguments)
        env.reset()
        env.step(0)


def test_looking_for_a_reused_array_leaves_a_sound_live_env_alone():
    goal, space = (
        np.ones(2, np.float32),
        spaces.Dict(k=Count(2).observation_space, goal=spaces.Box(0, 1, (2,))),
    )
    env = gym.wrappers.TransformObservation(Count(2), lambda k: {"k": k, "goal": goal}, space)
    batch = filled(
        SyncVectorEnv([lambda: env], autoreset_mode=SAME), 4, by_hand=False
    ).transitions()
    assert batch.next_obs["k"].tolist() == [101, 102, 201, 202]


@pytest.mark.parametrize("here", [{"padding": "zero"}, {"frame_stack": 3}])
def test_zero_padding_asked_of_the_wrapper_or_of_the_memory(here):
    memory = ReplayMemory(9, frame_stack=3, padding="reset" if "padding" in here else "zero")
    assert capture(Count(3), memory, **here).reset()[0].tolist() == [0, 0, 100]


def test_a_hook_may_give_one_value_for_all_envs_and_an_empty_mask_resets_none():
    env = SyncVectorEnv([partial(Count, 1), partial(Count, 9)])
    env = capture(env, ReplayMemory(9), hook=lambda step: step._replace(reward=7))
    env.reset()
    env.reset(options={"reset_mask": np.zeros(2, bool)})
    play(env, 2, by_hand=False)
    assert [row[:2] for row in rows(env.memory)] == [(100, 7), (100, 7), (101, 7)]


def test_a_deep_stack_is_cut_into_frames_even_if_its_first_step_stands_still():
    env = gym.wrappers.TransformObservation(Count(9, shape=(8, 8)), np.zeros_like, None)
    assert filled(env, 2, frame_stack=32).store.layout.frames == 32


@pytest.mark.parametrize(("mode", "options"), [(SAME, {}), (NEXT, {"info_keys": ["k"]})])
def test_refuses_a_list_of_infos_that_it_would_have_to_read(mode, options):
    env = DictInfoToList(SyncVectorEnv([partial(Count, 2)], autoreset_mode=mode))
    with pytest.raises(TypeError, match=r"DictInfoToList\(capture"):
        capture(env, ReplayMemory(9), **options).reset()


def test_a_hook_gets_a_list_of_infos_also_after_a_masked_reset():
    def pays_previous_k(step):
        return step._replace(reward=[info["k"] for info in step.previous_info])

    env = SyncVectorEnv([partial(Count, 2), partial(Count, 9)], autoreset_mode=OFF)
    env = capture(DictInfoToList(env), ReplayMemory(9), hook=pays_previous_k)
    env.reset()
    play(env, 3)
    assert env.memory.transitions().reward.tolist() == [0, 0, 1, 1, 0, 2]


# Gymnasium's own "zero" padding of this space is -1.
AROUND_ZERO = gym.envs.registration.EnvSpec(
    "AroundZero-v0",
    lambda: TransformObservation(Count(9), np.sign, spaces.Discrete(3, start=-1)),
    disable_env_checker=True,
)


def first_observations(env):
    seen = [env.reset(seed=0)[0]]
    env.action_space.seed(0)
    return [as_bytes(obs) for obs in seen + [env.step(env.action_space.sample())[0] for _ in "ab"]]


@pytest.mark.parametrize("padding", ["reset", "zero"])
@pytest.mark.parametrize(
    ("make", "remake"),
    [
        (partial(gym.make, "CartPole-v1"), gym.make),
        (partial(gym.make, "Blackjack-v1", natural=True), gym.make),
        (partial(gym.make, AROUND_ZERO), gym.make),
        (partial(gym.make_vec, "CartPole-v1", 2, "sync"), gym.make_vec),
        (partial(gym.make_vec, "Acrobot-v1", 2, wrappers=[TimeAwareObservation]), gym.make_vec),
    ],
)
def test_the_spec_makes_an_env_that_shows_the_same_stacks(make, remake, padding):
    env = capture(make(), ReplayMemory(9), frame_stack=3, padding=padding)
    assert first_observations(remake(env.spec)) == first_observations(env)


def test_the_spec_of_stacks_over_autoreset_is_refused_by_name():
    env = capture(gym.wrappers.Autoreset(gym.make("CartPole-v1")), ReplayMemory(9), frame_stack=2)
    with pytest.raises(ValueError, match="over Autoreset"):
        gym.make(env.spec)
