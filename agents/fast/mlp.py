"""The path of a small network on a CPU: when it can use mlp_kernels.py, and how it calls them."""

import copy
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ...configs import AgentConfig
from ...memory.nest import Nest, leaves, map_leaves
from ..devices import on_device
from ..inputs import Transitions
from ..networks import QNetwork
from ..networks.encoders import Flat, Joined, OneHot
from ..networks.images import Image
from ..networks.scaling import LARGEST_INPUT
from ..rules.base import is_built_in
from ..rules.mean import Mean
from ..rules.q_function import QFunction
from ..snapshot import Verdict
from . import guard
from . import mlp_kernels as kernels
from .conv import by_term, grid_plan
from .llvm import COLUMNS, PANEL, floats
from .plain import TorchPath

if TYPE_CHECKING:
    from ..dqn import DQN, Noises

# Past these sizes, torch's threads and caching win.
MOST_WEIGHTS = 2**19
WIDEST = 2048
NO_MASKS = np.zeros((0, 0), bool)
CPU = torch.device("cpu")
ONLINE, TARGET = 0, 1  # Their rows in `FlatState`.


def is_small(network: QNetwork, config: AgentConfig) -> bool:
    """Return whether the kernels know a network like this."""
    shapes = [parameter.shape for parameter in network.parameters()]
    encoder = network.encoder
    learned = [part for part in _parts_of(encoder) if not isinstance(part, Flat | OneHot)]
    return all([
        config.fused and config.distribution != "implicit",
        not (config.noisy or config.shared_bias or config.recurrent),
        not (config.weight_decay or config.muon),
        not learned or (len(learned) == 1 and _is_plain_grid(learned[0], config)),
        sum(map(math.prod, shapes)) <= MOST_WEIGHTS,
        all(side <= WIDEST for shape in shapes for side in shape),
    ])  # fmt: skip


def _parts_of(encoder: torch.nn.Module) -> list[Any]:
    return list(encoder.parts) if isinstance(encoder, Joined) else [encoder]


def _is_plain_grid(encoder: torch.nn.Module, config: AgentConfig) -> bool:
    if not isinstance(encoder, Image) or encoder.is_picture or len(encoder.layers) > 1:
        return False
    is_plain = not (config.same_padding or config.bfloat16) and config.encoder_grad_scale == 1
    return is_plain and len(next(encoder.parameters())) % PANEL == 0


class MlpPath(TorchPath):
    """Runs the network's passes and the optimizer compiled, and the rule in torch between them.

    For the mean rule, a whole burst of updates is one compiled call.
    """

    def __init__(self, agent: "DQN") -> None:
        network, encoder = agent.online, agent.online.encoder
        self._layers = _table_of_layers(network)
        self._grid, self._row_size, before = None, self._layers.item(0, 0), 0
        for part in _parts_of(encoder):
            if isinstance(part, Image):
                self._grid = grid_plan(part.layers[0], part.size)
                self._row_size += math.prod(part.shape) - self._grid.patches.size * len(
                    self._grid.columns
                )
            before += part.width if self._grid is None else 0
        advantage = len(network.trunk) + len(network.advantage) if network.value else 0
        actions = agent.actions
        parts = np.array(
            [np.cumsum((0, *actions.head_sizes))[:-1], actions.head_sizes, actions.is_smoothed]
        )
        self._head = parts.T.copy(), actions.smoothing, network.head.atoms, advantage, before
        self._slots = 1 + len(self._layers) + bool(advantage) + bool(len(actions.smoothing))
        self._widest = int(self._layers[:, : kernels.AT].max()) + 2  # The last two rows are spare.
        self._few_units = np.zeros((self._slots, self._widest), np.float32)
        self._outputs = network.head.size
        is_flat = len(network.head.shape) == 1
        self._gives_values = is_flat and not network.scaling
        self._columns = 0  # The transitions that the following arrays have room for.
        self._units: list[np.ndarray] = []
        self._work: Any = None
        self._built = guard.blueprint(network)
        self._state = FlatState()
        self._acting, self._parts = Verdict(), Verdict()
        self._rule_as_examined: dict[str, Any] = {}
        self._rule_objection = ""
        self._learning = Verdict(watches_gradients=True)
        self._state.take_in(agent)

    # When it may run

    def _replaced_in_network(self) -> str:
        return (guard.ACTING if self._grid is None else guard.ACTING_ON_GRIDS).replaced()

    def _objection_to_acting(self, agent: "DQN") -> str:
        return (
            self._replaced_in_network()
            or guard.overridden_method(agent, "_predict")
            or self._acting.objection(self._examine_acting, agent, agent.online)
        )

    def _examine_acting(self, agent: "DQN") -> str:
        return (
            guard.changed_layer(agent.online, self._built, "online")
            or self._state.take_in(agent)
            or guard.acts_otherwise(agent, lambda twin, obs: MlpPath(twin)._values(twin, obs))
        )

    def _objection_to_learning(self, agent: "DQN") -> str:
        return (
            self._replaced_in_network()
            or guard.LEARNING.replaced()
            or guard.overridden_method(agent, "_burst", "_update", "_loss", "named_parameters")
            or self._learning.objection(self._examine_learning, agent, agent.online, agent.target)
            or self._state.uneven_steps()
        )

    def _examine_learning(self, agent: "DQN") -> str:
        return (
            guard.changed_layer(agent.target, self._built, "target")
            or guard.unusual_parameter(agent.online)
            or guard.changed_layer(agent.online, self._built, "online")
            or self._state.take_in(agent)
        )

    def _choose_update(self, agent: "DQN") -> tuple[Callable[..., tuple[Tensor, Tensor]], str]:
        """Return the fastest way to learn that equals torch's, and its description."""
        rule = agent.rule
        objection = self._objection_to_learning(agent)
        if type(rule) is Mean and not (objection or guard.MEAN_RULE.replaced()):
            if vars(rule) != self._rule_as_examined:
                self._rule_objection, self._rule_as_examined = (
                    self._examine_rule(agent),
                    dict(vars(rule)),
                )
            if not self._rule_objection:
                return self._whole_burst, "the compiled update, because the network is small"
        if objection := objection or self._parts.objection(self._examine_parts, agent):
            return super().learn, f"plain torch, because {objection}"
        return self._by_parts, f"compiled passes, with the rule {type(rule).__name__} in torch"

    def _examine_parts(self, agent: "DQN") -> str:
        return guard.learns_otherwise(agent, _twin_by_parts, guard.Probe())

    def _examine_rule(self, agent: "DQN") -> str:
        rule: Any = agent.rule
        if rule.shape == "clipped" or any(map(callable, vars(rule).values())):
            return "the kernel has no such loss"
        return guard.learns_otherwise(agent, _twin_whole_burst, copy.copy(rule))

    def describe(self, agent: "DQN") -> str:
        """Say which code the next update will run on, and why."""
        return self._choose_update(agent)[1]

    # Running it

    def values(self, agent: "DQN", obs: Nest, noise: np.ndarray | None) -> np.ndarray:
        """Return the Q-values of a batch of observations."""
        if self._objection_to_acting(agent):
            return super().values(agent, obs, noise)
        return self._values(agent, obs)

    def _values(self, agent: "DQN", obs: Nest) -> np.ndarray:
        network = agent.online
        features = self._features(network, obs)
        out = np.empty((len(features), self._outputs), np.float32)
        weights = self._state.array()[ONLINE]
        kernels.forward_few(
            self._grid, self._layers, self._head, weights, features, self._few_units, out
        )
        if self._gives_values:
            return out
        head = network.head
        if network.prior:
            out += network.prior(on_device(obs, CPU)).numpy()
        if network.scaling:
            mean, deviation, _ = network.scaling.statistics.tolist()
            out = out * deviation + mean
        if len(head.shape) > len(agent.actions.shape):
            return network.values(head.arranged(torch.from_numpy(out))).numpy()
        return out[:, agent.actions.columns] if agent.actions.has_parts else out

    def learn(
        self, agent: "DQN", batch: Transitions, noises: tuple["Noises", ...]
    ) -> tuple[Tensor, Tensor]:
        """Make an update for each of `noises`. Returns the mean loss, and each row's error."""
        return self._choose_update(agent)[0](agent, batch, noises)

    def _whole_burst(
        self, agent: "DQN", batch: Transitions, noises: tuple["Noises", ...]
    ) -> tuple[Tensor, Tensor]:
        size = len(batch.action) // len(noises)
        errors = np.empty(len(batch.action), np.float32)
        legal = NO_MASKS if batch.next_legal is None else np.ascontiguousarray(batch.next_legal)
        legal = legal[:, None] if legal.ndim == 2 else legal
        rule: Any = agent.rule
        of_rule = (np.inf, 2) if rule.shape == "squared" else (rule.threshold, 1)
        self._make_room(size, passes=3)
        loss = kernels.burst(
            self._grid, self._layers, self._head, self._state.array(), self._state.steps.item(0),
            _settings(agent, *of_rule, rule.double_q), size, *self._units[:3], *self._work,
            self._features(agent.online, batch.obs), batch.action.reshape(len(errors), -1),
            batch.reward,
            self._features(agent.target, batch.next_obs), batch.discount, batch.weight, legal,
            errors,
        )  # fmt: skip
        self._state.steps += len(noises)
        return torch.from_numpy(np.array(loss, np.float32)), torch.from_numpy(errors)

    def _by_parts(
        self, agent: "DQN", batch: Transitions, noises: tuple["Noises", ...]
    ) -> tuple[Tensor, Tensor]:
        parts = on_device(batch, agent.device).split(len(noises))
        losses, errors = zip(*(self._update(agent, part) for part in parts), strict=True)
        if len(parts) == 1:
            return losses[0], errors[0]
        return torch.stack(losses).mean(), torch.cat(errors)

    def _update(self, agent: "DQN", batch: Transitions) -> tuple[Tensor, Tensor]:
        """Do what `DQN._update` does."""
        online = CompiledQFunction(self, agent.online, ONLINE, is_built_in(agent.rule))
        target = CompiledQFunction(self, agent.target, TARGET, is_built_in(agent.rule))
        loss, errors = agent._loss(online, target, batch)
        has_weights = agent.rule._parameters or agent.rule._modules
        parameters = [*self._state.parameters, *(agent.rule.parameters() if has_weights else ())]
        for tensor in parameters:
            tensor.grad = None
        loss.backward()
        gradient = self._gradient(online.passes)
        if gradient is not None and all(parameter.grad is None for parameter in parameters):
            step = self._state.steps.item(0) + 1
            kernels.optimize(self._state.array(), gradient, step, _settings(agent))
            self._state.steps += 1
        else:  # The rule has weights of its own, or has reached the network's through torch.
            if gradient is not None:
                self._state.add_to_grads(torch.from_numpy(gradient.copy()))
            named = agent.named_parameters().items()
            agent.optimizer.step({name: p for name, p in named if p.grad is not None})
        return loss.detach(), errors.detach()

    def outputs(self, network: QNetwork, row: int, obs: Nest, slot: int) -> tuple[Any, ...] | None:
        """Return the features, units and outputs of a pass, or None if torch has to do it."""
        if any(leaf.requires_grad or not len(leaf) for leaf in leaves(obs)):
            return None
        features = self._features(network, map_leaves(Tensor.numpy, obs))
        if features.shape[1] != self._row_size:  # The kernels check no bounds.
            return None
        self._make_room(len(features), slot + 1)
        out = np.empty((len(features), network.head.size), np.float32)
        units = self._units[slot]
        kernels.forward(*self._network(row), features, self._work.scratch[0], units, out)
        return features, units, torch.from_numpy(out)

    def _gradient(self, passes: list[tuple[Any, ...]]) -> np.ndarray | None:
        total = None
        for features, units, outputs in passes:
            if outputs.grad is not None:
                earlier = None if total is None else total.copy()
                for_outputs = np.ascontiguousarray(outputs.grad.numpy())
                kernels.backward(*self._network(ONLINE), features, units, for_outputs, *self._work)
                total = self._work.gradient if earlier is None else earlier + self._work.gradient
        return total

    def _network(self, row: int) -> tuple[Any, ...]:
        return self._grid, self._layers, self._head, self._state.array()[row]

    def _features(self, network: QNetwork, obs: Nest) -> np.ndarray:
        """Return a row for each observation: its parts' features, with any grid as it is."""
        encoder = network._modules["encoder"]  # As an attribute, torch takes long to find it.
        if type(encoder) is Flat and not (encoder.scaling or encoder.pixels):
            return np.array(obs.reshape(len(obs), -1), np.float32, order="C")
        if not isinstance(encoder, Joined):
            return _features_of(encoder, obs)
        return np.concatenate([_features_of(*pair) for pair in encoder.pairs(obs)], axis=1)

    def _make_room(self, size: int, passes: int) -> None:
        widest = self._widest
        if _padded(size) > self._columns:
            self._columns, self._units = _padded(size), []
            self._work = kernels.Workspace(
                deltas=_zeros(self._slots + 1, widest, self._columns),
                flipped=_zeros(self._columns, _padded(widest - 2)),
                scratch=_zeros(widest, _padded(widest - 2)),
                gradient=_zeros(self._state.array().shape[1]),
            )
        while len(self._units) < passes:
            self._units.append(_zeros(2, self._slots, widest, self._columns))


class CompiledQFunction(QFunction):
    """Starts torch's graph at the outputs, and keeps the passes that need a gradient."""

    def __init__(self, path: MlpPath, network: QNetwork, row: int, is_standardized: bool) -> None:
        super().__init__(network, learns=row == ONLINE, is_standardized=is_standardized)
        self.passes: list[tuple[Any, ...]] = []
        self._path = path
        self._row = row

    def _forward(self, obs: Nest, noise: Tensor | None) -> Tensor:
        learns = torch.is_grad_enabled()
        # A pass with no gradient may use the first units, since nothing comes back to them.
        done = self._path.outputs(self.network, self._row, obs, learns * (1 + len(self.passes)))
        if done is None:
            return super()._forward(obs, noise)
        flat, network = done[-1], self.network
        if learns:
            self.passes.append(done)
            flat = flat.requires_grad_().clone()  # A rule may change it in place.
        outputs = self.head.arranged(flat + network.prior(obs) if network.prior else flat)
        return (
            network.scaling(outputs) if network.scaling and not self._is_standardized else outputs
        )


def _features_of(encoder: Any, obs: np.ndarray) -> np.ndarray:
    """Do what an encoder does, up to any convolution."""
    count = len(obs)
    if isinstance(encoder, OneHot):
        ones = np.zeros((count, encoder.width), np.float32)
        places = obs.reshape(count, -1).astype(np.int64) + encoder.offsets.numpy()
        if places.min() < 0 or places.max() >= encoder.width:
            raise ValueError("obs holds a value that is outside its discrete space")
        ones[np.arange(count)[:, None], places] = 1
        return ones
    is_grid = isinstance(encoder, Image)
    rows = obs.transpose(encoder.axis_order) if is_grid else obs
    if scaling := encoder.scaling:
        rows = (rows.reshape(-1, len(scaling.mean)) - scaling.mean.numpy()) * scaling.gain.numpy()
        rows = np.minimum(np.maximum(rows, -LARGEST_INPUT), LARGEST_INPUT)
    rows = np.array(rows, np.float32, order="C").reshape(count, -1)
    if is_grid:
        return np.log1p(rows) if encoder.takes_log else rows
    return (
        (rows - encoder.pixels[0]) / encoder.pixels[1] if encoder.pixels and not scaling else rows
    )


def _twin_by_parts(twin: "DQN", *arguments: Any) -> tuple[Tensor, Tensor]:
    return MlpPath(twin)._by_parts(twin, *arguments)


def _twin_whole_burst(twin: "DQN", *arguments: Any) -> tuple[Tensor, Tensor]:
    return MlpPath(twin)._whole_burst(twin, *arguments)


def _table_of_layers(network: QNetwork) -> np.ndarray:
    at = sum(parameter.numel() for parameter in network.encoder.parameters())
    rows: list[list[int]] = []
    layers: Any = [*network.trunk, *network.advantage, *(network.value or ())]
    for layer in layers:
        starts_value = network.value and layer is network.value[0]
        source = len(network.trunk) if starts_value else len(rows)
        kind = kernels.NORMED if layer.norm else kernels.RELU if layer.is_hidden else kernels.LINEAR
        rows.append([layer.weight.shape[1], len(layer.weight), at, source, kind])
        at += sum(parameter.numel() for parameter in layer.parameters())
    return np.array(rows)


def _settings(agent: "DQN", *of_rule: float) -> np.ndarray:
    config = agent.optimizer.config
    return np.array([
        agent.learning_rate, config.optimizer_eps, config.max_grad_norm or np.inf,
        config.optimizer == "adam", config.rmsprop_decay, config.optimizer == "rmsprop", *of_rule,
    ])  # fmt: skip


def _padded(columns: int) -> int:
    """Make room for whole tiles, and a cache line more, so that rows share no cache set."""
    return -(-columns // COLUMNS) * COLUMNS + 16


def _zeros(*shape: int) -> np.ndarray:
    array = floats(*shape)
    array.fill(0)
    return array


class FlatState:
    """Holds an agent's tensors as views of one array, which torch and the kernels share."""

    def __init__(self) -> None:
        self._flat = torch.zeros(0)  # A row each for online, target, means and squares.
        self._array = self._flat.numpy()
        self._address = 0
        self.steps = np.zeros(0, np.float32)  # The updates that each parameter has had.
        self.parameters: list[Tensor] = []  # The online network's.
        self._views: list[Tensor] = []

    def __reduce__(self) -> Any:
        """Start a copy afresh.

        The tensors of an agent's copy are no views of this array.
        """
        return FlatState, ()

    def array(self) -> np.ndarray:
        """Return the array, of shape (4, weights)."""
        if self._flat.data_ptr() != self._address:  # `share_memory` moves all views together.
            self._array = self._flat.numpy()
            self._address = self._flat.data_ptr()
        return self._array

    def add_to_grads(self, gradient: Tensor) -> None:
        """Add a flat gradient to the `grad` of each parameter."""
        for parameter, view in zip(self.parameters, self._views_of(gradient), strict=True):
            own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = own.add_(view)

    def _views_of(self, row: Tensor) -> list[Tensor]:
        shapes = [parameter.shape for parameter in self.parameters]
        places = zip(row.split([shape.numel() for shape in shapes]), shapes, strict=True)
        return [by_term(at, shape) if len(shape) == 4 else at.view(shape) for at, shape in places]

    def uneven_steps(self) -> str:
        """Object if Adam would correct the parameters' averages by different amounts."""
        is_even = len(set(self.steps.tolist())) == 1
        return "" if is_even else "some layers have had fewer updates than others"

    def take_in(self, agent: "DQN") -> str:
        """Make the agent's tensors views of the array if they are not, or else object."""
        online = dict(agent.online.named_parameters("online", remove_duplicate=False))
        target = list(agent.target.parameters())
        if list(map(_kind, online.values())) != list(map(_kind, target)):
            return "the two networks have different layers"
        weights = [*online.values(), *target]
        if len(set(map(Tensor.data_ptr, weights))) < len(weights):
            return "some weights are shared between layers or networks"
        self.parameters = list(online.values())
        with torch.inference_mode(False), torch.no_grad():
            averages = [agent.optimizer.averages_of(*named) for named in online.items()]
            means, squares, steps = map(list, zip(*averages, strict=True))
            tensors = [*weights, *means, *squares, *steps]
            if not (self._views and all(map(Tensor.is_set_to, tensors, self._views))):
                self._move(tensors)
        return ""

    def _move(self, tensors: list[Tensor]) -> None:
        """Move them to a new array, since a caller may have kept a view of the old one's values."""
        self._flat = torch.from_numpy(floats(4, sum(map(Tensor.numel, self.parameters))))
        self.steps = np.zeros(len(self.parameters), np.float32)
        self._views = [view for row in self._flat for view in self._views_of(row)]
        self._views += torch.from_numpy(self.steps).unbind()
        for tensor, view in zip(tensors, self._views, strict=True):
            tensor.data = view.copy_(tensor)


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device
