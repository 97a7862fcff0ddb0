"""DQN (Mnih et al. 2015): a network, a learning rule and an optimizer."""

import copy
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from ..configs import AgentConfig, Config
from ..memory import Batch, checks
from ..memory.nest import Nest
from . import export, fast, habits, model_file
from .actions import Actions
from .brief import in_brief
from .copying import own_copies
from .devices import find_device
from .inputs import Transitions
from .networks import QNetwork
from .optimizers import Optimizer
from .rules import Rule, built_in_rule
from .rules.base import check_loss
from .rules.masking import masked_loss
from .rules.q_function import HandOut
from .rules.stand_in import StandIn
from .rules.unrolled import q_function_for
from .sequence_inputs import inputs_for

Encoder = nn.Module | Callable[[Space], nn.Module] | None
UNDISCOUNTED_STEPS = 1_000  # For which a reward is taken to recur, where gamma is 1.


class Noises(NamedTuple):
    """What an update draws at random. Each is None unless the network has a use for it."""

    target: Any
    learning: Any  # For the online network, in the pass that takes the gradient.
    choosing: Any  # For the online network, as it chooses the next action.
    levels: Any = None  # Of an implicit head's quantiles, for each row.
    target_levels: Any = None


class DQN:
    """A deep Q-network agent. It acts on observations, and learns from the batches of a memory.

    Args:
        observation_space: The Gymnasium space of one env's observations.
        action_space: That of its actions, which must be discrete.
        config: The settings of the network, the built-in rule and the optimizer. By default, the
            agent is plain DQN.
        seed: Seeds the first weights, the random actions and the noise.
        device: Where the networks are, such as "cpu" or "cuda".
        network: Replaces the encoder that follows from the space. It is a torch module from
            observations to features of shape (rows, features), or a function that makes one from
            the space. The dense layers come on top of it. The agent trains a copy of it.
        rule: A `Rule` that replaces the built-in learning rule. The agent keeps a copy, as `rule`.

    Attributes:
        online: The network that acts and learns. It is an ordinary torch module.
        target: The target network.
        loss: The mean loss in the last call of `learn`.
        env_setup: How `train` prepared the env's observations, so that `evaluate` can do the same.

    Examples:
        >>> import gymnasium as gym
        >>> env = gym.make("CartPole-v1")
        >>> agent = DQN(env.observation_space, env.action_space, AgentConfig(double=True), seed=0)
        >>> obs, info = env.reset(seed=0)
        >>> agent.values(obs).shape
        (2,)
        >>> agent.act(obs, epsilon=0.1) in env.action_space
        True
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        config: AgentConfig | None = None,
        *,
        seed: int | None = None,
        device: str | torch.device = "cpu",
        network: Encoder = None,
        rule: Rule | None = None,
    ) -> None:
        self.observation_space = observation_space
        self.action_space = action_space
        self.config = config = config or AgentConfig()
        self.env_setup: dict[str, Any] = {}
        self._rng = np.random.default_rng(seed)
        self._actions = Actions(action_space)
        self._inputs = inputs_for(observation_space, self._actions, config)
        self.online, self.rule = self._new_network_and_rule(network, _rule_for(config, rule))
        if device == "auto" and fast.is_small(self.online, config):
            device = "cpu"  # It is too little work to send to a GPU.
        self.device = find_device(device)
        self.rule.to(self.device)
        self.online.to(self.device).eval()
        # Moving the copy also lays a GRU's weights out as cuDNN wants them.
        self.target = copy.deepcopy(self.online).to(self.device).requires_grad_(False)
        self.loss = torch.zeros((), device=self.device)
        self._optimizer = Optimizer(config)
        self._hand_out: HandOut | None = None  # Set while another thread can help with an update.
        self._path = fast.choose(self)

    def _new_network_and_rule(self, network: Any, rule: Rule) -> tuple[QNetwork, Rule]:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(self._rng.integers(2**63)))
            is_ready = network is None or isinstance(network, nn.Module)
            encoder = network if is_ready else network(self.observation_space)
            encoder, rule = own_copies(encoder, rule)
            return QNetwork(self.observation_space, self._actions.count, self.config, encoder), rule

    def __repr__(self) -> str:
        return f"{type(self).__name__}({in_brief(self)})"

    def __setattr__(self, name: str, value: Any) -> None:
        if type(self) is DQN and name not in ("loss", "rule", "device", "learning_rate"):
            habits.refuse_setting("agent", name)
        super().__setattr__(name, value)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise habits.no_such_attribute(self, name)

    # Learning

    def learn(self, batch: Batch, updates: int = 1) -> Tensor:
        """Take a gradient step on a batch.

        Args:
            batch: What `ReplayMemory.sample` returns or, for a recurrent agent, `Sequences.sample`.
            updates: With several, each takes an equal part of the batch, in order.

        Returns:
            The error of each transition, in the shape of `batch.key`, for `update_priorities`.
        """
        if not isinstance(batch, Batch):
            raise TypeError(f"learn takes a memory's Batch, not {batch!r:.80}. {habits.TO_TRAIN}")
        transitions = self._inputs.transitions(batch, checks.count("updates", updates))
        if self.online.return_bounds is not None:
            self._cover_returns(transitions)
        rows = len(transitions.action) // updates
        noises = tuple(self._draw_noises(rows) for _ in range(updates))
        # This calls `_burst` with tensors, unless a proved equal of it can run instead.
        self.loss, errors = self._path.learn(self, transitions, noises)
        return self._inputs.errors_of(batch, errors)

    def _cover_returns(self, batch: Transitions) -> None:
        """Let the atoms span what each reward would add up to, if it came at every step."""
        bounds = batch.reward / np.where(
            batch.discount < 1, 1 - batch.discount, 1 / UNDISCOUNTED_STEPS
        )
        for network in (self.online, self.target):
            network.cover_returns(bounds.min().item(), bounds.max().item())

    def _burst(self, transitions: Transitions, noises: tuple[Noises, ...]) -> tuple[Tensor, Tensor]:
        batches = transitions.split(len(noises))
        results = [self._update(*pair) for pair in zip(batches, noises, strict=True)]
        losses, errors = zip(*results, strict=True)
        return torch.stack(losses).mean(), torch.cat(errors)

    def _update(self, batch: Transitions, noises: Noises) -> tuple[Tensor, Tensor]:
        """One gradient step on the rule's loss."""
        online = q_function_for(
            batch, self.online, noises.choosing, noises.learning, noises.levels, learns=True
        )
        target = q_function_for(batch, self.target, noises.target, levels=noises.target_levels)
        if self._hand_out:
            target.look_ahead(batch.next_obs, self._hand_out)
        result = masked_loss(self.rule, online, target, batch)
        losses, errors = check_loss(self.rule, result, len(batch.action))
        loss = (losses * batch.weight).mean()
        self._optimizer.minimize(loss, self._parameters())
        return loss.detach(), errors.detach()

    def _parameters(self) -> dict[str, Tensor]:
        """Those of the network and the rule, by name. One that both hold comes once."""
        named = dict(self.online.named_parameters("online"))
        known = set(map(id, named.values()))
        return named | {n: p for n, p in self.rule.named_parameters("rule") if id(p) not in known}

    def _draw_noises(self, rows: int) -> Noises:
        is_implicit = self.config.distribution == "implicit"
        levels = self._rng.random((2, rows, self.config.atoms), np.float32) if is_implicit else ()
        if not self.config.noisy:
            return Noises(None, None, None, *levels)
        target = self.online.draw_noise(self._rng)
        learning = self.online.draw_noise(self._rng)
        has_own_noise = self.config.double and not self.config.noise_shared
        choosing = self.online.draw_noise(self._rng) if has_own_noise else learning
        return Noises(target, learning, choosing, *levels)

    @torch.no_grad()
    def update_target(self) -> None:
        """Copy the online network to the target network, or move it `target_tau` of the way."""
        tau = self.config.target_tau
        for target, online in zip(self.target.tensors, self.online.tensors, strict=True):
            if tau < 1 and target.is_floating_point():
                target.lerp_(online, tau)
            else:
                target.copy_(online)

    @property
    def learning_rate(self) -> float:
        """The optimizer's step size. It may be set between updates."""
        return self._optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        if not 0 <= rate < np.inf:
            raise ValueError(f"learning_rate must be a number of at least 0, not {rate!r}")
        self._optimizer.learning_rate = float(rate)

    # Acting

    def act(
        self,
        obs: Nest,
        epsilon: float = 0.0,
        *,
        mask: Any = None,
        noise: bool = False,
        rng: np.random.Generator | None = None,
        state: np.ndarray | None = None,
    ) -> Any:
        """Choose an action, at random with the chance `epsilon` and otherwise greedily.

        Args:
            obs: One observation, or a batch of shape (rows, ...).
            epsilon: The chance of a random action.
            mask: Bools of shape (actions,) or (rows, actions) that mark the legal actions, unless
                the observation holds them.
            noise: Whether noisy layers draw their noise.
            rng: Replaces the agent's own random generator.
            state: For a recurrent agent, what `new_state` made. It is updated in place.

        Returns:
            An action of the env's action space or, for a batch, an array of them.
        """
        rng = rng or self._rng
        obs, rows, is_batch = self._inputs.batch_of(obs)
        legal = self._inputs.legal_now(obs, mask, rows)
        state = self._inputs.state_rows(state, rows)
        epsilon = checks.fraction("epsilon", epsilon)
        explores = [draw < epsilon for draw in rng.random(rows).tolist()]
        if all(explores) and state is None:  # There is no need to ask the network.
            indices = self._actions.random(rng, rows, legal)
        else:
            draws = self.online.draw_noise(rng) if noise and self.config.noisy else None
            values = self._values(obs, draws, state)
            indices = (values if legal is None else np.where(legal, values, -np.inf)).argmax(axis=1)
            if any(explores):
                indices = np.where(explores, self._actions.random(rng, rows, legal), indices)
        return self._actions.for_env(indices) if is_batch else self._actions.one_for_env(indices[0])

    def values(self, obs: Nest, *, state: np.ndarray | None = None) -> np.ndarray:
        """Return the Q-value of every action, with no noise and no mask.

        Args:
            obs: One observation, or a batch of shape (rows, ...).
            state: For a recurrent agent, its state before `obs`. It is not changed.

        Returns:
            An array of shape (actions,) or (rows, actions).
        """
        obs, rows, is_batch = self._inputs.batch_of(obs)
        values = self._values(obs, None, copy.copy(self._inputs.state_rows(state, rows)))
        return values if is_batch else values[0]

    def new_state(self, envs: int | None = None) -> np.ndarray:
        """Return the state at an episode's start: zeros of shape (units,) or (envs, units).

        When an episode ends, set its env's row to 0. An agent that is not recurrent ignores it.
        """
        rows = () if envs is None else (checks.count("envs", envs),)
        return np.zeros((*rows, self._inputs.state_size), np.float32)

    def _values(self, obs: Nest, noise: np.ndarray | None, state: np.ndarray | None) -> np.ndarray:
        if state is None:
            return self._path.values(self, obs, noise)  # This calls `_predict`, or a proved equal.
        values, next_state = self._path.call(self, self._step, obs, state, noise)
        state[...] = next_state.numpy(force=True)
        return values.numpy(force=True)

    def _step(self, obs: Nest, state: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        with torch.inference_mode():
            outputs, state = self.online.step(obs, state, noise)
            return self.online.values(outputs), state

    def _predict(self, obs: Nest, noise: Tensor | None) -> Tensor:
        with torch.inference_mode():
            return self.online.values(self.online(obs, noise))

    # Files

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the online network, the spaces and the settings as one safetensors file."""
        has_own_rule = type(self.rule) is not type(built_in_rule(self.config))
        model_file.write(model_file.describe(self, has_own_rule), path)

    @habits.only_on_the_class
    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        device: str = "cpu",
        network: Encoder = None,
        rule: Rule | None = None,
    ) -> "DQN":
        """Read a saved agent. No code in the file is run.

        Args:
            path: A model file, or a run's folder.
            device: Where to put the networks.
            network: Your own encoder, if the agent was trained with one.
            rule: Your own rule, which is needed only to learn more.
        """
        model = model_file.read(path)
        if model.has_own_network and network is None:
            raise ValueError(f"{path} was trained with your own network. Pass it again as network=")
        if model.has_own_rule and rule is None:
            rule = StandIn()
        spaces = model.observation_space, model.action_space
        options: dict[str, Any] = {"rule": rule} if rule else {}  # A subclass may not take one.
        agent = cls(*spaces, model.config, device=device, network=network, **options)
        model_file.give_weights(model.weights, agent, str(path))
        agent.env_setup = model.env_setup
        return agent

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a file that gives `values` without Relive: .onnx, or .pt2 for `torch.export`."""
        setup = model_file.shareable_setup(self.env_setup)
        export.write(self.online, self.observation_space, setup, path)


def _rule_for(config: AgentConfig, rule: Rule | None) -> Rule:
    if rule is None and isinstance(config, Config) and config.rule:
        raise ValueError(
            "this config names a rule, which only train imports. Pass it as DQN(..., rule=MyRule())"
        )
    if not isinstance(rule, Rule | None):
        raise TypeError(f"rule must be an instance of a subclass of Rule, not {rule!r}")
    return built_in_rule(config) if rule is None else rule
