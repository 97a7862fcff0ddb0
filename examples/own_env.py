"""Kill this at any moment and run it again: it goes on, and ends with the same agent."""

from catch import Catch

from relive.training import train

result = train(
    Catch, out="runs/catch", resume=True, steps=12_000, epsilon_steps=4_000, checkpoint_every=2_000,
    num_envs=4, frame_stack=4, prioritized=True, n_step=3, batch_size=32,
)  # fmt: skip
print(result.memory)
