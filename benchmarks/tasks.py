"""Small tasks in their own units, on which the untuned default is measured.

A task's mark is 0 for random play and 1 for its reference. That is a published threshold or, for
the envs written here, the best of a family of simple rules.
"""

import functools
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers


def unbounded(size):
    return spaces.Box(-np.inf, np.inf, (size,), np.float32)


class Simulation(gym.Env):
    """Runs for `length` steps. A subclass has `begin`, `advance` and `rule`, and its `levels`."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.begin(self.np_random)
        return np.float32(self.observe()), {}

    def step(self, action):
        self.time += 1
        reward, terminated = self.advance(action, self.np_random)
        return np.float32(self.observe()), float(reward), terminated, self.time >= self.length, {}


class Lottery(Simulation):
    """One action pays 0.5, and the other pays 10 one time in ten."""

    length, observation_space, action_space = 20, unbounded(1), spaces.Discrete(2)

    def begin(self, rng):
        pass

    def observe(self):
        return [self.time / self.length]

    def advance(self, action, rng):
        return 10 * (rng.random() < 0.1) if action else 0.5, self.time == self.length


class Inventory(Simulation):
    """A shop orders crates of 20, which come two days later. Money is in cents."""

    length, observation_space, action_space = 100, unbounded(3), spaces.Discrete(6)
    levels = range(80, 240, 10)

    def begin(self, rng):
        self.stock, self.coming = 80, [40, 40]

    def observe(self):
        return [self.stock, *self.coming]

    def advance(self, action, rng):
        self.stock = min(400, self.stock + self.coming.pop(0))
        self.coming.append(20 * int(action))
        sold = min(self.stock, rng.poisson(rng.gamma(8, 5)))
        self.stock -= sold
        return 1_200 * sold - 700 * self.coming[-1] - 60 * self.stock, False

    def rule(self, obs, level):
        return int(np.clip(round((level - obs.sum()) / 20), 0, 5))


class Maintenance(Simulation):
    """A service costs 900. A breakdown costs 25,000, and grows likelier with the hours run."""

    length, observation_space, action_space = 300, unbounded(2), spaces.Discrete(2)
    levels = range(100, 800, 50)

    def begin(self, rng):
        self.hours = rng.uniform(0, 300)

    def observe(self):
        return [self.hours, 0.002 + 1e-6 * self.hours + 1e-4 * self.np_random.normal()]

    def advance(self, action, rng):
        is_broken = not action and rng.random() < (self.hours / 1_500) ** 3
        self.hours = 0 if action or is_broken else self.hours + 24
        return -900 if action else -25_000 if is_broken else 100, False

    def rule(self, obs, level):
        return int(obs[0] > level)


class Battery(Simulation):
    """It holds 2,000 kWh and trades 500 an hour. Prices are per kWh, and follow the day."""

    length, observation_space, action_space = 168, unbounded(3), spaces.Discrete(3)
    levels = np.arange(0.005, 0.06, 0.005)

    def begin(self, rng):
        self.charge, self.shock = 0, 0.0

    def price(self):
        return 0.12 + 0.05 * np.sin(2 * np.pi * self.time / 24) + self.shock

    def observe(self):
        return [self.charge, self.price(), self.time % 24]

    def advance(self, action, rng):
        bought = np.clip(500 * (action - 1), -self.charge, 2_000 - self.charge)
        self.charge += bought
        self.shock = 0.8 * self.shock + 0.01 * rng.normal()
        return -bought * self.price() - 0.005 * abs(bought), False

    def rule(self, obs, level):
        return 2 if obs[1] < 0.12 - level else 0 if obs[1] > 0.12 + level else 1


class Thermostat(Simulation):
    """A day of a room, by the minute. Temperatures are in kelvin, and costs are tiny."""

    length, observation_space, action_space = 1_440, unbounded(3), spaces.Discrete(2)
    levels = np.arange(292.5, 295, 0.25)

    def begin(self, rng):
        self.room, self.radiator, self.outside = rng.uniform(288, 296), 294.0, rng.uniform(268, 283)

    def observe(self):
        return [self.room, self.radiator, self.outside]

    def advance(self, action, rng):
        flow = 0.02 * (self.radiator - self.room)
        self.radiator += 1.0 * action - 4 * flow
        self.room += flow - 0.006 * (self.room - self.outside)
        self.outside += 0.05 * rng.normal()
        return -1e-4 * abs(self.room - 294) - 5e-5 * action, False

    def rule(self, obs, level):
        return int(obs[0] + 0.2 * (obs[1] - 300) < level)


class Fishery(Simulation):
    """A stock of fish, in tonnes, regrows by a few percent a month, or collapses for good."""

    length, observation_space, action_space = 600, unbounded(1), spaces.Discrete(5)
    levels = range(20_000, 80_000, 5_000)

    def begin(self, rng):
        self.stock = rng.uniform(30_000, 90_000)

    def observe(self):
        return [self.stock]

    def advance(self, action, rng):
        catch = self.stock * 0.02 * action
        growth = 0.06 * (1 - self.stock / 100_000) + 0.02 * rng.normal()
        self.stock += self.stock * growth - catch
        return 1_500 * catch, bool(self.stock < 5_000)

    def rule(self, obs, level):
        return 4 * int(obs[0] > level)


class HouseSale(Simulation):
    """An offer comes each week, waiting costs 1,500, and the 30th offer must be taken."""

    length, observation_space, action_space = 30, unbounded(2), spaces.Discrete(2)
    levels = range(300_000, 360_000, 5_000)

    def begin(self, rng):
        self.offer = rng.normal(300_000, 25_000)

    def observe(self):
        return [self.offer, self.time]

    def advance(self, action, rng):
        if action or self.time == self.length:
            return self.offer, True
        self.begin(rng)
        return -1_500, False

    def rule(self, obs, level):
        return int(obs[0] > level)


class Dials(Simulation):
    """Each of twelve dials has its own right value, which depends on the observation."""

    length, observation_space, action_space = 20, unbounded(3), spaces.Box(-1, 1, (12,))
    levels = (0,)
    weights = np.random.default_rng(0).normal(size=(12, 4)) / 2

    def begin(self, rng):
        self.signal = rng.normal(size=3)

    def observe(self):
        return self.signal

    def advance(self, action, rng):
        error = np.abs(action - self.rule(self.signal, 0)).mean()
        self.begin(rng)
        return -error, False

    def rule(self, obs, level):
        return np.tanh(self.weights @ [*obs, 1])


class DeepSea(gym.Env):
    """Only going right in every row pays, and each step right costs a little (Osband et al. 2020).

    Which action goes right is drawn for each cell, by `layout`.
    """

    def __init__(self, size=20, layout=0):
        self.size = size
        self.right = np.random.default_rng(layout).integers(2, size=(size, size))
        self.observation_space = spaces.Box(0, 1, (size, size), np.float32)
        self.action_space = spaces.Discrete(2)

    def observe(self):
        obs = np.zeros((self.size + 1, self.size), np.float32)
        obs[self.row, self.column] = 1
        return obs[:-1]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row = self.column = 0
        return self.observe(), {}

    def step(self, action):
        goes_right = action == self.right[self.row, self.column]
        reward = goes_right * ((self.column == self.size - 1) - 0.01 / self.size)
        self.column = int(np.clip(self.column + 2 * goes_right - 1, 0, self.size - 1))
        self.row += 1
        return self.observe(), float(reward), self.row == self.size, False, {}


class Scaled(gym.Wrapper):
    """Multiplies the rewards, in a way that no learner can see through."""

    def __init__(self, name, factor):
        super().__init__(gym.make(name))
        self.factor = factor

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, reward * self.factor, *rest


def cartpole_in_other_units():
    def convert(obs):
        return np.float32(obs * np.array([1000, 100, 0.01, 1]) + 500)

    return wrappers.TransformObservation(gym.make("CartPole-v1"), convert, unbounded(4))


def door_key():
    env = gym.make("minigrid:MiniGrid-DoorKey-5x5-v0")
    return wrappers.FilterObservation(env, ["direction", "image"])


class Task(NamedTuple):
    make: object
    random: float | None = None  # None if it is to be measured.
    reference: float | None = None


def known(name, random, reference):
    return Task(lambda: gym.make(name), random, reference)


DISCRETE = {
    "CartPole": known("CartPole-v1", 22, 475),
    "CartPole-units": Task(cartpole_in_other_units, 22, 475),
    "Acrobot": known("Acrobot-v1", -499, -100),
    "Acrobot-x1000": Task(lambda: Scaled("Acrobot-v1", 1e3), -499e3, -100e3),
    "LunarLander": known("LunarLander-v3", -185, 200),
    "LunarLander-x0.001": Task(lambda: Scaled("LunarLander-v3", 1e-3), -0.185, 0.2),
    "MountainCar": known("MountainCar-v0", -200, -110),
    "FrozenLake": known("FrozenLake-v1", 0.014, 0.70),
    "Taxi": known("Taxi-v4", -770, 7.5),
    "DoorKey": Task(door_key, 0.01, 0.95),
    "Lottery": Task(Lottery, 15, 20),
    "Inventory": Task(Inventory),
    "Maintenance": Task(Maintenance),
    "Battery": Task(Battery),
    "Thermostat": Task(Thermostat),
    "Fishery": Task(Fishery),
    "HouseSale": Task(HouseSale),
}
HELD_OUT = ("Thermostat", "Fishery")  # No setting was chosen on these.
CONTINUOUS = {
    "Pendulum": known("Pendulum-v1", -1_230, -160),
    "MountainCarContinuous": known("MountainCarContinuous-v0", -33, 90),
    "LunarLanderContinuous": known("LunarLanderContinuous-v3", -210, 200),
    "Hopper": known("Hopper-v5", 18, 2_000),
    "HalfCheetah": known("HalfCheetah-v5", -280, 5_000),
    "Dials": Task(Dials),
}
TASKS = DISCRETE | CONTINUOUS
FIRST_TEST_SEED = 10**9
_spare_envs = {}


def play(make, act, episodes, first_seed=FIRST_TEST_SEED):
    """Return the mean return of `act`, which takes lists of observations and of infos."""
    envs = _spare_envs.setdefault(make, [])
    envs += [make() for _ in range(episodes - len(envs))]
    envs = envs[:episodes]
    playing = {env: env.reset(seed=first_seed + i) for i, env in enumerate(envs)}
    total = 0.0
    while playing:
        actions = act(*zip(*playing.values(), strict=True))
        for env, action in zip(list(playing), actions, strict=True):
            obs, reward, terminated, truncated, info = env.step(action)
            total += reward
            playing[env] = obs, info
            if terminated or truncated:
                del playing[env]
    return total / episodes


@functools.cache
def ends_of(name, episodes, first_seed):
    """Return the scores whose marks are 0 and 1."""
    make, random, reference = TASKS[name]
    if random is not None:
        return random, reference
    env = make()
    env.action_space.seed(0)

    def by_rule(level, *more):
        return play(make, lambda obs, _: [env.rule(each, level) for each in obs], *more)

    level = max(env.levels, key=lambda level: by_rule(level, 30, 0))
    random = play(
        make, lambda obs, _: [env.action_space.sample() for _ in obs], episodes, first_seed
    )
    return random, by_rule(level, episodes, first_seed)


def mark_of(name, act, episodes=100, first_seed=FIRST_TEST_SEED):
    """Return the score and the mark of `act`."""
    score = play(TASKS[name].make, act, episodes, first_seed)
    random, reference = ends_of(name, episodes, first_seed)
    return score, (score - random) / (reference - random)
