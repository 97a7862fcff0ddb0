"""DQN (Mnih et al. 2015): a network, a learning rule and an optimizer."""

import copy
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from ..configs import AgentConfig, Config
from ..memory import Batch, checks
from ..memory.nest import Nest, leaves, map_leaves
from ..memory.sequences import STATE
from . import export, fast, habits, model_file
from .actions import MOST_OUTPUTS, Actions
from .copying import own_copies
from .devices import find_device, on_device
from .explorers import EpsilonGreedy, Explorer, Question
from .inputs import Transitions, inputs_for
from .networks import QNetwork
from .networks.encoders import leaf_spaces
from .optimizers import Optimizer
from .rules import Rule, built_in_rule
from .rules.base import StandIn, check_loss, is_built_in, masked_loss
from .rules.q_function import HandOut, QFunction, q_function_for

Encoder = nn.Module | Callable[[Space], nn.Module] | None
UNDISCOUNTED_STEPS = 1_000  # For which a reward is taken to recur, where gamma is 1.
UPDATES_BETWEEN_FITS = 64  # Of the scaling.
SWITCHES = ("double", "dueling", "noisy", "recurrent")
ASSIGNABLE = ("loss", "rule", "device", "learning_rate", "optimizer")  # Also names of settings.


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
        action_space: That of its actions: discrete ones, a bounded Box, or a Dict or Tuple of them.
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
        self.config = config = _fitting_the_rule(config or AgentConfig(), rule, action_space)
        self.updates = 0
        self.env_setup: dict[str, Any] = {}
        self.rng = np.random.default_rng(seed)
        self.actions = Actions(action_space, config)
        self.inputs = inputs_for(observation_space, self.actions, config)
        self.online, self.rule = self._new_network_and_rule(network, _rule_for(config, rule))
        if device == "auto" and fast.is_small(self.online, config):
            device = "cpu"  # It is too little work to send to a GPU.
        self.device = find_device(device)
        self.rule.to(self.device)
        self.online.to(self.device).eval()
        # Moving the copy also lays a GRU's weights out as cuDNN wants them.
        self.target = copy.deepcopy(self.online).to(self.device).requires_grad_(False)
        self.loss = torch.zeros((), device=self.device)
        self.optimizer = Optimizer(config)
        self.hand_out: HandOut | None = None  # With `overlap`, the target's pass goes there.
        self.path = fast.choose(self)

    def _new_network_and_rule(self, network: Any, rule: Rule) -> tuple[QNetwork, Rule]:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(self.rng.integers(2**63)))
            is_ready = network is None or isinstance(network, nn.Module)
            encoder = network if is_ready else network(self.observation_space)
            encoder, rule = own_copies(encoder, rule)
            return QNetwork(self.observation_space, self.actions, self.config, encoder), rule

    def __repr__(self) -> str:
        shapes = map_leaves(lambda space: space.shape, leaf_spaces(self.observation_space))
        weights = sum(parameter.numel() for parameter in self.online.parameters())
        switches = "".join(f"{name}, " for name in SWITCHES if getattr(self.config, name))
        sizes = self.actions.head_sizes
        actions = f"{len(sizes)} parts of an action" if sizes[1:] else f"{sizes[0]:,} actions"
        return (
            f"{type(self).__name__}(obs {shapes}, {actions}, {weights:,} "
            f"weights, {switches}rule {type(self.rule).__name__}, on {self.device})"
        )

    @property
    def learning_path(self) -> str:
        """Which code the next update will run on, and why."""
        return self.path.describe(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ASSIGNABLE and type(self) is DQN:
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
        transitions = self.inputs.transitions(batch, checks.count("updates", updates))
        if self.online.return_bounds is not None:
            self._cover_returns(transitions)
        if self.config.scaling:
            self._fit_scaling(transitions, updates)
        transitions = self._in_the_rules_units(transitions)
        rows = len(transitions.action) // updates
        noises = tuple(self._draw_noises(rows) for _ in range(updates))
        # This calls `_burst` with tensors, unless a proved equal of it can run instead.
        self.loss, errors = self.path.learn(self, transitions, noises)
        vars(self)["updates"] += updates
        return self.inputs.errors_of(batch, errors)

    def _fit_scaling(self, batch: Transitions, updates: int) -> None:
        """Follow the batches now and then, and at once if one shows something new."""
        is_due = -self.updates % UPDATES_BETWEEN_FITS < updates
        pairs = self.online.input_scalings(batch.next_obs)
        if is_due or any(scaling.is_outdated_by(rows) for scaling, rows in pairs):
            both = map_leaves(lambda *two: np.concatenate(two), batch.obs, batch.next_obs)
            theirs = self.target.input_scalings(both)
            for (own, rows), (twin, _) in zip(
                self.online.input_scalings(both), theirs, strict=True
            ):
                own.fit(rows)
                twin.load_state_dict(own.state_dict())
        scaling = self.online.scaling
        if scaling and (is_due or scaling.is_outdated_by(batch.reward)):
            tensors, head = on_device(batch, self.device), self.target.head
            with torch.no_grad():
                values = q_function_for(tensors, self.target)(tensors.next_obs)
                best = head.value_of(values, head.greedy(values, tensors.next_legal))
            change = scaling.fit(
                batch.reward, batch.reward + batch.discount * best.numpy(force=True)
            )
            for network in {self.online, self.target}:
                network.rescale_outputs(*change)
                network.scaling.statistics.copy_(scaling.statistics)  # type: ignore[union-attr]

    def _in_the_rules_units(self, batch: Transitions) -> Transitions:
        if not (self.online.scaling and is_built_in(self.rule)):
            return batch
        reward = self.online.scaling.standardized_rewards(batch.reward, batch.discount)
        return batch._replace(reward=reward)

    def _cover_returns(self, batch: Transitions) -> None:
        """Let the atoms span what each reward would add up to, if it came at every step."""
        size = np.abs(batch.discount)
        bounds = batch.reward / np.where(size < 1, 1 - size, 1 / UNDISCOUNTED_STEPS)
        if (batch.discount < 0).any():  # As in negamax, where each gain is another's loss.
            bounds = np.append(bounds, -bounds)
        for network in (self.online, self.target):
            network.cover_returns(bounds.min().item(), bounds.max().item())

    def _burst(self, transitions: Transitions, noises: tuple[Noises, ...]) -> tuple[Tensor, Tensor]:
        batches = transitions.split(len(noises))
        results = [self._update(*pair) for pair in zip(batches, noises, strict=True)]
        losses, errors = zip(*results, strict=True)
        return torch.stack(losses).mean(), torch.cat(errors)

    def _update(self, batch: Transitions, noises: Noises) -> tuple[Tensor, Tensor]:
        """Take one gradient step on the rule's loss."""
        q_function = partial(q_function_for, batch, is_standardized=is_built_in(self.rule))
        online = q_function(self.online, noises.choosing, noises.learning, noises.levels, True)
        target = q_function(self.target, noises.target, levels=noises.target_levels)
        if self.hand_out:
            target.look_ahead(batch.next_obs, self.hand_out)
        loss, errors = self._loss(online, target, batch)
        self.optimizer.minimize(loss, self.named_parameters())
        return loss.detach(), errors.detach()

    def _loss(
        self, online: QFunction, target: QFunction, batch: Transitions
    ) -> tuple[Tensor, Tensor]:
        result = masked_loss(self.rule, online, target, batch)
        losses, errors = check_loss(self.rule, result, len(batch.action))
        return (losses * batch.weight).mean(), errors

    def named_parameters(self) -> dict[str, Tensor]:
        """Return those of the network and the rule. One that both hold comes once."""
        named = dict(self.online.named_parameters("online"))
        known = set(map(id, named.values()))
        return named | {n: p for n, p in self.rule.named_parameters("rule") if id(p) not in known}

    def _draw_noises(self, rows: int) -> Noises:
        is_implicit = self.config.distribution == "implicit"
        levels = self.rng.random((2, rows, self.config.atoms), np.float32) if is_implicit else ()
        if not self.config.noisy:
            return Noises(None, None, None, *levels)
        target = self.online.draw_noise(self.rng)
        learning = self.online.draw_noise(self.rng)
        has_own_noise = self.config.double and not self.config.noise_shared
        choosing = self.online.draw_noise(self.rng) if has_own_noise else learning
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
        return self.optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        if not 0 <= rate < np.inf:
            raise ValueError(f"learning_rate must be a number of at least 0, not {rate!r}")
        self.optimizer.learning_rate = float(rate)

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
        explorer: Explorer | None = None,
        step: int = 0,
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
            explorer: Chooses from the values, in place of `epsilon` and `noise`.
            step: The step that the explorer is told.

        Returns:
            An action of the env's action space or, for a batch, an array of them.
        """
        rng = rng or self.rng
        obs, rows, is_batch = self.inputs.batch_of(obs)
        if explorer is None:  # A run has checked its env itself.
            self._require_fit_to_act(obs, mask)
        legal = self.inputs.legal_now(obs, mask, rows)
        state = self.inputs.state_rows(state, rows)
        explorer = explorer or EpsilonGreedy(checks.fraction("epsilon", epsilon), noise)
        is_noisy = explorer.uses_noise and self.config.noisy

        def get_values(members: np.ndarray | None = None) -> np.ndarray:
            draws = self.online.draw_noise(rng) if is_noisy else None
            if members is None:
                return self._values(obs, draws, state)
            outputs = self.path.call(self, self._outputs, obs, draws).numpy(force=True)
            return outputs[np.arange(rows), ..., members]

        # A recurrent state must see every observation, even if the action is random.
        question = Question(get_values, (rows, *self.actions.shape), legal, state is not None)
        indices = explorer.explore(question, step, rng)
        return self.actions.for_env(indices) if is_batch else self.actions.one_for_env(indices[0])

    def _require_fit_to_act(self, obs: Nest, mask: Any) -> None:
        if mask is None and self.env_setup.get("has_masks"):
            raise ValueError(
                "the agent was trained with action masks, and would take illegal actions without "
                "one. Pass it to act as mask=, or pass a Policy the info that holds it."
            )
        if not all(np.isfinite(leaf).all() for leaf in leaves(obs)):
            raise ValueError("obs holds NaN or infinity, so no action is better than another")

    def values(self, obs: Nest, *, state: np.ndarray | None = None) -> np.ndarray:
        """Return the Q-value of every action, with no noise and no mask.

        Args:
            obs: One observation, or a batch of shape (rows, ...).
            state: For a recurrent agent, its state before `obs`. It is not changed.

        Returns:
            An array of shape (actions,) or (rows, actions), in the rewards' units. If each part of
                an action has a head, (parts, choices) stands for (actions,), and an action's value
                is the mean over its parts.
        """
        obs, rows, is_batch = self.inputs.batch_of(obs)
        values = self._values(obs, None, copy.copy(self.inputs.state_rows(state, rows)))
        if self.actions.has_parts:
            values = np.where(self.actions.exists, values, -np.inf)
        return values if is_batch else values[0]

    def new_state(self, envs: int | None = None) -> np.ndarray:
        """Return the state at an episode's start: zeros of shape (units,) or (envs, units).

        When an episode ends, set its env's row to 0. An agent that is not recurrent ignores it.
        """
        rows = () if envs is None else (checks.count("envs", envs),)
        return np.zeros((*rows, self.inputs.state_size), np.float32)

    def _values(self, obs: Nest, noise: np.ndarray | None, state: np.ndarray | None) -> np.ndarray:
        if state is None:
            return self.path.values(self, obs, noise)  # This calls `_predict`, or a proved equal.
        values, next_state = self.path.call(self, self._step, obs, state, noise)
        state[...] = next_state.numpy(force=True)
        return values.numpy(force=True)

    def _step(self, obs: Nest, state: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        with torch.inference_mode():
            outputs, state = self.online.step(obs, state, noise)
            return self.online.values(outputs), state

    def _outputs(self, obs: Nest, noise: Tensor | None) -> Tensor:
        with torch.inference_mode():
            return self.online(obs, noise)

    def _predict(self, obs: Nest, noise: Tensor | None) -> Tensor:
        with torch.inference_mode():
            return self.online.values(self.online(obs, noise))

    # Measuring, with no noise and no update

    def values_in(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Return the Q-values of `obs` and of `next_obs`, with -inf for illegal actions."""
        state = None
        if self.config.recurrent:
            state = batch.extras.get(STATE, self.new_state(len(batch))).copy()
        both = []
        for obs, extras in ((batch.obs, batch.extras), (batch.next_obs, batch.next_extras)):
            obs, rows, _ = self.inputs.batch_of(obs)
            values = self._values(obs, None, state)  # This moves the state on.
            legal = self.inputs.legal(obs, extras.get(self.config.mask_key), rows)
            both.append(np.where(True if legal is None else legal, values, -np.inf))
        return both[0], both[1]

    @torch.no_grad()
    def losses_on(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the rule's loss and error for each row."""
        rows = on_device(self._in_the_rules_units(self.inputs.transitions(batch)), self.device)
        q_function = partial(q_function_for, rows, is_standardized=is_built_in(self.rule))
        return masked_loss(self.rule, q_function(self.online), q_function(self.target), rows)

    # Checkpoints and files

    def state_dict(self) -> dict[str, Any]:
        """Return all that the agent needs to go on learning exactly where it stopped."""
        parameters = self.named_parameters()
        return {
            "online": self.online.state_dict(),
            "target": self.target.state_dict(),
            "frozen": [name for name, tensor in parameters.items() if not tensor.requires_grad],
            "optimizer": self.optimizer.state_dict(),
            "learning_rate": self.learning_rate,
            "updates": self.updates,
            "rule": self.rule.state_dict(),
            # A rule that has its own `state_dict` need not list its parameters in it.
            "rule_parameters": dict(self.rule.named_parameters()),
            "generator": self.rng.bit_generator.state,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""
        model_file.require_fit(state["online"], self.online.state_dict(), "it")
        self.online.load_state_dict(state["online"])
        self.target.load_state_dict(state["target"])
        self.rule.load_state_dict(state["rule"])
        for name, parameter in self.rule.named_parameters():
            parameter.data.copy_(state["rule_parameters"][name])
        parameters = self.named_parameters()
        for name, tensor in parameters.items():
            tensor.requires_grad_(name not in state["frozen"])
        self.optimizer.load_state_dict(state["optimizer"], parameters)
        self.learning_rate = state["learning_rate"]
        self.updates = state["updates"]
        self.rng.bit_generator.state = state["generator"]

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
        agent = cls(*spaces, model.config, device=device, network=network, rule=rule)
        model_file.give_weights(model.weights, agent, str(path))
        agent.env_setup = model.env_setup
        return agent

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a file that runs without Relive: a policy as .onnx, or its Q-values as .pt2."""
        export.write(self, path)


def _fitting_the_rule(config: AgentConfig, rule: Any, space: Space) -> AgentConfig:
    """Give a user's rule the joint head that it was written for, unless it takes parts."""
    if not isinstance(rule, Rule) or is_built_in(rule) or rule.takes_parts:
        return config
    actions = Actions(space, config)
    if actions.has_parts and actions.count > MOST_OUTPUTS:
        raise ValueError(
            f"{type(rule).__name__} expects a Q-value for each of {actions.count:,} combinations, "
            "which is too many. Let it use online.head, and set takes_parts = True in its class."
        )
    return replace(config, max_joint_actions=MOST_OUTPUTS) if actions.has_parts else config


def _rule_for(config: AgentConfig, rule: Rule | None) -> Rule:
    if rule is None and isinstance(config, Config) and config.rule:
        raise ValueError(
            "this config names a rule, which only train imports. Pass it as DQN(..., rule=MyRule())"
        )
    if not isinstance(rule, Rule | None):
        raise TypeError(f"rule must be an instance of a subclass of Rule, not {rule!r}")
    return built_in_rule(config) if rule is None else rule
