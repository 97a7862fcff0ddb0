"""A loop that acts and learns at the same time, on two threads.

    this thread:    act, step the env, sample batch 2 | act, step the env, sample batch 3 |
    the learner:    learn from batch 1                | learn from batch 2                |

Weights, batches and errors change hands only at the bars, where one side waits for the other. So
timing changes nothing, and a seed still decides the run. Batches are drawn at the same steps as in
`Loop`. The two differences are that actions come from weights that are one burst of updates old,
and that priorities arrive one burst late.
"""

import dataclasses
from typing import Any

from ..agents.acting_copy import ActingCopy
from ..memory import Batch, inside
from . import schedules
from .envs.player import Episode
from .learner import Burst, Learner
from .loop import Loop
from .randomness import ACTING, generator
from .run import Run

MOST_BYTES = 2**25  # Of observations in the batches that wait.


class Overlap(Loop):
    """Acts with a copy of the agent, while the agent learns from the burst before."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._actor = ActingCopy(run.agent)
        self._learner = Learner(run.agent, run.config)
        self._rng = generator(run.config, ACTING)
        self._waiting: list[Burst] = []  # Sampled, and not yet learned. The first may be under way.
        self._unreported: list[tuple[Any, Any]] = []  # The keys and errors of the last burst.
        self._error: BaseException | None = None

    def train(self) -> None:
        """Take all the steps, and then make the updates that are still due."""
        super().train()
        if self.run.callback_error is None:
            self._begin_learning()
        self.wait()
        if self._error is not None:
            self.has_failed_cleanly = True
            raise self._error
        if not self._waiting:
            self.update_target(self.run.step)

    def take_step(self) -> list[Episode]:
        """Step every copy of the env once, and sample any burst that falls due."""
        if self._error is not None:
            raise self._error
        run = self.run
        before = run.step
        self._begin_learning()
        episodes = self._play()
        run.counters.step += run.config.num_envs
        updates = schedules.updates_due(run.config, before, run.step)
        while updates:
            self._begin_learning()  # Only a burst too large to hold at once has a part waiting.
            batches = self._sample(updates)
            updates -= len(batches)
            self._waiting.append(Burst(run.step, batches))
            self._learner.note_arrival()
            self.wait()
        return episodes

    # This thread's share

    def _play(self) -> list[Episode]:
        run = self.run
        player = run.player
        epsilon = schedules.epsilon(run.config, run.step)
        rng_state = self._rng.bit_generator.state
        next_key = inside.next_key(run.memory)
        try:
            actions = player.choose(self._actor.agent, epsilon, noise=True, rng=self._rng)
            return player.step(actions)
        except BaseException:
            # If the step has left no trace, a resumed run can take it again.
            self._rng.bit_generator.state = rng_state
            is_stored = inside.next_key(run.memory) != next_key
            self.has_failed_cleanly = not (is_stored or player.statistics)
            raise

    def _sample(self, updates: int) -> list[Batch]:
        run = self.run
        batch_bytes = 2 * run.config.batch_size * inside.observation_bytes(run.memory)
        count = min(updates, 1 + MOST_BYTES // max(1, batch_bytes))
        return [run.source.sample(1, run.step) for _ in range(count)]

    # Handing over

    def _begin_learning(self) -> None:
        while self._waiting and self._error is None and not self._learner.is_busy:
            burst = self._waiting[0]
            if burst.learning_rate is None:
                self._hand_over(burst)
            else:  # It failed after its hand-over, and the run has been resumed.
                self._learner.begin(burst)
                self.wait()
            if len(self._waiting) > 1:
                self.wait()

    def _hand_over(self, burst: Burst) -> None:
        self._actor.refresh()
        # No update lies between two bursts, so the target could wait until now.
        self.update_target(burst.step)
        burst.learning_rate = self.run.agent.learning_rate
        self._learner.begin(burst)
        self._learner.lend_a_hand()
        for keys, errors in self._unreported:
            self.run.source.report(keys, errors)
        self._unreported = []

    def wait(self) -> None:
        """Return once the learner has finished. If it has failed, the run ends with this step."""
        if not self._learner.is_busy or self.is_in_an_update:
            return
        updates, self._error = self._learner.finish()
        for loss, errors in updates:
            self.run.counters.count_updates(1, loss)
            self._unreported.append((self._waiting[0].batches.pop(0).key, errors))
        if self._error is None:
            self._waiting.pop(0)
        else:
            self.run.stopped_by = "error"

    @property
    def is_in_an_update(self) -> bool:  # type: ignore[override]
        """Whether the caller is part of an update, as a hook on a layer can be."""
        return self._learner.is_the_caller()

    @property
    def may_learn_next(self) -> bool:  # type: ignore[override]
        """Whether a burst was sampled in this step."""
        return bool(self._waiting) and not self._learner.is_busy

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """The acting copy, and what is on its way from one side to the other."""
        self.wait()
        return {
            "actor": self._actor.state_dict(),
            "generator": self._rng.bit_generator.state,
            "waiting": list(map(dataclasses.asdict, self._waiting)),
            "unreported": self._unreported,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`."""
        self._actor.load_state_dict(state["actor"])
        self._rng.bit_generator.state = state["generator"]
        self._waiting = [Burst(**fields) for fields in state["waiting"]]
        for burst in self._waiting:
            burst.batches = [Batch(**fields) for fields in burst.batches]  # type: ignore[arg-type]
        self._unreported = state["unreported"]

    def close(self) -> None:
        """End the learner's thread."""
        self._learner.close()
