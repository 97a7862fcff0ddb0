"""What a run may know of an agent's insides. None of it is public."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ..memory import Batch
from ..memory.sequences import STATE
from .devices import on_device
from .dqn import DQN
from .model_file import require_fit
from .networks.encoders import Custom
from .rules import Categorical, Mean, Munchausen, Quantile
from .rules.masking import masked_loss
from .rules.q_function import HandOut
from .rules.unrolled import q_function_for


def describe_path(agent: DQN) -> str:
    """Which code the agent's next update will run on, and why."""
    return agent._path.describe(agent)


def swap_generator(agent: DQN, rng: np.random.Generator) -> np.random.Generator:
    """Let the agent draw from `rng`, and return the generator that it had."""
    old = agent._rng
    agent._rng = rng
    return old


@contextmanager
def generators_restored_on_error(agent: DQN) -> Iterator[None]:
    """So that an update that failed draws the same noise and dropout when it is made again."""
    own = agent._rng.bit_generator.state
    torchs = torch.get_rng_state()
    try:
        yield
    except BaseException:
        agent._rng.bit_generator.state = own
        torch.set_rng_state(torchs)
        raise


@contextmanager
def at_learning_rate(agent: DQN, rate: float | None) -> Iterator[None]:
    """Learn at an earlier rate for a while, if the agent's has moved on since."""
    current = agent.learning_rate
    if rate is None or rate == current:
        yield
        return
    agent.learning_rate = rate
    try:
        yield
    finally:
        agent.learning_rate = current


def is_built_in(agent: DQN) -> bool:
    """Whether the rule and the network are Relive's own, and keep no state."""
    has_own_network = isinstance(agent.online.encoder, Custom)
    is_known = type(agent.rule) in (Mean, Categorical, Quantile, Munchausen)
    return is_known and not (has_own_network or agent.config.recurrent)


@contextmanager
def sharing_target_passes(agent: DQN, hand_out: HandOut) -> Iterator[None]:
    """A user's rule may change the batch or the target network first, so its passes stay put."""
    if is_built_in(agent) and agent.target is not agent.online:
        agent._hand_out = hand_out
    try:
        yield
    finally:
        agent._hand_out = None


def values_in(agent: DQN, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """The Q-values of `obs` and of `next_obs`, with minus infinity for illegal actions."""
    state = None
    if agent.config.recurrent:
        state = batch.extras.get(STATE, agent.new_state(len(batch))).copy()
    both = []
    for obs, extras in ((batch.obs, batch.extras), (batch.next_obs, batch.next_extras)):
        obs, rows, _ = agent._inputs.batch_of(obs)
        values = agent._values(obs, None, state)  # This moves the state on.
        legal = agent._inputs.legal(obs, extras.get(agent.config.mask_key), rows)
        both.append(np.where(True if legal is None else legal, values, -np.inf))
    return both[0], both[1]


def action_numbers(agent: DQN, batch: Batch) -> np.ndarray:
    """The column of the Q-values that each stored action has."""
    return agent._actions.indices(batch.action)


def own_action(agent: DQN, number: int) -> Any:
    """The env's action for a column of the Q-values."""
    return agent._actions.one_for_env(number)


def loss_on(agent: DQN, batch: Batch) -> float:
    """The rule's mean loss, with no noise and no update."""
    return _judge(agent, batch)[0].mean().item()


def errors_on(agent: DQN, batch: Batch) -> np.ndarray:
    """The rule's error for each row, in the same way."""
    return _judge(agent, batch)[1].numpy(force=True)


@torch.no_grad()
def _judge(agent: DQN, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    transitions = on_device(agent._inputs.transitions(batch), agent.device)
    online, target = (q_function_for(transitions, net) for net in (agent.online, agent.target))
    return masked_loss(agent.rule, online, target, transitions)


def state_dict(agent: DQN) -> dict[str, Any]:
    """All that the agent needs to go on learning exactly where it stopped."""
    parameters = agent._parameters()
    return {
        "online": agent.online.state_dict(),
        "target": agent.target.state_dict(),
        "frozen": [name for name, tensor in parameters.items() if not tensor.requires_grad],
        "optimizer": agent._optimizer.state_dict(),
        "learning_rate": agent.learning_rate,
        "rule": agent.rule.state_dict(),
        # A rule that has its own `state_dict` need not list its parameters in it.
        "rule_parameters": dict(agent.rule.named_parameters()),
        "generator": agent._rng.bit_generator.state,
    }


def load_state_dict(agent: DQN, state: dict[str, Any]) -> None:
    """The inverse of `state_dict`. What `state` lacks stays as it is."""
    state = state_dict(agent) | state
    require_fit(state["online"], agent.online.state_dict(), "it")
    agent.online.load_state_dict(state["online"])
    agent.target.load_state_dict(state["target"])
    agent.rule.load_state_dict(state["rule"])
    for name, parameter in agent.rule.named_parameters():
        parameter.data.copy_(state["rule_parameters"][name])
    parameters = agent._parameters()
    for name, tensor in parameters.items():
        tensor.requires_grad_(name not in state["frozen"])
    averages = state["optimizer"]
    if isinstance(averages, list):  # A checkpoint of version 1 lists them in order.
        trainable = [name for name in parameters if name not in state["frozen"]]
        averages = dict(zip(trainable, averages, strict=True))
    agent._optimizer.load_state_dict(averages, parameters)
    agent.learning_rate = state["learning_rate"]
    agent._rng.bit_generator.state = state["generator"]
