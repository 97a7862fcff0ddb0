"""A small env with an image and a vector in a Dict: move a paddle under a falling ball."""

import gymnasium as gym
import numpy as np

SIZE = 8


class Catch(gym.Env):
    """The ball falls one row a step, and catching it pays 1."""

    def __init__(self):
        image, paddle = gym.spaces.Box(0, 1, (SIZE, SIZE, 1), bool), gym.spaces.Box(-1, 1, (1,))
        self.observation_space = gym.spaces.Dict(image=image, paddle=paddle)
        self.action_space = gym.spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.column, self.paddle = 0, self.np_random.integers(SIZE), SIZE // 2
        return self.observe(), {}

    def step(self, action):
        self.row, self.paddle = self.row + 1, min(max(self.paddle + action, 0), SIZE - 1)
        landed = self.row == SIZE - 1
        return self.observe(), float(landed and self.paddle == self.column), landed, False, {}

    def observe(self):
        image = np.zeros((SIZE, SIZE, 1), bool)
        image[self.row, self.column] = True
        return {"image": image, "paddle": np.float32([2 * self.paddle / SIZE - 1])}
