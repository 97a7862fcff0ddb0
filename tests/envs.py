"""Small envs whose right answers are known."""

import os
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Count(gym.Env):
    """Episode e starts at 100e. Step k shows 100e + k and pays k, or `pay` if that is given."""

    def __init__(self, length, end="term", shape=(), pay=None, as_dict=False):
        self.length, self.end, self.shape, self.pay, self.as_dict = length, end, shape, pay, as_dict
        box = spaces.Box(0, 10**6, shape, np.int64)
        self.observation_space = spaces.Dict(a=box, b=box) if as_dict else box
        self.action_space = spaces.Discrete(2)
        self.episode = self.k = 0

    def observe(self):
        value = np.full(self.shape, 100 * self.episode + self.k, np.int64)
        return {"a": value, "b": value + 1} if self.as_dict else value

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.k = self.episode + 1, 0
        return self.observe(), {"k": 0}

    def step(self, action):
        self.k += 1
        over = self.k >= self.length
        flags = over and self.end != "trunc", over and self.end != "term"
        return self.observe(), float(self.pay or self.k), *flags, {"k": self.k}


class Drift(gym.Env):
    """Random observations of any space, which change in a few places a step, or not at all."""

    def __init__(self, space, longest):
        self.observation_space, self.action_space, self.longest = space, spaces.Discrete(3), longest

    def drifted(self, space, old):
        if isinstance(space, spaces.Dict):
            return {key: self.drifted(part, old and old[key]) for key, part in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(self.drifted(part, old and old[i]) for i, part in enumerate(space))
        space.seed(int(self.np_random.integers(2**31)))
        share = 1 if old is None else self.np_random.choice([0, 0.02, 0.02, 0.1, 1])
        new = np.asarray(space.sample())
        return new if share == 1 else np.where(self.np_random.random(new.shape) < share, new, old)

    def info(self):
        return {"state": self.np_random.integers(9, size=2), "note": self.np_random.random()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(1, self.longest + 1)
        self.obs = self.drifted(self.observation_space, None)
        return self.obs, self.info()

    def step(self, action):
        self.left -= 1
        self.obs = self.drifted(self.observation_space, self.obs)
        flags = [(True, False), (False, True), (True, True)][self.np_random.integers(3)]
        reward = float(self.np_random.integers(-4, 5))
        return self.obs, reward, *(flags if self.left == 0 else (False, False)), self.info()


class Bandit(gym.Env):
    """One step, which pays 1 for `best`. It raises at an action that is not allowed."""

    def __init__(self, action_space, best, observation_space=None):
        self.action_space, self.best = action_space, best
        self.observation_space = observation_space or spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        reward = float(np.array_equal(action, self.best))
        return self.observation_space.sample(), reward, True, False, {}


class Masked(gym.Env):
    """Higher actions pay more, half of them are illegal, and an illegal one raises."""

    def __init__(self, where="info", seeded=True):
        self.where, self.seeded, self.action_space = where, seeded, spaces.Discrete(6)
        self.observation_space = spaces.Box(0, 1, (1,))
        if where == "obs":
            parts = {"x": self.observation_space, "action_mask": spaces.MultiBinary(6)}
            self.observation_space = spaces.Dict(parts)

    def observe(self):
        self.mask = self.np_random.permutation(np.int8([1, 1, 1, 0, 0, 0]))
        x = self.np_random.random(1, np.float32)
        if self.where == "obs":
            return {"x": x, "action_mask": self.mask}, {}
        return x, {"action_mask": self.mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed if self.seeded else None)
        self.left = 7
        return self.observe()

    def step(self, action):
        assert self.mask[action], "illegal action"
        self.left -= 1
        obs, info = self.observe()
        return obs, float(action), self.left == 0, False, info


class Faulty(gym.Env):
    """A random walk with one fault, which starts after `after` steps."""

    def __init__(self, fault="", after=0):
        self.fault, self.after, self.steps = fault, after, 0
        self.observation_space, self.action_space = spaces.Box(-50, 50, (2,)), spaces.Discrete(2)
        self.position = np.zeros(2, np.float32)

    def has(self, fault):
        return self.fault == fault and self.steps >= self.after

    def observe(self):
        self.position += self.np_random.uniform(-0.1, 0.1, 2)
        if self.has("reuse"):
            return self.position
        return self.position + np.float32(np.nan if self.has("nan") else 99 * self.has("outside"))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=None if self.has("seed") else seed)
        self.position[:], self.left = 0, 30
        return self.observe(), {}

    def step(self, action):
        self.steps, self.left = self.steps + 1, self.left - 1
        if self.has("raise"):
            raise ZeroDivisionError("the simulator broke")
        reward = np.nan if self.has("reward") else 1.0
        return self.observe(), reward, self.left == 0 and not self.has("endless"), False, {}


class MaskedByMethod(Masked):
    """Gives its legal actions as sb3-contrib asks, and counts the illegal ones that it is given."""

    illegal_actions = 0

    def observe(self):
        return super().observe()[0], {}

    def action_masks(self):
        return self.mask.astype(bool)

    def step(self, action):
        MaskedByMethod.illegal_actions += not self.mask[action]
        self.left -= 1
        obs, info = self.observe()
        return obs, float(action), self.left == 0, False, info


class Provable(gym.Env):
    """Each observation proves where it came from: (episode, step, last action, process).

    An episode lasts 5 to 24 steps, as its number says, and a step pays its own number.
    """

    def __init__(self, pause=0):
        self.pause = pause
        self.observation_space = spaces.Box(0, 2**24, (4,))
        self.action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.k = int(self.np_random.integers(2**24)), 0
        return np.float32([self.episode, 0, 0, os.getpid()]), {}

    def step(self, action):
        time.sleep(self.pause)
        self.k += 1
        obs = np.float32([self.episode, self.k, action, os.getpid()])
        return (
            obs,
            float(self.k),
            self.k == 5 + self.episode % 20,
            False,
            {"sent": 1, "not": lambda: 0},
        )


def assert_provable(memory, most_short=0):
    """Every row is a true step, and every window a true run of them. Returns the rows.

    `most_short` windows may end although the memory holds their next step.
    """
    steps, windows = memory.transitions(n_step=1), memory.transitions(n_step=3)
    episode, k, _, process = steps.obs.T
    assert np.array_equal(steps.next_obs, np.stack([episode, k + 1, steps.action, process], axis=1))
    assert np.array_equal(steps.reward, k + 1)
    assert np.array_equal(steps.terminated, k + 1 == 5 + episode % 20)
    held = {tuple(obs) for obs in steps.obs[:, [0, 1, 3]].tolist()}
    assert len(held) == len(steps)
    short = 0
    for row, obs in enumerate(steps.obs.tolist()):
        window = windows[row]
        rewards = [obs[1] + i + 1 for i in range(3) if (obs[0], obs[1] + i, obs[3]) in held]
        taken = rewards[: int(window.next_obs[1] - obs[1])]
        assert window.next_obs[:2].tolist() == [obs[0], taken[-1]]
        assert np.isclose(window.reward, sum(r * memory.gamma**i for i, r in enumerate(taken)))
        assert np.isclose(window.discount, memory.gamma ** len(taken) * (not window.terminated))
        short += taken != rewards
    assert short <= most_short
    return steps
