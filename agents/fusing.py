"""When an agent can use fused.py, and how its torch tensors are handed to it."""

import math
from typing import Any

import numpy as np
import torch

from ..configs import AgentConfig
from ..memory.nest import Nest, map_leaves
from . import fused
from .convolutions import by_term, grid_plan
from .encoders import Custom, Flat, Image
from .inputs import Transitions
from .networks import QNetwork
from .optimizers import Optimizer
from .packing import as_tensor
from .tiles import COLUMNS, PANEL, floats

MOST_WEIGHTS, WIDEST = 2**19, 2048  # Past these, torch's threads and caching win.


def can_fuse(network: QNetwork, config: AgentConfig) -> bool:
    shapes = [parameter.shape for parameter in network.parameters()]
    encoder = network.encoder
    has_no_weights = not (isinstance(encoder, Custom) or list(encoder.parameters()))
    return all([
        config.fused and config.distribution == "none" and config.loss != "clipped",
        not (config.dueling or config.noisy or config.layer_norm or config.shared_bias),
        has_no_weights or _is_plain_grid(encoder, config),
        sum(map(math.prod, shapes)) <= MOST_WEIGHTS,
        all(side <= WIDEST for shape in shapes for side in shape),
    ])  # fmt: skip


def _is_plain_grid(encoder: Any, config: AgentConfig) -> bool:
    if not isinstance(encoder, Image) or encoder.is_picture or len(encoder.layers) > 1:
        return False
    is_plain = not (config.same_padding or config.bfloat16) and config.encoder_grad_scale == 1
    return is_plain and len(next(encoder.parameters())) % PANEL == 0


class Fused:
    """The networks and the optimizer stay usable as before: their tensors become views of ours."""

    def __init__(
        self, online: QNetwork, target: QNetwork, optimizer: Optimizer, config: AgentConfig
    ) -> None:
        encoder: Any = online.encoder
        self._encoder, self._optimizer = encoder, optimizer
        self._grid = (
            grid_plan(encoder.layers[0], encoder.size) if isinstance(encoder, Image) else None
        )
        self._groups: list[Any] = [list(network.parameters()) for network in (online, target)]
        self._groups += [optimizer.means, optimizer.squares]
        matrices = [tensor for tensor in self._groups[0] if tensor.ndim == 2]
        self._widths = np.array([matrices[0].shape[1], *map(len, matrices)])
        self._units = np.zeros((len(self._widths), self._widths.max()), np.float32)
        self._settings = fused.settings_of(config)
        self._is_identity = isinstance(self._encoder, Flat) and not self._encoder.pixels
        self._buffers: dict[int, list[np.ndarray]] = {}
        self._share()

    def _share(self) -> None:
        sizes = [tensor.numel() for tensor in self._groups[0]]
        flat = torch.from_numpy(floats(4, sum(sizes)))
        for tensors, row in zip(self._groups, flat, strict=True):
            for tensor, place in zip(tensors, row.split(sizes), strict=True):
                view = by_term(place, tensor.shape) if tensor.ndim == 4 else place.view_as(tensor)
                tensor.data = view.copy_(tensor.data)
        self._array, self._shared_at = flat.numpy(), (flat.data_ptr(), id(self))

    @property
    def _state(self) -> np.ndarray:
        # In a copy of the agent, or after its tensors have moved, they are our views no more.
        if (self._groups[0][0].data_ptr(), id(self)) != self._shared_at:
            self._share()
        return self._array

    def _features(self, obs: Nest) -> np.ndarray:
        if self._grid:
            return self._encoder.grid_rows(obs)
        if self._is_identity:
            return np.array(obs.reshape(len(obs), -1), np.float32, order="C")
        return np.array(self._encoder(map_leaves(as_tensor, obs)).numpy(), np.float32, order="C")

    @property
    def can_learn(self) -> bool:
        """Only torch leaves frozen layers alone."""
        return all(parameter.requires_grad for parameter in self._groups[0])

    def copy_to_target(self) -> None:
        self._state[1] = self._state[0]

    def values(self, obs: Nest) -> np.ndarray:
        features = self._features(obs)
        out = np.empty((len(features), self._widths[-1]), np.float32)
        fused.values(self._grid, self._state[0], self._widths, features, self._units, out)
        return out

    def learn(self, data: Transitions, updates: int) -> tuple[torch.Tensor, torch.Tensor]:
        size, steps = len(data.action) // updates, self._optimizer.steps
        errors = np.empty(len(data.action), np.float32)
        legal = (
            np.zeros((0, 0), bool)
            if data.next_legal is None
            else np.ascontiguousarray(data.next_legal)
        )
        loss = fused.burst(
            self._grid, self._state, self._widths, steps.item(), self._settings, size,
            *self._workspace(size),
            self._features(data.obs), data.action, data.reward, self._features(data.next_obs),
            data.discount, data.weight, legal, errors,
        )  # fmt: skip
        steps += updates
        return torch.from_numpy(np.array(loss, np.float32)), torch.from_numpy(errors)

    def _workspace(self, size: int) -> list[np.ndarray]:
        if size not in self._buffers:
            layers, widest = len(self._widths), int(self._widths.max())
            shapes = (
                (4, layers, widest, _padded(size)),
                (size, _padded(widest)),
                (widest, _padded(widest)),
            )
            self._buffers = {size: [floats(*shape) for shape in (*shapes, self._array.shape[1:])]}
            for buffer in self._buffers[size]:
                buffer.fill(0)
        return self._buffers[size]


def _padded(columns: int) -> int:
    """Room for whole tiles, and a cache line more, so that rows do not compete for cache sets."""
    return -(-columns // COLUMNS) * COLUMNS + 16
