"""The training loop: act, remember, learn. All else that happens in a run is a callback."""

import dataclasses
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from ..agents import DQN, Explorer
from ..configs import Config
from . import schedules
from .envs.player import Episode, Player
from .sampling import Sampler


@dataclasses.dataclass
class Counters:
    """How far a run has come."""

    step: int = 0
    updates: int = 0
    target_updates: int = 0
    loss_sum: Any = 0.0  # Since the last log line. On a GPU it stays there until it is read.
    loss_count: int = 0
    longest_episode: int = 0

    def count_updates(self, updates: int, mean_loss: Tensor) -> None:
        """Add a burst of updates."""
        self.updates += updates
        loss = mean_loss.item() if mean_loss.is_cpu else mean_loss
        self.loss_sum = self.loss_sum + loss * updates
        self.loss_count += updates


class Loop:
    """Acts and learns in turn. `Offline`, `Overlap` and `ApeX` are the other loops."""

    def __init__(
        self, config: Config, agent: DQN, player: Player, sampler: Sampler, explorer: Explorer
    ) -> None:
        self.config = config
        self.agent = agent
        self.player = player
        self.sampler = sampler
        self.explorer = explorer
        self.memory = sampler.memories[0]
        self.counters = Counters()

    def take_step(self) -> list[Episode]:
        """Step every copy of the env once, and do what falls due. Returns the ended episodes."""
        before = self.counters.step
        after = before + self.config.num_envs
        # The env's wrapper puts the transitions in the memory.
        episodes = self.player.play(self.agent, self.explorer, before)
        self.counters.step = after
        self.update_target(after)
        self.learn(schedules.updates_due(self.config, before, after))
        return episodes

    def update_target(self, step: int) -> None:
        """Make the updates of the target network that have fallen due by that step."""
        while self.counters.target_updates < step // self.config.target_every:
            self.agent.update_target()
            self.counters.target_updates += 1

    def learn(self, updates: int) -> None:
        """Make that many updates, and draw as many of their batches at once as is exact."""
        while updates:
            together = min(updates, self.sampler.most_updates())
            batch = self.sampler.sample(together, self.counters.step)
            errors = self.agent.learn(batch, together)
            self.sampler.report(batch.key, errors)
            self.counters.count_updates(together, self.agent.loss)
            updates -= together

    def epsilon(self, step: int) -> float | None:
        """Return the chance of a random action, or None if the run has no such thing."""
        return None if self.config.explorer else schedules.epsilon(self.config, step)

    # The rest matters only to a loop that has work under way between its steps.

    may_learn_next = True  # Whether the next step may begin an update.
    is_in_an_update = False  # Whether the caller runs beside the steps, and not between them.
    has_failed_cleanly = False  # Whether an error has left a state that is fit to save.
    error: BaseException | None = None  # From such work. It ends the run after this step.

    def running(self) -> AbstractContextManager[object]:
        """Keep any helpers at work for as long as the context lasts."""
        return nullcontext()

    def finish(self, may_learn: bool) -> None:
        """Make the updates that are still due after the last step."""

    def wait(self) -> None:
        """Return once nothing is using the agent."""

    def state_dict(self) -> dict[str, Any]:
        """Return the work that has been begun and not finished."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""

    def close(self) -> None:
        """End any thread that the loop has started."""


class Offline(Loop):
    """Learns from logged data alone. Each step is one update."""

    def take_step(self) -> list[Episode]:
        """Make one update. No env is stepped, so no episode ends."""
        self.counters.step += 1
        self.update_target(self.counters.step)
        self.learn(1)
        return []

    def epsilon(self, step: int) -> None:
        """Return None, since nothing acts."""
