"""DQN (Mnih et al. 2015), with the rest of its family as switches in `AgentConfig`."""

import copy
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from ..configs import AgentConfig
from ..memory import Batch, checks
from ..memory.nest import Nest
from . import model_file
from .actions import Actions
from .devices import GraphedUpdate, Uploader, find_device
from .fusing import Fused, can_fuse
from .inputs import Inputs, Transitions
from .losses import best_action
from .networks import QNetwork
from .optimizers import Optimizer
from .returns import make_returns

Encoder = nn.Module | Callable[[Space], nn.Module] | None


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
        self.device = find_device(device)
        self.loss = torch.zeros((), device=self.device)  # The mean in the last call of `learn`.
        self._rng = np.random.default_rng(seed)
        self._actions = Actions(action_space)
        self._inputs = Inputs(observation_space, self._actions, config.mask_key)
        self._upload = Uploader(self.device, config.cuda_pinned)
        self._returns = make_returns(config, self.device)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(self._rng.integers(2**63)))
            is_ready = network is None or isinstance(network, nn.Module)
            encoder: Any = network if is_ready else network(observation_space)  # type: ignore[misc]
            self.online = QNetwork(observation_space, self._actions.count, config, encoder)
        self.online.to(self.device).eval()
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self._optimizer = Optimizer(
            [p for p in self.online.parameters() if p.requires_grad], config
        )
        self._update_once: Callable[..., tuple[Tensor, Tensor]] = self._update
        if config.cuda_graph and self.device.type == "cuda":
            self._update_once = GraphedUpdate(self._update)
        parts = self.online, self.target, self._optimizer, config
        self._fused = Fused(*parts) if can_fuse(self.online, config, self.device) else None

    # Learning

    def learn(self, batch: Batch, updates: int = 1) -> Tensor:
        """Take a gradient step, and return each transition's error for `update_priorities`.

        With several `updates`, each takes an equal part of the batch, in order.
        """
        if len(batch) % checks.count("updates", updates) or not len(batch):
            raise ValueError(f"a batch of {len(batch)} cannot be split into {updates} equal parts")
        data = self._inputs.transitions(batch)
        if self._fused:
            self.loss, errors = self._fused.learn(data, updates)
            return errors
        results = [
            self._update_once(part, target_outputs, self._noise(), self._noise(self.config.double))
            for part, target_outputs in self._with_target_outputs(self._upload(data), updates)
        ]
        self.loss = torch.stack([loss for loss, _ in results]).mean()
        return torch.cat([errors for _, errors in results])

    def _update(
        self, batch: Transitions, target_outputs: Tensor, noise: Any, next_noise: Any
    ) -> tuple[Tensor, Tensor]:
        """The learning rule."""
        with torch.no_grad():
            # Double DQN (van Hasselt et al. 2016) lets the online network choose the next action.
            judge = (
                self.online(batch.next_obs, next_noise) if self.config.double else target_outputs
            )
            next_action = best_action(self._returns.values(judge), batch.next_legal)
            following = _of_action(target_outputs, next_action)
        with self.online.training_mode():
            now = _of_action(self.online(batch.obs, noise), batch.action)
        losses, errors = self._returns.loss(
            now, following, batch.reward, batch.discount, batch.weight
        )
        loss = (losses * batch.weight).mean()
        self._optimizer.minimize(loss)
        return loss.detach(), errors

    @torch.no_grad()
    def _with_target_outputs(
        self, data: Transitions, parts: int
    ) -> list[tuple[Transitions, Tensor]]:
        """The target network stays the same through a burst, so one pass serves all its parts."""
        batches = data.split(parts)
        if self.config.noisy or parts == 1:
            return [(batch, self.target(batch.next_obs, self._noise())) for batch in batches]
        return list(zip(batches, self.target(data.next_obs).chunk(parts), strict=True))

    @torch.no_grad()
    def update_target(self) -> None:
        """Copy the online network to the target, or move it `target_tau` of the way."""
        tau = self.config.target_tau
        if self._fused and tau == 1:
            return self._fused.copy_to_target()
        for target, online in zip(self.target.tensors, self.online.tensors, strict=True):
            target.lerp_(online, tau) if tau < 1 and target.is_floating_point() else target.copy_(
                online
            )

    def _noise(self, wanted: bool = True, rng: np.random.Generator | None = None) -> Tensor | None:
        if not (wanted and self.config.noisy):
            return None
        return self._upload(self.online.draw_noise(rng or self._rng))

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

    def _values(self, obs: Nest, noise: Tensor | None) -> np.ndarray:
        if self._fused:
            return self._fused.values(obs)
        with torch.inference_mode():
            return self._returns.values(self.online(self._upload(obs), noise)).numpy(force=True)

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
