"""DQN (Mnih et al. 2015), with the rest of its family as switches in `AgentConfig`."""

import copy
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from ..configs import AgentConfig
from ..memory import Batch, checks
from ..memory.nest import Nest
from . import model_file
from .actions import Actions
from .devices import find_device, make_runner
from .fusing import Fused, can_fuse
from .inputs import Inputs, Transitions
from .losses import best_action
from .networks import QNetwork
from .optimizers import Optimizer
from .returns import make_returns

Encoder = nn.Module | Callable[[Space], nn.Module] | None


class Noises(NamedTuple):
    """For the three passes of an update. Each is None unless the layers are noisy."""

    target: Any
    now: Any
    judge: Any


class DQN:
    """Acts on observations, and learns from the batches of a memory.

    `network` replaces the encoder that follows from the space: a torch module from observations
    to features, or a function that makes one from the space. The dense layers come on top of it.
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
    ) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.config = config = config or AgentConfig()
        self._rng = np.random.default_rng(seed)
        self._actions = Actions(action_space)
        self._inputs = Inputs(observation_space, self._actions, config.mask_key)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(self._rng.integers(2**63)))
            is_ready = network is None or isinstance(network, nn.Module)
            encoder: Any = network if is_ready else network(observation_space)  # type: ignore[misc]
            self.online = QNetwork(observation_space, self._actions.count, config, encoder)
        is_small = can_fuse(self.online, config)  # Too little work to send to a GPU.
        self.device = find_device("cpu" if device == "auto" and is_small else device)
        self.loss = torch.zeros((), device=self.device)  # The mean in the last call of `learn`.
        self._returns = make_returns(config, self.device)
        self.online.to(self.device).eval()
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self._optimizer = Optimizer(
            [p for p in self.online.parameters() if p.requires_grad], config
        )
        weights: list[Tensor] = [*self.online.parameters(), *self.target.parameters()]
        self._run = make_runner(self.device, config, weights, is_custom=encoder is not None)
        parts = self.online, self.target, self._optimizer, config
        self._fused = Fused(*parts) if is_small and self.device.type == "cpu" else None

    # Learning

    def learn(self, batch: Batch, updates: int = 1) -> Tensor:
        """Take a gradient step, and return each transition's error for `update_priorities`.

        With several `updates`, each takes an equal part of the batch, in order.
        """
        if len(batch) % checks.count("updates", updates) or not len(batch):
            raise ValueError(f"a batch of {len(batch)} cannot be split into {updates} equal parts")
        data = self._inputs.transitions(batch)
        if self._fused and self._fused.can_learn:
            self.loss, errors = self._fused.learn(data, updates)
            return errors
        noises = tuple(
            Noises(self._noise(), self._noise(), self._noise(self.config.double))
            for _ in range(updates)
        )
        self.loss, errors = self._run(self._burst, data, noises)
        return errors

    def _burst(self, data: Transitions, noises: tuple[Noises, ...]) -> tuple[Tensor, Tensor]:
        batches = data.split(len(noises))
        with torch.no_grad():
            if self.config.noisy:
                targets = [self.target(batches[i].next_obs, n.target) for i, n in enumerate(noises)]
            else:  # The target network stays the same through a burst, so one pass will do.
                targets = self.target(data.next_obs).chunk(len(noises))
        parts = zip(batches, targets, noises, strict=True)
        losses, errors = zip(*(self._update(*part) for part in parts), strict=True)
        return torch.stack(losses).mean(), torch.cat(errors)

    def _update(
        self, batch: Transitions, target_outputs: Tensor, noise: Noises
    ) -> tuple[Tensor, Tensor]:
        """The learning rule."""
        with torch.no_grad():
            # Double DQN (van Hasselt et al. 2016) lets the online network choose the next action.
            judge = (
                self.online(batch.next_obs, noise.judge) if self.config.double else target_outputs
            )
            next_action = best_action(self._returns.values(judge), batch.next_legal)
            following = _of_action(target_outputs, next_action)
        with self.online.training_mode():
            now = _of_action(self.online(batch.obs, noise.now), batch.action)
        losses, errors = self._returns.loss(
            now, following, batch.reward, batch.discount, batch.weight
        )
        loss = (losses * batch.weight).mean()
        self._optimizer.minimize(loss)
        return loss.detach(), errors

    @torch.no_grad()
    def update_target(self) -> None:
        """Copy the online network to the target, or move it `target_tau` of the way."""
        tau = self.config.target_tau
        if self._fused and tau == 1:
            return self._fused.copy_to_target()
        for target, online in zip(self.target.tensors, self.online.tensors, strict=True):
            if tau < 1 and target.is_floating_point():
                target.lerp_(online, tau)
            else:
                target.copy_(online)

    def _noise(self, wanted: bool = True, rng: np.random.Generator | None = None) -> Any:
        return self.online.draw_noise(rng or self._rng) if wanted and self.config.noisy else None

    # Acting

    def act(
        self,
        obs: Nest,
        epsilon: float = 0.0,
        *,
        mask: Any = None,
        noise: bool = False,
        rng: np.random.Generator | None = None,
    ) -> Any:
        """The action for one observation, or an array of them for a batch.

        Each is random with chance `epsilon`, and otherwise greedy. `mask` marks the legal actions,
        unless the observation does. `noise` turns noisy layers on. `rng` replaces the agent's own.
        """
        obs, rows, is_batch = self._inputs.batch_of(obs)
        legal, rng = self._inputs.legal_now(obs, mask, rows), rng or self._rng
        explores = (rng.random(rows) < checks.fraction("epsilon", epsilon)).tolist()
        if all(explores):  # No need to ask the network.
            indices = self._actions.random(rng, rows, legal)
        else:
            values = self._values(obs, self._noise(noise, rng))
            indices = (values if legal is None else np.where(legal, values, -np.inf)).argmax(axis=1)
            if any(explores):
                indices = np.where(explores, self._actions.random(rng, rows, legal), indices)
        actions = self._actions.for_env(indices)
        return actions if is_batch else actions[0].item() if actions.ndim == 1 else actions[0]

    def values(self, obs: Nest) -> np.ndarray:
        """The Q-value of every action, for one observation or a batch."""
        obs, _, is_batch = self._inputs.batch_of(obs)
        values = self._values(obs, None)
        return values if is_batch else values[0]

    def _values(self, obs: Nest, noise: np.ndarray | None) -> np.ndarray:
        if self._fused:
            return self._fused.values(obs)
        return self._run(self._predict, obs, noise).numpy(force=True)

    def _predict(self, obs: Nest, noise: Tensor | None) -> Tensor:
        with torch.inference_mode():
            return self._returns.values(self.online(obs, noise))

    # Files

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the online network, the spaces and the settings as one safetensors file."""
        model_file.save(self, path)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, device: str = "cpu", network: Encoder = None
    ) -> "DQN":
        """Read a model file, or the one in a run's folder. No code in it is run."""
        return model_file.load(cls, path, device, network)


def _of_action(outputs: Tensor, action: Tensor) -> Tensor:
    index = action[:, None] if outputs.ndim == 2 else action[:, None, None]
    return outputs.gather(1, index.expand(-1, 1, *outputs.shape[2:])).squeeze(1)
