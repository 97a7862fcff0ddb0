"""What `train` returns."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..agents import DQN
from ..memory import ReplayMemory
from .runs.summary import CUT, is_cut

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True)
class Result:
    """A finished run.

    Attributes:
        agent: The agent that was scored.
        memory: The replay memory, as the run left it.
        summary: The content of summary.json, such as `score`, `steps` and `diagnoses`.
        folder: Where the model, the metrics and the checkpoint are.

    Examples:
        >>> from relive.training import train
        >>> result = train("CartPole-v1", steps=2_000, quiet=True)
        >>> result.summary["steps"]
        2000
        >>> result.plot().savefig("curves.svg")
    """

    agent: DQN
    memory: ReplayMemory
    summary: dict[str, Any]
    folder: Path

    def __repr__(self) -> str:
        score = self.summary.get("score")
        return (
            f"Result(env={self.summary.get('env')!r}, steps={self.summary.get('steps')}, "
            f"score={score if score is None else format(score, '.6g')}"
            f"{CUT * is_cut(self.summary)}, "
            f"folder={str(self.folder)!r})"
        )

    def plot(self) -> "Figure":
        """The run's curves, as a Matplotlib figure. A notebook shows it."""
        from .runs import plots

        return plots.draw_runs([self.folder])
