"""Keeping a fast path from running unless it equals torch.

An edit to the source shows in a self-check, which runs both paths on copies of the agent. A change
at run time shows as a replaced function, layer or hook. Each check returns its objection in words,
or "" if it has none.
"""

import copy
import functools
import inspect
import operator
from collections.abc import Callable
from pathlib import Path
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...memory.nest import Nest
from .. import optimizers
from ..inputs import Transitions
from ..networks import encoders, heads, images, layers, q_network, scaling
from ..rules import Rule, bootstrap, mean, q_function
from ..snapshot import BOOKKEEPING, GLOBAL_HOOKS, HOOKS, TENSOR_HOOKS
from .plain import TorchPath

if TYPE_CHECKING:
    from ..dqn import DQN

AGENTS = Path(__file__).parents[1]
ROWS = 13
TOLERANCE = 2e-3  # Of a tensor's norm. Rounding stays far below it.
DISAGREES = "torch and the compiled code give different results, as after an edit to the source"
_verdicts: dict[str, str] = {}  # The source cannot change while a process runs.


# Self-checks


def self_check(subject: object, fast: Callable[[], Any], plain: Callable[[], Any]) -> str:
    """Object unless both functions give the same tensors. Each subject is checked only once."""
    key = repr(subject)
    if key not in _verdicts:
        with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
            try:
                pairs = zip(plain(), fast(), strict=True)
                agrees = all((a - b).norm() <= TOLERANCE * a.norm() + 1e-7 for a, b in pairs)
            except Exception:  # The plain path will raise it again, where it belongs.
                agrees = False
        _verdicts[key] = "" if agrees else DISAGREES
    return _verdicts[key]


def acts_otherwise(agent: "DQN", values: Callable[["DQN", Nest], np.ndarray]) -> str:
    """Object unless `values` gives torch's Q-values."""

    def by(function: Callable[["DQN", Nest], np.ndarray]) -> list[Tensor]:
        obs = encoders.random_batch(agent.observation_space, np.random.default_rng(0), ROWS)
        return [torch.from_numpy(function(_twin(agent, agent.rule), obs))]

    def plain(twin: "DQN", obs: Nest) -> np.ndarray:
        return TorchPath().values(twin, obs, None)

    return self_check(("acting", _subject(agent)), lambda: by(values), lambda: by(plain))


def learns_otherwise(agent: "DQN", learn: Callable[..., tuple[Tensor, Tensor]], rule: Rule) -> str:
    """Object unless `learn` makes torch's updates by this rule."""

    def by(function: Callable[..., tuple[Tensor, Tensor]]) -> list[Tensor]:
        rng, results = np.random.default_rng(0), []
        for scale, has_masks in ((1, True), (1e4, False), (1e-3, False)):
            twin = _twin(agent, copy.copy(rule))
            before = [weight.detach().clone() for weight in twin.online.parameters()]
            batch = _random_batch(agent, rng, scale, has_masks)
            loss, errors = function(twin, batch, (twin._draw_noises(ROWS),))
            moves = zip(twin.online.parameters(), before, strict=True)
            results += [loss, errors.asinh(), *(new.detach() - old for new, old in moves)]
            # A rule that counts or remembers may change its mind later.
            assert vars(twin.rule) == vars(rule)
        return results

    subject = (
        "learning",
        _subject(agent),
        type(rule),
        vars(rule).get("shape"),
        vars(rule).get("double_q"),
    )
    return self_check(subject, lambda: by(learn), lambda: by(TorchPath().learn))


class Probe(Rule):
    """A rule whose loss depends on every output of both networks."""

    def loss(self, online: Any, target: Any, batch: Transitions) -> tuple[Tensor, Tensor]:
        _ = batch.next_legal  # It takes no maximum, and says so by looking at the mask.
        differences = (online.outputs(batch.obs) - target.outputs(batch.next_obs)).flatten(1)
        return (differences**2).mean(dim=1), differences.sum(dim=1)


def _subject(agent: "DQN") -> tuple[Any, ...]:
    config = agent.optimizer.config
    of_optimizer = (
        config.optimizer,
        config.optimizer_eps,
        config.rmsprop_decay,
        config.max_grad_norm,
    )
    return (
        list(map(repr, agent.online.modules())),
        _shapes(agent.online),
        agent.actions.head_sizes,
        agent.actions.is_smoothed.tolist(),
        of_optimizer,
    )


def _shapes(network: nn.Module) -> list[torch.Size]:
    return [parameter.shape for parameter in network.parameters()]


def _twin(agent: "DQN", rule: Rule) -> "DQN":
    """Copy an agent, and give it weights and an optimizer's state in which any fault would show."""
    twin, generator = copy.copy(agent), torch.Generator().manual_seed(0)
    twin.online, twin.target = copy.deepcopy(agent.online), copy.deepcopy(agent.online)
    for network in (twin.online, twin.target):
        for layer in network.modules():
            if isinstance(layer, scaling.InputScaling):
                layer.mean.fill_(0.5), layer.gain.fill_(8)
            elif isinstance(layer, scaling.ValueScaling):
                layer.statistics.copy_(torch.tensor([0.5, 2, 1]))
    twin.rule, twin.optimizer = rule, optimizers.Optimizer(agent.optimizer.config)
    twin.learning_rate = 0.1
    for network in (twin.online.requires_grad_(), twin.target.requires_grad_(False)):
        for weight in network.parameters():
            scale = weight[0].numel() ** -0.5
            weight.data = torch.empty_like(weight).copy_(
                torch.randn(weight.shape, generator=generator) * scale
            )
    for name, weight in twin.online.named_parameters("online"):
        averages = twin.optimizer.averages_of(name, weight)
        averages.square.fill_(0.01)
        averages.steps.fill_(100)
    return twin


def _random_batch(agent: "DQN", rng: np.random.Generator, scale: float, masks: bool) -> Transitions:
    shape, possible = (ROWS, *agent.actions.shape), agent.actions.legal(None, ROWS)
    action = agent.actions.random(rng, ROWS, possible)
    legal = (rng.random(shape) < 0.5) | (np.arange(shape[-1]) == action[..., None])
    legal &= True if possible is None else possible
    random_obs = functools.partial(encoders.random_batch, agent.observation_space, rng, ROWS)
    terminated, truncated = rng.random((2, ROWS)) < 0.3
    reward, discount, weight = np.array(
        [scale * rng.normal(size=ROWS), *rng.random((2, ROWS))], np.float32
    )
    return Transitions(
        random_obs(), action, reward, random_obs(), discount * ~terminated,
        weight, legal if masks else None, terminated, truncated, {}, {}, legal if masks else None,
    )  # fmt: skip


# Changes at run time


class Functions:
    """Functions as they were when Relive was imported, each given as its owner and its name."""

    def __init__(self, *places: tuple[Any, str]) -> None:
        self._owners = [owner for owner, _ in places]
        self._names = [name for _, name in places]
        self._originals = list(map(getattr, self._owners, self._names))

    def replaced(self) -> str:
        """Object if someone has put another function in the place of one."""
        current = list(map(getattr, self._owners, self._names))
        if current == self._originals:
            return ""
        first = list(map(operator.is_, current, self._originals)).index(False)
        return f"{self._owners[first].__name__}.{self._names[first]} has been replaced"


def _defined_in(*owners: ModuleType | type) -> list[tuple[Any, str]]:
    return [
        (owner, name)
        for owner in owners
        for name, value in vars(owner).items()
        if isinstance(value, FunctionType) and name != "__init__"
    ]


_CONVOLVING = [
    *_defined_in(images.Image),
    *[(images.Image, name) for _, name in _defined_in(images.Pixels)],
    *[(nn.Conv2d, name) for name in ("__call__", "forward", "_conv_forward")],
    (images, "with_differences"),
    (F, "conv2d"),
]
_ACTING = [
    *[(layers.Dense, name) for name in ("__call__", "forward")],
    *[(q_network.QNetwork, name) for name in ("__call__", "forward", "values", "features")],
    *[(q_network.QNetwork, name) for name in ("outputs_from", "_streams")],
    (q_network, "_through"),
    *[(head, "outputs") for head in (heads.Head, heads.PartsHead)],
    *[(layer, "forward") for layer in (scaling.InputScaling, scaling.ValueScaling)],
    (nn.LayerNorm, "forward"),
    *[(encoder, "forward") for encoder in (encoders.Flat, encoders.OneHot, encoders.Joined)],
    (F, "linear"),
]
CONVOLVING = Functions(*_CONVOLVING)
ACTING = Functions(*_ACTING)
ACTING_ON_GRIDS = Functions(*_ACTING, *_CONVOLVING)
RMSPROP = Functions((optimizers, "rmsprop"))
LEARNING = Functions(*_defined_in(optimizers, optimizers.Optimizer), (torch.Tensor, "backward"))
MEAN_RULE = Functions(
    *_defined_in(
        mean, mean.Mean, bootstrap.TDRule, heads.Head, heads.PartsHead, q_function.QFunction
    ),
    (F, "huber_loss"),
    (F, "mse_loss"),
)


def overridden_method(agent: "DQN", *names: str) -> str:
    """Object if a subclass or an assignment has replaced one of these methods of a DQN."""
    for name in names:
        if not _is_from_dqn(getattr(getattr(agent, name), "__func__", None)):
            return f"DQN.{name} has been replaced"
    return ""


@functools.lru_cache(64)
def _is_from_dqn(function: Any) -> bool:
    return isinstance(function, FunctionType) and inspect.getfile(function) == str(
        AGENTS / "dqn.py"
    )


def blueprint(network: nn.Module) -> dict[str, Any]:
    """Return all that decides what each layer computes, but for the values of its weights."""

    def describe(layer: nn.Module) -> Any:
        attributes = {k: repr(v) for k, v in vars(layer).items() if k not in BOOKKEEPING}
        parameters = [
            (name, type(tensor), tensor.shape, tensor.dtype, tensor.device)
            for name, tensor in layer.named_parameters(recurse=False)
        ]
        return type(layer), attributes, parameters

    return {name: describe(layer) for name, layer in network.named_modules(remove_duplicate=False)}


def changed_layer(network: nn.Module, built: dict[str, Any], title: str) -> str:
    """Object to a hook, and to any departure from the blueprint with which it was built."""
    if any(GLOBAL_HOOKS):
        return "there is a hook on all torch modules"
    now = blueprint(network)
    for name in built | now:
        if built.get(name) != now.get(name):
            return f"{_path(title, name)} has been changed"
    for name, layer in network.named_modules():
        if any(getattr(layer, hooks) for hooks in HOOKS):
            return f"{_path(title, name)} has a hook"
    return ""


def unusual_parameter(network: nn.Module) -> str:
    """Object to a parameter that is frozen or has a hook on its gradient."""
    for name, parameter in network.named_parameters("online"):
        if not parameter.requires_grad:
            return f"{name} is frozen"
        if any(getattr(parameter, hooks) for hooks in TENSOR_HOOKS):
            return f"{name} has a hook"
    return ""


def _path(title: str, name: str) -> str:
    return f"{title}.{name}" if name else title
