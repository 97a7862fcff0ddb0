"""Minari datasets with text in them, and the envs that ours recover."""

from functools import partial

import gymnasium as gym
import minari
import numpy as np
import pytest
from envs import Bandit, Count
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from helpers import play

from relive.memory import ReplayMemory, datasets
from relive.memory.datasets import load_minari, save_minari
from relive.wrappers import capture

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")
BOX = spaces.Box(0, 1, (2,))
TEXT = spaces.Text(5)


def collected(space):
    """A dataset that Minari itself has written, and the first observation of each episode."""
    env = minari.DataCollector(Bandit(spaces.Discrete(2), 0, space))
    seen = []
    for seed in range(3):
        seen.append(env.reset(seed=seed)[0])
        env.step(0)
    return env.create_dataset("bandit/text-v0"), seen


def test_text_is_left_out_at_any_depth():
    space = spaces.Dict(
        x=BOX, mission=TEXT, pair=spaces.Tuple([TEXT, BOX]), notes=spaces.Dict(first=TEXT)
    )
    dataset, seen = collected(space)
    with pytest.warns(UserWarning, match=r"obs\['mission'\]") as caught:
        obs = load_minari(dataset, ReplayMemory(9)).transitions().obs
    assert len(caught) == 1 and "obs['pair'][0]" in str(caught[0].message)
    assert set(obs) == {"x", "pair"}
    np.testing.assert_array_equal(obs["x"], [first["x"] for first in seen])
    np.testing.assert_array_equal(obs["pair"], [[first["pair"][1] for first in seen]])


def test_a_dataset_of_nothing_but_text_is_refused():
    with pytest.raises(ValueError, match="hold no array"):
        load_minari(collected(TEXT)[0], ReplayMemory(9))


def played(env, **options):
    env = capture(env, ReplayMemory(50), **options)
    env.reset(seed=3)
    play(env, 8, by_hand=isinstance(env, gym.Env))
    env.close()
    return env


def doubled(env):
    return gym.wrappers.TransformReward(env, lambda reward: 2 * reward)


short = partial(gym.make, "CartPole-v1", max_episode_steps=5)
timed = partial(
    gym.make_vec, "CartPole-v1", 2, "sync", wrappers=[gym.wrappers.TimeAwareObservation]
)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (short, {}),
        (short, {"frame_stack": 3, "padding": "zero"}),
        (partial(timed, max_episode_steps=5), {"frame_stack": 2}),
        (lambda: gym.wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv([short])), {}),
        (partial(AsyncVectorEnv, [short]), {}),
    ],
)
def test_the_recovered_env_plays_the_first_episode_again(make, options):
    env = played(make(), **options)
    save_minari(env.memory, "cartpole/ours-v0", env)
    dataset = minari.load_dataset("cartpole/ours-v0")
    recovered = dataset.recover_environment()
    assert recovered.observation_space == dataset.observation_space
    obs = [recovered.reset(seed=3)[0]]
    steps = [recovered.step(action) for action in dataset[0].actions]
    np.testing.assert_array_equal(obs + [step[0] for step in steps], dataset[0].observations)
    assert steps[-1][3]


def test_a_native_vector_env_is_recovered_as_one_env_with_its_arguments():
    env = played(gym.make_vec("CartPole-v1", 2, max_episode_steps=5, sutton_barto_reward=True))
    recovered = save_minari(env.memory, "cartpole/native-v0", env).recover_environment()
    recovered.reset(seed=0)
    assert (recovered.step(0)[1], recovered.spec.max_episode_steps) == (0, 5)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (partial(Count, 3), "cannot build"),
        (lambda: doubled(short()), "JSON"),
        (lambda: gym.Wrapper(short()), "Wrapper does not record"),
        (lambda: gym.wrappers.vector.ClipReward(SyncVectorEnv([short]), 0, 0.5), "cannot build"),
    ],
)
def test_an_env_that_cannot_be_described_is_still_saved_with_a_warning(make, cause):
    env = played(make())
    with pytest.warns(UserWarning, match=f"recover_environment.*{cause}"):
        dataset = save_minari(env.memory, "other/ours-v0", env)
    assert (dataset.total_steps, dataset.env_spec) == (len(env.memory), None)


def test_an_interrupted_save_leaves_no_half_dataset(monkeypatch):
    env = played(short())

    def interrupted(number, steps):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(datasets, "_as_episode", interrupted)
        save_minari(env.memory, "cartpole/ours-v0", env)
    assert save_minari(env.memory, "cartpole/ours-v0", env).total_steps == 8
