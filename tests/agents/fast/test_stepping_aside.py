"""Whatever is done to an agent, a fast path gives what plain torch gives."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from envs import Drift
from gymnasium import spaces
from helpers import filled
from torch import nn

from relive.agents import DQN, devices, optimizers
from relive.agents.fast import cuda
from relive.agents.networks.layers import Dense
from relive.agents.rules import mean
from relive.configs import AgentConfig

THREE = spaces.Discrete(3)
SPACES = {
    "vector": spaces.Box(-1, 1, (3,)),
    "grid": spaces.Box(0, 1, (6, 6, 2), bool),
    "pixels": spaces.Box(0, 255, (2, 36, 36), np.uint8),
}
SETTINGS = {"hidden": (8, 8), "optimizer_eps": 1e-3, "learning_rate": 0.01}


def first_layer(network):
    return next(m for m in network.modules() if isinstance(m, Dense | nn.Conv2d))


def head(network):
    return network.advantage[-1]


def set_data(layer, values):
    layer.weight.data = values


def new_class(agent, patch):
    layer = first_layer(agent.online)

    class Halved(type(layer)):
        def forward(self, *arguments):
            return super().forward(*arguments) / 2

    layer.__class__ = Halved


def agent_subclass(agent, patch):
    class Twice(DQN):
        def _update(self, *arguments):
            super()._update(*arguments)
            return super()._update(*arguments)

    agent.__class__ = Twice


def perturb_and_put_back(agent, patch):
    saved = head(agent.online).weight.data
    set_data(head(agent.online), saved * 0)
    agent.values(agent.observation_space.sample())
    set_data(head(agent.online), saved)


def replace_head(agent, patch):
    for network in (agent.online, agent.target):
        torch.manual_seed(0)
        network.advantage[-1] = Dense(8, 3, agent.config, biases=3)


def swap_networks(agent, patch):
    online, target = agent.online, agent.target
    agent.online, agent.target = target.requires_grad_(), online.requires_grad_(False)


def halved(function):
    return lambda *arguments, **options: function(*arguments, **options) / 2


CHANGES = {
    "forward hook": lambda a, _: first_layer(a.online).register_forward_hook(lambda m, x, y: y / 2),
    "hook on the head": lambda a, _: head(a.online).register_forward_hook(lambda m, x, y: y + 1),
    "pre-hook": lambda a, _: first_layer(a.online).register_forward_pre_hook(lambda m, x: x[0] / 2),
    "hook on the target": lambda a, _: a.target.register_forward_hook(lambda m, x, y: y + 1),
    "gradient hook": lambda a, _: first_layer(a.online).weight.register_hook(lambda g: -g),
    "global hook": lambda a, _: nn.modules.module.register_module_forward_hook(
        lambda m, x, y: y / 2
    ),
    "layer's class": new_class,
    "layer's forward": lambda a, _: setattr(
        first_layer(a.online), "forward", halved(first_layer(a.online).forward)
    ),
    "Dense.forward": lambda a, patch: patch.setattr(Dense, "forward", halved(Dense.forward)),
    "Conv2d.forward": lambda a, patch: patch.setattr(
        nn.Conv2d, "forward", halved(nn.Conv2d.forward)
    ),
    "the loss": lambda a, patch: patch.setattr(mean, "huber_loss", halved(mean.huber_loss)),
    "the optimizer": lambda a, patch: patch.setattr(optimizers, "adam", lambda *_, **__: None),
    "agent's class": agent_subclass,
    "rule's setting": lambda a, _: setattr(a.rule, "threshold", 0.01),
    "learning rate": lambda a, _: setattr(a, "learning_rate", 0.05),
    "target is online": lambda a, _: setattr(a, "target", a.online),
    "target is a copy": lambda a, _: setattr(a, "target", copy.deepcopy(a.online)),
    "tied weights": lambda a, _: set_data(head(a.target), head(a.online).weight.data),
    "swapped networks": swap_networks,
    "reset head": lambda a, _: set_data(head(a.online), torch.full((3, 8), 0.1)),
    "transposed": lambda a, _: set_data(a.online.advantage[0], a.online.advantage[0].weight.data.T),
    "reset first layer": lambda a, _: set_data(
        first_layer(a.online), torch.full(first_layer(a.online).weight.shape, 0.01)
    ),
    "put back": perturb_and_put_back,
    "new parameter": lambda a, _: setattr(head(a.online), "bias", nn.Parameter(torch.ones(3))),
    "new head": replace_head,
    "frozen": lambda a, _: first_layer(a.online).requires_grad_(False),
    "shared memory": lambda a, _: a.online.share_memory(),
}


def history(space, fused, change, monkeypatch):
    """What an agent shows before a change, after it, and after any hook is taken off again."""
    extra = {"convolutions": [(16, 4, 4)]} if space == "pixels" else {}
    agent = DQN(SPACES[space], THREE, AgentConfig(fused=fused, **SETTINGS, **extra), seed=0)
    batch = filled(Drift(SPACES[space], 9), 12).sample(8)
    shown = []

    def go_on():
        for _ in range(2):
            shown.extend([agent.learn(batch), torch.tensor(agent.values(batch.obs))])
        agent.update_target()

    go_on()
    with monkeypatch.context() as patch:
        handle = change(agent, patch)
        try:
            go_on()
        finally:
            getattr(handle, "remove", lambda: None)()
    agent.online.requires_grad_()
    go_on()
    return shown, dict(agent.online.state_dict())


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_in_mid_training_works_as_in_plain_torch(space, name, monkeypatch):
    fast, plain = (history(space, fused, CHANGES[name], monkeypatch) for fused in (True, False))
    torch.testing.assert_close(fast, plain, atol=2e-4, rtol=0)


@pytest.mark.parametrize("fused", [True, False])
def test_a_layer_moves_exactly_while_it_is_not_frozen(fused):
    agent = DQN(SPACES["vector"], THREE, AgentConfig(fused=fused), seed=0)
    batch, layer = filled(Drift(SPACES["vector"], 9), 12).sample(8), first_layer(agent.online)
    for is_free in (False, True, False, True):
        before = layer.requires_grad_(is_free).weight.clone()
        agent.learn(batch)
        assert torch.equal(layer.weight, before) != is_free


def test_a_layer_of_your_own_that_was_frozen_at_first_can_be_unfrozen():
    encoder = nn.Linear(3, 4).requires_grad_(False)
    agent, before = DQN(SPACES["vector"], THREE, seed=0, network=encoder), encoder.weight.clone()
    encoder = agent.online.encoder.module.requires_grad_()
    agent.learn(filled(Drift(SPACES["vector"], 9), 12).sample(8))
    assert not torch.equal(encoder.weight, before)


def test_a_parameter_of_one_element_may_be_replaced_by_an_equal_one():
    agent = DQN(SPACES["vector"], THREE, AgentConfig(hidden=(1,)), seed=0)
    obs, layer = np.ones(3, np.float32), first_layer(agent.online)
    agent.values(obs)
    layer.bias = nn.Parameter(layer.bias.detach().clone())
    agent.values(obs)
    layer.bias.data += 5
    np.testing.assert_allclose(agent.values(obs), agent.online(torch.ones(1, 3))[0].detach(), 1e-5)


def test_after_a_reset_the_model_that_is_saved_is_the_one_that_was_trained():
    agent = DQN(SPACES["vector"], THREE, seed=0)
    batch = filled(Drift(SPACES["vector"], 9), 12).sample(8)
    set_data(head(agent.online), torch.zeros(3, 128))
    agent.learn(batch)
    agent.save("agent.safetensors")
    assert head(agent.online).weight.any() and "compiled update" in agent.learning_path
    np.testing.assert_array_equal(
        DQN.load("agent.safetensors").values(batch.obs), agent.values(batch.obs)
    )


@pytest.mark.skipif(not devices.OPENMP, reason="this torch has no GNU-style OpenMP")
@pytest.mark.parametrize(("space", "layer"), [("vector", "trunk.0"), ("pixels", "layers.0")])
def test_the_path_says_why_it_steps_aside_and_comes_back(space, layer):
    agent = DQN(SPACES[space], THREE, seed=0)
    with first_layer(agent.online).register_forward_hook(lambda *_: None):
        assert agent.learning_path.endswith(f"{layer} has a hook")
    assert "compiled" in agent.learning_path


EDITS = {
    "rules/mean.py": ("batch.reward + batch.discount", "2 * batch.reward + batch.discount"),
    "rules/bootstrap.py": ("greedy(next_values,", "greedy(-next_values,"),
    "networks/layers.py": ("y.relu_() if", "y.tanh() if"),
    "optimizers.py": ("beta1=0.9", "beta1=0.5"),
}
LEARNING = """
import gymnasium as gym, numpy as np, torch
from relive.agents import DQN
from relive.configs import AgentConfig
from relive.memory import ReplayMemory
memory, rows = ReplayMemory(99, seed=0), np.random.default_rng(0).normal(size=(3, 40, 3))
memory.add_batch(rows[0], np.arange(40) % 3, rows[1, :, 0], rows[2], rows="parallel")
spaces = gym.spaces.Box(-9, 9, (3,)), gym.spaces.Discrete(3)
agents = [DQN(*spaces, AgentConfig(hidden=[8], fused=fused), seed=0) for fused in (True, False)]
for batch in [memory.sample(8) for _ in range(9)]:
    for agent in agents:
        agent.learn(batch)
np.testing.assert_allclose(*(agent.values(rows[0]) for agent in agents), atol=1e-5)
print(agents[0].learning_path)
"""
# Runs the program once for each edit, which is made to the source as it is imported anew.
EDITING = """
import importlib.machinery, sys, relive
loader = importlib.machinery.SourceFileLoader
for file, (old, new) in {edits}.items():
    def get_code(self, name):
        source = self.get_source(name)
        assert old in source or not self.path.endswith(file)
        source = source.replace(old, new) if self.path.endswith(file) else source
        return compile(source, self.path, "exec")
    loader.get_code = lambda self, name, usual=vars(loader.__mro__[2])["get_code"]: (
        get_code if name.startswith("relive.agents") else usual
    )(self, name)
    for name in [n for n in sys.modules if n.startswith("relive.agents") and "kernels" not in n]:
        del sys.modules[name]
    exec({program!r}, {{}})
"""


def test_an_edit_to_the_source_is_what_runs_and_a_comment_changes_nothing():
    edits = {"rules/q_function.py": ("import copy", "import copy  # A comment.")} | EDITS
    program = EDITING.format(edits=edits, program=LEARNING)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert not done.returncode, done.stderr
    paths = [line.split(",")[0] for line in done.stdout.splitlines()]
    assert paths == ["the compiled update"] + ["compiled passes"] * 2 + ["plain torch"] * 2


@pytest.mark.parametrize("name", ["forward hook", "agent's class", "learning rate", "the loss"])
def test_cuda_graphs_step_aside_for_the_same_changes(name, monkeypatch):
    """Only the decision can be tested without a GPU."""
    agent = DQN(SPACES["vector"], THREE, AgentConfig(fused=False))
    path = cuda.GraphPath(agent)
    assert path.describe(agent).startswith("CUDA graphs")
    CHANGES[name](agent, monkeypatch)
    assert path.describe(agent).startswith("plain torch")
