"""An agent's weights and optimizer state in one array, as fused.py reads them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .convolutions import by_term
from .tiles import floats


class FlatState:
    """The agent's tensors become views of the array, so torch and fused.py see the same numbers."""

    def __init__(self) -> None:
        self._flat = torch.zeros(0)  # A row each for online, target, means and squares.
        self._array = self._flat.numpy()
        self._address = 0
        self._steps = np.zeros(0, np.float32)  # Of each parameter.
        self._views: list[Tensor] = []

    def __reduce__(self) -> Any:
        """The tensors of an agent's copy are no views of this array."""
        return FlatState, ()

    def array(self) -> np.ndarray:
        """Of shape (4, weights)."""
        if self._flat.data_ptr() != self._address:  # `share_memory` moves all views together.
            self._array = self._flat.numpy()
            self._address = self._flat.data_ptr()
        return self._array

    def steps(self) -> np.ndarray:
        """The number of updates that each parameter has had."""
        return self._steps

    def uneven_steps(self) -> str:
        """Objects if Adam would correct the parameters' averages by different amounts."""
        is_even = len(set(self._steps.tolist())) == 1
        return "" if is_even else "some layers have had fewer updates than others"

    def take_in(self, agent: Any) -> str:
        """Make the agent's tensors views of the array if they are not, or else object."""
        online = dict(agent.online.named_parameters("online", remove_duplicate=False))
        target = list(agent.target.parameters())
        if list(map(_kind, online.values())) != list(map(_kind, target)):
            return "the two networks have different layers"
        weights = [*online.values(), *target]
        if len(set(map(Tensor.data_ptr, weights))) < len(weights):
            return "some weights are shared between layers or networks"
        with torch.inference_mode(False), torch.no_grad():
            averages = [agent._optimizer.averages_of(*named) for named in online.items()]
            means, squares, steps = map(list, zip(*averages, strict=True))
            tensors = [*weights, *means, *squares, *steps]
            if not (self._views and all(map(Tensor.is_set_to, tensors, self._views))):
                self._move(tensors, [weight.shape for weight in target])
        return ""

    def _move(self, tensors: list[Tensor], shapes: list[torch.Size]) -> None:
        """The array is a new one, since a caller may have kept a view of the old one's values."""
        sizes = [shape.numel() for shape in shapes]
        self._flat = torch.from_numpy(floats(4, sum(sizes)))
        self._steps = np.zeros(len(shapes), np.float32)
        self._views = [
            by_term(place, shape) if len(shape) == 4 else place.view(shape)
            for row in self._flat
            for place, shape in zip(row.split(sizes), shapes, strict=True)
        ]
        self._views += torch.from_numpy(self._steps).unbind()
        for tensor, view in zip(tensors, self._views, strict=True):
            tensor.data = view.copy_(tensor)


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device
