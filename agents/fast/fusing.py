"""The path of a small network on a CPU: when it can use fused.py, and how it calls it."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...configs import AgentConfig
from ...memory.nest import Nest
from ..devices import on_device
from ..guard import Guard
from ..inputs import Transitions
from ..networks import QNetwork
from ..networks.encoders import Custom, Flat
from ..networks.images import Image
from ..rules.mean import Mean
from . import fused, known
from .convolutions import grid_plan
from .flat_state import FlatState
from .plain import Path
from .tiles import COLUMNS, PANEL, floats

# Past these sizes, torch's threads and caching win.
MOST_WEIGHTS = 2**19
WIDEST = 2048
NO_MASKS = np.zeros((0, 0), bool)


def is_small(network: QNetwork, config: AgentConfig) -> bool:
    """Whether fused.py knows a network like this."""
    shapes = [parameter.shape for parameter in network.parameters()]
    encoder = network.encoder
    has_no_weights = not (isinstance(encoder, Custom) or list(encoder.parameters()))
    return all([
        config.fused and config.distribution == "none" and config.loss != "clipped",
        not (config.dueling or config.noisy or config.layer_norm or config.shared_bias),
        not (config.recurrent or config.weight_decay or config.muon),
        has_no_weights or _is_plain_grid(encoder, config),
        sum(map(math.prod, shapes)) <= MOST_WEIGHTS,
        all(side <= WIDEST for shape in shapes for side in shape),
    ])  # fmt: skip


def _is_plain_grid(encoder: Any, config: AgentConfig) -> bool:
    if not isinstance(encoder, Image) or encoder.is_picture or len(encoder.layers) > 1:
        return False
    is_plain = not (config.same_padding or config.bfloat16) and config.encoder_grad_scale == 1
    return is_plain and len(next(encoder.parameters())) % PANEL == 0


class FusedPath(Path):
    """Acts, and makes a whole burst of updates, in one compiled call each."""

    def __init__(self, agent: Any) -> None:
        encoder = agent.online.encoder
        is_grid = isinstance(encoder, Image)
        self._grid = grid_plan(encoder.layers[0], encoder.size) if is_grid else None
        self._reads_obs_as_is = isinstance(encoder, Flat) and not encoder.pixels
        matrices = [tensor for tensor in agent.online.parameters() if tensor.ndim == 2]
        self._widths = np.array([matrices[0].shape[1], *map(len, matrices)])
        self._units = np.zeros((len(self._widths), self._widths.max()), np.float32)
        self._buffers: dict[int, list[np.ndarray]] = {}
        self._built = known.blueprint(agent.online)
        self._state = FlatState()
        self._settings = np.zeros(0)
        self._acting_guard = Guard()
        self._learning_guard = Guard(watches_gradients=True)
        self._objection_to_acting(agent)

    # When it may run

    def _replaced_in_network(self) -> str:
        return (known.ACTING if self._grid is None else known.ACTING_ON_GRIDS).replaced()

    def _objection_to_acting(self, agent: Any) -> str:
        return (
            self._replaced_in_network()
            or known.overridden_method(agent, "_predict")
            or self._acting_guard.objection(self._examine_acting, agent, agent.online)
        )

    def _examine_acting(self, agent: Any) -> str:
        return (
            known.edited_source()
            or known.changed_layer(agent.online, self._built, "online")
            or self._state.take_in(agent)
        )

    def _objection_to_learning(self, agent: Any) -> str:
        modules = agent.online, agent.target, agent.rule
        return (
            self._replaced_in_network()
            or known.LEARNING.replaced()
            or known.overridden_method(agent, "_burst", "_update", "_parameters")
            or self._learning_guard.objection(self._examine_learning, agent, *modules)
            or self._state.uneven_steps()
        )

    def _examine_learning(self, agent: Any) -> str:
        rule = agent.rule
        if type(rule) is not Mean or "loss" in vars(rule) or rule.shape == "clipped":
            return f"the rule is {type(rule).__name__}, which has no compiled equal"
        self._settings = fused.settings_of(rule, agent._optimizer.config)
        return (
            known.changed_layer(agent.target, self._built, "target")
            or known.unusual_parameter(agent.online)
            or self._examine_acting(agent)
        )

    def describe(self, agent: Any) -> str:
        """Which code the next update will run on, and why."""
        if objection := self._objection_to_learning(agent):
            return f"plain torch, because {objection}"
        return "the compiled update, because the network is small and plain"

    # Running it

    def values(self, agent: Any, obs: Nest, noise: np.ndarray | None) -> np.ndarray:
        """The Q-values of a batch of observations."""
        if self._objection_to_acting(agent):
            return super().values(agent, obs, noise)
        features = self._features(agent, obs)
        out = np.empty((len(features), self._widths[-1]), np.float32)
        fused.values(self._grid, self._state.array()[0], self._widths, features, self._units, out)
        return out

    def learn(self, agent: Any, batch: Transitions, noises: tuple) -> tuple[Tensor, Tensor]:
        """Make an update for each of `noises`. Returns the mean loss, and each row's error."""
        if self._objection_to_learning(agent):
            return super().learn(agent, batch, noises)
        size = len(batch.action) // len(noises)
        errors = np.empty(len(batch.action), np.float32)
        legal = NO_MASKS if batch.next_legal is None else np.ascontiguousarray(batch.next_legal)
        steps = self._state.steps()
        self._settings[fused.RATE] = agent.learning_rate
        loss = fused.burst(
            self._grid, self._state.array(), self._widths, steps.item(0), self._settings, size,
            *self._workspace(size),
            self._features(agent, batch.obs), batch.action, batch.reward,
            self._features(agent, batch.next_obs), batch.discount, batch.weight, legal, errors,
        )  # fmt: skip
        steps += len(noises)
        return torch.from_numpy(np.array(loss, np.float32)), torch.from_numpy(errors)

    def _features(self, agent: Any, obs: Nest) -> np.ndarray:
        """What the first layer with weights reads, as a row for each observation."""
        if self._reads_obs_as_is:
            return np.array(obs.reshape(len(obs), -1), np.float32, order="C")
        encoder = agent.online.encoder
        if self._grid is None:
            return np.array(encoder(on_device(obs, agent.device)).numpy(), np.float32, order="C")
        grids = np.array(obs.transpose(encoder.axis_order), np.float32, order="C")
        rows = grids.reshape(len(obs), -1)
        return np.log1p(rows) if encoder.takes_log else rows

    def _workspace(self, size: int) -> list[np.ndarray]:
        if size not in self._buffers:
            widest = int(self._widths.max())
            shapes = (
                (4, len(self._widths), widest, _padded(size)),
                (size, _padded(widest)),
                (widest, _padded(widest)),
                self._state.array().shape[1:],
            )
            self._buffers = {size: [floats(*shape) for shape in shapes]}
            for buffer in self._buffers[size]:
                buffer.fill(0)
        return self._buffers[size]


def _padded(columns: int) -> int:
    """Room for whole tiles, and a cache line more, so that rows do not compete for cache sets."""
    return -(-columns // COLUMNS) * COLUMNS + 16
