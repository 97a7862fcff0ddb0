"""Your own training loop. `capture` fills the memory, so the loop never calls `add`."""

import gymnasium as gym

from relive.agents import DQN
from relive.memory import ReplayMemory
from relive.wrappers import capture

memory = ReplayMemory(10_000, n_step=5, prioritized=True, seed=0)
env = capture(gym.make("CartPole-v1"), memory)
agent = DQN(env.observation_space, env.action_space, seed=0)

obs, _ = env.reset(seed=0)
returns = [0.0]
for step in range(6_000):
    action = agent.act(obs, epsilon=max(0.05, 1 - step / 2_000))
    obs, reward, terminated, truncated, _ = env.step(action)
    returns[-1] += reward
    if terminated or truncated:
        obs, _ = env.reset()
        returns.append(0.0)
    if step >= 500:
        batch = memory.sample(32)
        memory.update_priorities(batch.key, agent.learn(batch))
    if step % 100 == 0:
        agent.update_target()

print(f"The first episode scored {returns[0]:.0f}, and the best {max(returns):.0f}. {memory}")
