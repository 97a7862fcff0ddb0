"""The callbacks that act on a run: schedules, checkpoints, stops and threads."""

import time
from contextlib import ExitStack
from functools import partial
from typing import Any

from ...agents.devices import limit_compiled_threads, sleeping_between_operations
from ...agents.resets import shrink_and_perturb
from .. import automatic, checkpoint, files, schedules
from ..checkpoint import state_of
from ..envs.player import Player
from ..errors import RunError
from ..run import Run
from ..schedules import RESETS, seed_of, times_due
from ..system import FreeCores, StopRequests
from .base import Callback


class LearningRate(Callback):
    """Sets the rate for the updates of the next step."""

    def on_start(self, run: Run) -> None:
        self.on_step(run)

    def on_step(self, run: Run) -> None:
        if run.loop.may_learn_next:  # Otherwise this could wait for an update, to no purpose.
            run.agent.learning_rate = schedules.learning_rate(run.config, run.step)


class Horizon(Callback):
    """Settles what follows from the warm-up, and keeps exploring until there is a reward."""

    def on_start(self, run: Run) -> None:
        self.on_step(run)

    def on_step(self, run: Run) -> None:
        config, step = run.config, run.step
        if step <= config.learning_starts < step + config.num_envs:
            longest = run.counters.longest_episode
            config = automatic.after_the_warm_up(config, run.player, run.memory, longest)
            for memory in run.loop.sampler.memories:
                memory.gamma, memory.n_step = config.gamma, config.n_step
        is_waiting = step - config.epsilon_delay <= config.log_every + config.num_envs
        if is_waiting and times_due(config.log_every, step - config.num_envs, step) and step:
            config = automatic.until_a_reward(config, run.memory, step)
        if config is not run.config:
            run.config = run.loop.config = run.loop.sampler.config = config
            if not config.explorer:
                vars(run.loop.explorer)["epsilon"] = partial(schedules.epsilon, config)
            files.write_config(run.own_folder(), config)


class FreshStatistics(Callback):
    """Copies them to the agent whenever the env's copies have pooled theirs."""

    def on_step(self, run: Run) -> None:
        if run.player.statistics.pooled_at == run.player.clock:
            run.record_env_setup()


class Resets(Callback):
    """Shrinks and perturbs the network, as `schedules.last_reset` says."""

    def __init__(self) -> None:
        self._made_at: int | None = None  # The step at which the last reset that was made fell due.

    def on_start(self, run: Run) -> None:
        if self._made_at is None:
            self._made_at = schedules.last_reset(run.config, run.step)
        self.on_step(run)  # The run may have been stopped in the validation before a reset.

    def on_step(self, run: Run) -> None:
        config = run.config
        due = schedules.last_reset(config, run.step)
        if due != self._made_at and run.callback_error is None:
            shrink_and_perturb(run.agent, config.reset_keep, seed_of(config, RESETS, due))
            self._made_at = due

    def state_dict(self) -> dict[str, Any]:
        return {"made_at": self._made_at}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._made_at = state["made_at"]


SHORTEST_GAP = 60.0  # Seconds.
SHARE_OF_THE_TIME = 0.01


class Checkpoints(Callback):
    """Saves every `checkpoint_every` steps, or else as often as a hundredth of the time allows."""

    def __init__(self, saved_step: int = 0) -> None:
        self.saved_step = saved_step
        self._next_time = time.monotonic() + SHORTEST_GAP

    def on_step(self, run: Run) -> None:
        if period := run.config.checkpoint_every:
            is_due = times_due(period, self.saved_step, run.step) > 0
        else:
            is_due = time.monotonic() >= self._next_time
        if is_due and not run.is_over:  # The last step is saved in any case.
            self.save(run)

    def save(self, run: Run) -> None:
        """Write the checkpoint, and beside it the agent as a model file."""
        began = time.monotonic()
        run.require_finite()
        path = run.own_folder() / files.CHECKPOINT
        lost = checkpoint.write(path, run.config, state_of(run), run.memory)
        has_trained = run.step > self.saved_step
        self.saved_step = run.step
        run.record_env_setup()
        if has_trained:  # Otherwise the folder may hold a finished run's best agent.
            run.agent.save(run.own_folder() / files.MODEL)
        if lost:
            raise RunError(f"{lost[0]} The model and all else were saved.")
        took = time.monotonic() - began
        self._next_time = time.monotonic() + max(SHORTEST_GAP, took / SHARE_OF_THE_TIME)


class Signals(Callback):
    """Raises `Stopped`, so it comes after every callback whose step must be whole."""

    def __init__(self, requests: StopRequests) -> None:
        self._requests = requests

    def on_step(self, run: Run) -> None:
        if run.callback_error is None:
            self._requests.check()


class Crowding(Callback):
    """Lets threads sleep while cores are short, and compiled code use only those that are free.

    torch's threads spin while they wait for each other. If one has lost its core, the rest spin
    until it is back, and two threads can be three times slower than one.
    """

    def __init__(self, player: Player) -> None:
        workers = getattr(player.env.unwrapped, "processes", [])
        self._cores = FreeCores(worker.pid for worker in workers)
        self._sleeping: ExitStack | None = None

    def on_step(self, run: Run) -> None:
        free = self._cores.count()
        if free >= run.config.threads:
            self.close()
            return
        if not self._sleeping:
            self._sleeping = ExitStack()
            self._sleeping.enter_context(sleeping_between_operations())
        limit_compiled_threads(free)

    def close(self) -> None:
        """Leave the threads as they were found."""
        if self._sleeping:
            self._sleeping.close()
            self._sleeping = None
            limit_compiled_threads(0)
