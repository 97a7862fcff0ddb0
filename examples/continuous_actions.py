"""The memory holds any action, so it serves SAC or a world model as well as DQN."""

import gymnasium as gym

from relive.memory import ReplayMemory
from relive.wrappers import capture

memory = ReplayMemory(10_000, seed=0)
envs = capture(gym.make_vec("Pendulum-v1", num_envs=4), memory)
envs.reset(seed=0)
envs.action_space.seed(0)
for _ in range(250):
    envs.step(envs.action_space.sample())

batch = memory.sample(64).to("cpu")
sequences = memory.sample_sequences(8, length=20)
print(memory)
print("Actions:", batch.action.shape, batch.action.dtype)
print("Sequences:", sequences.obs.shape, "with", sequences.mask.sum(), "real steps")
