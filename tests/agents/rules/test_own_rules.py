import dataclasses

import numpy as np
import pytest
import torch
from envs import Drift, Masked
from gymnasium import spaces
from helpers import filled, weights
from pieces import Cautious, Constant, Stateful

from relive.agents import DQN, Rule
from relive.configs import AgentConfig, Config
from relive.memory import ReplayMemory
from relive.wrappers import capture

BOX, THREE = spaces.Box(-1, 1, (2,)), spaces.Discrete(3)


class Returning(Rule):
    def __init__(self, function):
        self.function = function

    def loss(self, online, target, batch):
        return self.function(online, target, batch)


@pytest.fixture
def batch():
    batch = filled(Drift(BOX, 9), 40).sample(8)
    batch.weight[:] = np.linspace(0.1, 1, 8)
    return batch


@pytest.mark.parametrize("settings", [{}, {"noisy": True, "dueling": True}])
def test_a_rule_that_repeats_the_built_in_one_learns_the_same(batch, settings):
    config = AgentConfig(loss="squared", **settings)
    ours, theirs = (DQN(BOX, THREE, config, seed=0, rule=rule) for rule in (None, Cautious(0)))
    for _ in range(3):
        torch.testing.assert_close(theirs.learn(batch), ours.learn(batch))
    torch.testing.assert_close(weights(theirs), weights(ours))


@pytest.mark.parametrize("distribution", ["none", "categorical", "quantile"])
def test_a_rule_sees_q_values_whatever_the_head(batch, distribution):
    config = AgentConfig(distribution=distribution, atoms=5, learning_rate=0.02, hidden=(8,))
    agent = DQN(BOX, THREE, config, seed=0, rule=Constant(3))
    for _ in range(300):
        agent.learn(batch)
    np.testing.assert_allclose(agent.values(batch.obs), 3, atol=0.3)


def test_the_batch_counts_actions_from_zero_and_has_masks_and_extras():
    seen = []

    def look(online, target, batch):
        seen.append((batch, target(batch.obs)))
        return online(batch.obs).sum(1), batch.reward

    env = capture(Masked(), memory := ReplayMemory(9), state_keys=["action_mask"])
    legal = env.reset(seed=0)[1]["action_mask"].argmax()
    next_mask = env.step(legal)[4]["action_mask"]
    given = memory.transitions()
    given.action[:] += 10
    DQN(env.observation_space, spaces.Discrete(6, start=10), rule=Returning(look)).learn(given)
    batch, target_values = seen[0]
    assert batch.action.tolist() == [legal] and not target_values.requires_grad
    assert batch.next_legal.tolist() == [next_mask.astype(bool).tolist()]
    assert batch.extras["action_mask"][0, legal] and batch.terminated.tolist() == [False]


def test_a_rules_parameters_are_trained(batch):
    agent = DQN(BOX, THREE, seed=0, rule=Stateful())
    agent.learn(batch)
    assert agent.rule.log_scale.abs().item() == pytest.approx(1e-3, rel=0.01)  # Adam's first step.


def test_a_rule_may_be_a_dataclass_or_call_its_base(batch):
    @dataclasses.dataclass
    class Data(Cautious):
        penalty: float = 0.5

    class Polite(Cautious):
        def __init__(self):
            Rule.__init__(self)
            self.penalty = 0.5

    errors = [DQN(BOX, THREE, seed=0, rule=rule).learn(batch) for rule in (Data(), Polite())]
    torch.testing.assert_close(*errors)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda online, _, b: online(b.obs).sum(1), "two tensors"),
        (lambda online, _, b: (online(b.obs).mean(), b.reward), r"shape \(8,\)"),
        (lambda online, _, b: (online(b.obs)[:, :1], b.reward), r"shapes \(8, 1\)"),
        (lambda _, target, b: (target(b.obs).sum(1), b.reward), "no gradient"),
        (lambda online, _, b: online.atoms, "categorical"),
    ],
)
def test_a_wrong_result_is_named(batch, function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DQN(BOX, THREE, rule=Returning(function)).learn(batch)


def test_a_rule_that_would_be_ignored_is_refused():
    with pytest.raises(TypeError, match="instance"):
        DQN(BOX, THREE, rule=Cautious)
    with pytest.raises(ValueError, match="names a rule"):
        DQN(BOX, THREE, Config(rule="pieces:Cautious"))


def test_its_model_acts_without_the_rule_and_needs_it_to_learn(batch):
    agent = DQN(BOX, THREE, seed=0, rule=Stateful())
    agent.learn(batch)
    agent.save("agent.safetensors")
    loaded = DQN.load("agent.safetensors")
    np.testing.assert_array_equal(loaded.values(batch.obs), agent.values(batch.obs))
    with pytest.raises(ValueError, match="trained with your own rule"):
        loaded.learn(batch)
    loaded = DQN.load("agent.safetensors", rule=Stateful())
    loaded.learn(batch)
    assert loaded.rule.calls == 1
