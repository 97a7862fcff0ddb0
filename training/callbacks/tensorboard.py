"""Every logged number as a TensorBoard event."""

import importlib.util
from typing import Any

from ..errors import RunError
from ..run import Run
from .base import Callback


class TensorBoard(Callback):
    """Writes to tensorboard/ in the run's folder."""

    def __init__(self) -> None:
        if not importlib.util.find_spec("tensorboard"):
            raise RunError("tensorboard needs a package: pip install 'relive-rl[tensorboard]'")
        self._writer: Any = None

    def on_start(self, run: Run) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Purging hides the events that a killed run wrote after its last checkpoint.
        self._writer = SummaryWriter(run.folder / "tensorboard", purge_step=run.step + 1)

    def on_log(self, run: Run, line: dict[str, Any]) -> None:
        for name, value in line.items():
            if name != "step" and isinstance(value, int | float):
                self._writer.add_scalar(name, value, line["step"])

    def close(self) -> None:
        """Write the last events."""
        if self._writer:
            self._writer.close()
