"""Against the real Stable-Baselines3 and Minari."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from envs import Drift, Masked
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from helpers import QUICK, filled, play
from naive import as_bytes
from stable_baselines3.common.logger import configure
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from relive.agents import DQN
from relive.configs import load
from relive.memory import ReplayMemory
from relive.memory.datasets import episodes, load_minari, save_minari
from relive.memory.sb3 import ReliveBuffer
from relive.training import train
from relive.training.errors import RunError
from relive.wrappers import capture

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    ("preset", "rate", "size", "gamma"),
    [
        ("sb3-cartpole", 2.3e-3, 64, 0.99),
        ("sb3-acrobot", 6.3e-4, 128, 0.99),
        ("sb3-mountaincar", 4e-3, 128, 0.98),
        ("sb3-lunarlander", 6.3e-4, 128, 0.99),
    ],
)
def test_the_zoos_presets_make_the_updates_of_stable_baselines3(preset, rate, size, gamma, fused):
    if preset == "sb3-lunarlander":
        pytest.importorskip("Box2D")
    config = load(preset, fused=fused)
    env = gym.make(config.env)
    memory = filled(gym.make(config.env), 300, capacity=300, gamma=config.gamma)
    ours = DQN(env.observation_space, env.action_space, config, seed=0)
    theirs = sb3.DQN(
        "MlpPolicy",
        env,
        rate,
        batch_size=size,
        gamma=gamma,
        policy_kwargs={"net_arch": [256, 256]},
        target_update_interval=1,
        device="cpu",
    )
    theirs.set_logger(configure(None, []))
    for network in (theirs.q_net, theirs.q_net_target):
        for their, our in zip(network.parameters(), ours.online.parameters(), strict=True):
            their.data.copy_(our.data)
    for _ in range(3):
        batch = memory.sample(4 * config.batch_size)
        tensors = batch.to("cpu")
        columns = (
            tensors.obs,
            tensors.action[:, None],
            tensors.next_obs,
            tensors.terminated[:, None].float(),
            tensors.reward[:, None],
        )
        parts = zip(*(column.chunk(4) for column in columns), strict=True)
        theirs.replay_buffer.sample = lambda *_, parts=parts, **__: ReplayBufferSamples(
            *next(parts)
        )
        theirs.train(gradient_steps=4, batch_size=size)
        ours.learn(batch, updates=4)
        theirs._on_step()
        ours.update_target()
    # Adam divides by a gradient's size, so rounding in the few that are nearly zero is magnified.
    ends = [
        torch.nn.utils.parameters_to_vector(n.parameters())
        for n in (ours.target, theirs.q_net_target)
    ]
    assert (ends[0] - ends[1]).abs().quantile(0.999) < 1e-6
    np.testing.assert_allclose(
        ours.values(batch.obs), theirs.q_net(tensors.obs).detach(), atol=1e-4
    )


IMAGE_AND_PLACE = spaces.Dict(
    image=spaces.Box(0, 255, (40, 40, 1), np.uint8), place=spaces.Discrete(4)
)


@pytest.mark.parametrize(
    ("algorithm", "policy", "make"),
    [
        (sb3.DQN, "MlpPolicy", partial(gym.make, "CartPole-v1", max_episode_steps=12)),
        (sb3.DQN, "MlpPolicy", partial(gym.make, "FrozenLake-v1")),
        (sb3.DQN, "MultiInputPolicy", partial(Drift, IMAGE_AND_PLACE, 9)),
        (sb3.SAC, "MlpPolicy", partial(gym.make, "Pendulum-v1", max_episode_steps=12)),
    ],
)
def test_the_adapter_gives_the_samples_of_their_own_buffer(algorithm, policy, make):
    def trained(**options):
        env = sb3.common.env_util.make_vec_env(make, 2)
        return algorithm(
            policy,
            env,
            buffer_size=200,
            batch_size=8,
            learning_starts=60,
            seed=0,
            device="cpu",
            **options,
        ).learn(80)

    def as_rows(samples):
        columns = [
            c
            for part in samples[:5]
            for c in (dict(sorted(part.items())).values() if isinstance(part, dict) else [part])
        ]
        return {
            as_bytes(tuple(column[i].numpy() for column in columns))
            for i in range(len(samples.dones))
        }

    ours, theirs = trained(replay_buffer_class=ReliveBuffer), trained()
    assert ours._n_updates == theirs._n_updates > 0 and ours.replay_buffer.size() == 40
    ours.replay_buffer.memory.forget_last(20)  # The rows from before learning starts are the same.
    theirs.replay_buffer.pos = 30
    assert as_rows(ours.replay_buffer.sample(900)) == as_rows(theirs.replay_buffer.sample(900))
    ours.save("model")
    assert isinstance(algorithm.load("model", device="cpu").replay_buffer, ReliveBuffer)


def test_the_adapter_with_n_steps():
    options = {
        "replay_buffer_class": ReliveBuffer,
        "replay_buffer_kwargs": {"n_steps": 3, "gamma": 0.5},
    }
    model = sb3.DQN(
        "MlpPolicy", "CartPole-v1", buffer_size=99, learning_starts=20, gamma=0.5, seed=0, **options
    ).learn(60)
    samples = model.replay_buffer.sample(200)
    assert (samples.rewards.max(), samples.discounts[samples.dones == 0].min()) == (1.75, 0.125)


def by_episode(memory):
    names = ("obs", "action", "reward", "next_obs", "terminated", "extras", "next_extras")
    whole = episodes(memory, len(memory))
    return [as_bytes(tuple(getattr(steps, name) for name in names)) for (steps,) in whole]


def test_a_minari_round_trip_is_exact():
    keys = {"info_keys": ["note"], "state_keys": ["state"]}
    env = capture(SyncVectorEnv([partial(Drift, IMAGE_AND_PLACE, 6)] * 2), ReplayMemory(30), **keys)
    env.reset(seed=0)
    play(env, 25)
    dataset = save_minari(env.memory, "drift/test-v0", env)
    assert dataset.total_steps == 30
    assert all(e.terminations[-1] or e.truncations[-1] for e in dataset.iterate_episodes())
    assert by_episode(load_minari("drift/test-v0", ReplayMemory(30), **keys)) == by_episode(
        env.memory
    )


def test_preloading_either_kind_of_file():
    import minari

    collector = minari.DataCollector(gym.make("CartPole-v1"))
    env = capture(collector, ReplayMemory(50))
    env.reset(seed=0)
    play(env, 30)
    env.memory.save("demos.relive")
    collector.create_dataset("cartpole/demos-v0")
    for source in (
        "demos.relive",
        "cartpole/demos-v0",
        "minari/cartpole/demos-v0/data/main_data.hdf5",
    ):
        memory = train(**QUICK, preload=source, frame_stack=2).memory
        assert len(memory) == 430
        np.testing.assert_array_equal(
            memory.transitions(0, 30).obs[:, -1], env.memory.transitions().obs
        )
    with pytest.raises(RunError, match="cannot preload.*shape"):
        train("Acrobot-v1", **QUICK, preload="demos.relive")
    with pytest.raises(RunError, match="lacks the env's 'action_mask'"):
        train(Masked, **QUICK, preload="demos.relive")
