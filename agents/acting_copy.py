"""A copy of an agent that can act on one thread while the agent learns on another."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .dqn import DQN
from .guard import HOOKS, Snapshot


class ActingCopy:
    """`agent` has the weights that the original had at the last `refresh`.

    Until the first one, it is the original itself.
    """

    def __init__(self, original: DQN) -> None:
        self.agent = original
        self._original = original
        self._snapshot: Snapshot | None = None
        self._pairs: list[tuple[Tensor, Tensor]] = []

    def refresh(self) -> None:
        """Take the original's weights, and any change that has been made to its layers."""
        online = self._original.online
        if self._snapshot and self._snapshot.matches((online,)):
            with torch.no_grad():
                for ours, theirs in self._pairs:
                    ours.copy_(theirs)
            return
        with _Detaching():
            self.agent = copy.deepcopy(self._original, {id(part): part for part in self._shared()})
        self._snapshot = Snapshot((online,), watches_gradients=False)
        self._pairs = list(zip(self.agent.online.tensors, online.tensors, strict=True))

    def _shared(self) -> list[Any]:
        """What acting does not change, and what may be impossible to copy."""
        layers = [*self._original.online.modules(), *self._original.target.modules()]
        hooks = [h for layer in layers for name in HOOKS for h in getattr(layer, name).values()]
        # A hook that is a layer's own method must be bound to the copy of that layer.
        others = [h for h in hooks if not isinstance(getattr(h, "__self__", None), nn.Module)]
        return [self._original.rule, *others]

    def state_dict(self) -> dict[str, Tensor]:
        """The copy's weights, or nothing if there is no copy yet."""
        return {} if self.agent is self._original else self.agent.online.state_dict()

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """The inverse of `state_dict`."""
        if state:
            self.refresh()
            self.agent.online.load_state_dict(state)


class _Detaching(TorchFunctionMode):
    """A network may keep activations from its last pass, and torch refuses to copy those."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach()
        return function(*args, **kwargs or {})
