"""The training loop: act, remember, learn. All else that happens in a run is a callback."""

from typing import Any

from . import schedules
from .envs.player import Episode
from .run import Run


class Loop:
    """Acts and learns in turn. `overlap.py`, `offline.py` and `actors/` have the other loops."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def train(self) -> None:
        """Take steps until the run has had all of them, or something stops it."""
        run = self.run
        run.notify("on_start")
        while not run.is_over:
            for episode in self.take_step():
                run.notify("on_episode", episode)
            run.notify("on_step")

    def take_step(self) -> list[Episode]:
        """Step every copy of the env once, and do what falls due. Returns the ended episodes."""
        run = self.run
        config = run.config
        before = run.step
        after = before + config.num_envs

        epsilon = schedules.epsilon(config, before)
        actions = run.player.choose(run.agent, epsilon, noise=True)
        episodes = run.player.step(actions)  # The env's wrapper puts the transitions in the memory.
        run.counters.step = after

        self.update_target(after)
        self.learn(schedules.updates_due(config, before, after))
        return episodes

    def update_target(self, step: int) -> None:
        """Make the updates of the target network that have fallen due by that step."""
        run = self.run
        while run.counters.target_updates < step // run.config.target_every:
            run.agent.update_target()
            run.counters.target_updates += 1

    def learn(self, updates: int) -> None:
        """Make that many updates, drawing as many of their batches at once as the source allows."""
        run = self.run
        while updates:
            together = min(updates, run.source.most_updates())
            batch = run.source.sample(together, run.step)
            errors = run.agent.learn(batch, together)
            run.source.report(batch.key, errors)
            run.counters.count_updates(together, run.agent.loss)
            updates -= together

    def epsilon(self, step: int) -> float | None:
        """The chance of a random action, for those who report it."""
        return schedules.epsilon(self.run.config, step)

    # The rest matters only to a loop that has work under way between its steps.

    may_learn_next = True  # Whether the next step may begin an update.
    is_in_an_update = False  # Whether the caller runs beside the steps, and not between them.
    has_failed_cleanly = False  # Whether an error has left a state that is fit to save.

    def wait(self) -> None:
        """Return once nothing is using the agent."""

    def state_dict(self) -> dict[str, Any]:
        """The work that has been begun and not finished."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`."""

    def close(self) -> None:
        """End any thread that the loop has started."""
