"""An n-step horizon and a discount that anneal."""

from ...memory import Batch
from .. import schedules
from .plain import Source


class Annealed(Source):
    """A memory makes its windows as it samples, so old rows get the new horizon too."""

    def draw(self, rows: int, step: int) -> Batch:
        for memory in self.memories:
            memory.n_step, memory.gamma = schedules.horizon(self._config, step)
        return self._inner.draw(rows, step)
