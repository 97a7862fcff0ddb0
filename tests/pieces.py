"""Rules and callbacks as a user would write them."""

import torch

from relive.agents import Rule
from relive.training import Callback


class Cautious(Rule):
    def __init__(self, penalty=1.0):
        self.penalty = penalty

    def loss(self, online, target, batch):
        q = online(batch.obs)
        chosen = q.gather(1, batch.action[:, None])[:, 0]
        with torch.no_grad():
            goal = batch.reward + batch.discount * target(batch.next_obs).amax(1)
        error = goal - chosen
        return error**2 + self.penalty * (q.logsumexp(1) - chosen), error


class Constant(Rule):
    """Teaches every Q-value to be `value`."""

    def __init__(self, value):
        self.value = value

    def loss(self, online, target, batch):
        error = self.value - online(batch.obs)
        return (error**2).sum(1), error.mean(1)


class Stateful(Cautious):
    """Has a parameter, a counter and random draws, all of which change what is learned."""

    def __init__(self):
        self.log_scale = torch.nn.Parameter(torch.zeros(()))
        self.calls = 0

    def loss(self, online, target, batch):
        self.calls += 1
        self.penalty = torch.rand(()) / self.calls
        losses, errors = super().loss(online, target, batch)
        return losses / self.log_scale.exp() + self.log_scale, errors

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class CountEpisodes(Callback):
    def __init__(self, start=0):
        self.count = start

    def on_episode(self, run, episode):
        self.count += 1
        run.log({"count": self.count})

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class At(Callback):
    """Calls `action(run)` at one step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, run):
        if run.step == self.step:
            self.action(run)


def interrupt(run):
    raise KeyboardInterrupt
