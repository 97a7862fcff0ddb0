"""A tiny run, and the means to watch it from outside."""

import functools
import inspect
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from helpers import metrics

from relive.agents import DQN
from relive.training import train

# Plain DQN for a few steps, with no evaluation, so that each test turns on only what it is about.
TINY = {
    "steps": 40,
    "num_envs": 1,
    "n_step": 1,
    "learning_starts": 10,
    "batch_size": 4,
    "update_every": 4,
    "hidden": [],
    "double": False,
    "dueling": False,
    "layer_norm": False,
    "scaling": False,
    "epsilon_hold": 1,
    "updates_per_burst": 1,
    "learning_rate_steps": 0,
    "automatic": [],
    "score": "last",
    "validate_every": 0,
    "eval_episodes": 0,
    "device": "cpu",
}
GREEDY = {"random_warmup": False, "epsilon_start": 0, "epsilon_end": 0}


class Corridor(gym.Env):
    """Shows the step's number and a random number. A step pays `pay`, plus `bonus` for action 1."""

    def __init__(self, length=5, pay=1.0, bonus=0.0):
        self.length = length
        self.pay = pay
        self.bonus = bonus
        self.observation_space = spaces.Box(0, 100, (2,))
        self.action_space = spaces.Discrete(2)

    def observe(self):
        return np.float32([self.position, self.np_random.random()])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return self.observe(), {}

    def step(self, action):
        self.position += 1
        reward = self.pay + self.bonus * int(action)
        return self.observe(), reward, self.position == self.length, False, {}


def tiny_run(env=Corridor, **settings):
    return train(env, quiet=True, **TINY | settings)


def logged(result, name):
    """Each value of one metric, in order."""
    return [line[name] for line in metrics(result.folder) if name in line]


def logged_at(result, name):
    """The steps at which one metric was logged."""
    return [line["step"] for line in metrics(result.folder) if name in line]


def set_values(network, values):
    """Make a network with no hidden layer give these outputs, whatever it sees."""
    state = network.state_dict()
    state["advantage.0.weight"] = torch.zeros_like(state["advantage.0.weight"])
    state["advantage.0.bias"] = torch.tensor(values, dtype=torch.float32).flatten()
    network.load_state_dict(state)


class Spy:
    """Records calls of methods, each with the number of steps that the agent had taken by then.

    Steps in evaluation count too, so the number is the run's own only until it first evaluates.
    """

    def __init__(self, monkeypatch):
        self.monkeypatch = monkeypatch
        self.step = 0
        self.acts = self.on(DQN, "act", then=self._count_steps)

    def _count_steps(self, call):
        epsilon = getattr(call.explorer, "epsilon", call.epsilon)
        call.epsilon = epsilon(call.told) if callable(epsilon) else epsilon
        self.step += np.size(call.result)

    def on(self, owner, name, then=None):
        """A list that grows by each call's arguments, `result` and `step`. `then` gets each too."""
        method = getattr(owner, name)
        signature = inspect.signature(method)
        calls = []

        @functools.wraps(method)
        def recorded(*args, **kwargs):
            arguments = signature.bind(*args, **kwargs)
            arguments.apply_defaults()
            call = SimpleNamespace(**arguments.arguments | {"step": self.step})
            call.told = arguments.arguments.get("step")
            call.result = method(*args, **kwargs)
            calls.append(call)
            if then:
                then(call)
            return call.result

        self.monkeypatch.setattr(owner, name, recorded)
        return calls
