"""The step that the built-in rules share: looking up what the next state is worth."""

import torch
from torch import Tensor

from ..inputs import Transitions
from .q_function import QFunction


@torch.no_grad()
def next_outputs(online: QFunction, target: QFunction, batch: Transitions, double: bool) -> Tensor:
    """The target network's outputs for the best legal action in each next state.

    With `double`, the online network chooses that action (van Hasselt et al. 2016).
    """
    online_values = online(batch.next_obs) if double else None
    outputs = target.outputs(batch.next_obs)  # It comes last, as another thread may be at it.
    values = target.values(outputs) if online_values is None else online_values
    if batch.next_legal is not None:
        values = values.masked_fill(~batch.next_legal, -torch.inf)
    return of_action(outputs, values.argmax(dim=1))


def of_action(outputs: Tensor, action: Tensor) -> Tensor:
    """From (rows, actions) to (rows,), or from (rows, actions, atoms) to (rows, atoms)."""
    index = action[:, None] if outputs.ndim == 2 else action[:, None, None]
    return outputs.gather(1, index.expand(-1, 1, *outputs.shape[2:])).squeeze(1)
