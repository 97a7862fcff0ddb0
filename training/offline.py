"""A loop that only learns, from the transitions that the memory started with."""

from .envs.player import Episode
from .loop import Loop


class Offline(Loop):
    """Each of its steps is one update."""

    def take_step(self) -> list[Episode]:
        """Make one update. No env is stepped, so no episode ends."""
        run = self.run
        run.counters.step += 1
        self.update_target(run.step)
        self.learn(1)
        return []

    def epsilon(self, step: int) -> None:
        """It never acts."""
