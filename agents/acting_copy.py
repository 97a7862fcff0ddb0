"""A copy of an agent that can act on one thread while the agent learns on another."""

import copy
from typing import Any

import torch
from torch import Tensor

from .copying import Detaching, foreign_hooks
from .dqn import DQN
from .guard import Snapshot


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
        with Detaching():
            self.agent = copy.deepcopy(self._original, {id(part): part for part in self._shared()})
        self._snapshot = Snapshot((online,), watches_gradients=False)
        self._pairs = list(zip(self.agent.online.tensors, online.tensors, strict=True))

    def _shared(self) -> list[Any]:
        """What acting does not change, and what may be impossible to copy."""
        original = self._original
        return [original.rule, *foreign_hooks(original.online), *foreign_hooks(original.target)]

    def state_dict(self) -> dict[str, Tensor]:
        """The copy's weights, or nothing if there is no copy yet."""
        return {} if self.agent is self._original else self.agent.online.state_dict()

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """The inverse of `state_dict`."""
        if state:
            self.refresh()
            self.agent.online.load_state_dict(state)
