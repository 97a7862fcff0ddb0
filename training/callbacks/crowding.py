"""Staying fast when other programs take cores, without changing what is learned.

torch's threads spin while they wait for each other. If one has lost its core, the rest spin until
it is back, and two threads can be three times slower than one.
"""

from contextlib import ExitStack

import torch

from ...agents import inside
from ...agents.guard import Snapshot
from ...agents.threads import limit_compiled_threads, sleeping_between_operations, use_threads
from ...agents.trial import rounds_alike
from ..envs.player import Episode
from ..free_cores import FreeCores
from ..run import Run
from .base import Callback


class Crowding(Callback):
    """While cores are short, the threads sleep instead, and steps use only as many as are free.

    Our convolutions round alike on any number of threads. torch may not, so it gets fewer only
    after a trial has given the same bits. That covers a step and nothing else: see `AllThreads`.
    """

    def __init__(self, run: Run) -> None:
        self._all = torch.get_num_threads()
        self._in_use = self._all
        workers = getattr(run.player.env.unwrapped, "processes", [])
        self._cores = FreeCores(worker.pid for worker in workers)
        self._sleeping: ExitStack | None = None
        modules = run.agent.online, run.agent.target, run.agent.rule
        self._as_built = Snapshot(modules, watches_gradients=False)
        self._trials: dict[int, bool] = {}

    def on_step(self, run: Run) -> None:
        free = self._cores.count()
        if free >= run.config.threads:
            self._spin_again()
            return
        if not self._sleeping:
            self._sleeping = ExitStack()
            self._sleeping.enter_context(sleeping_between_operations())
        limit_compiled_threads(free)
        if not run.is_over and self._may_use(run, free):
            use_threads(free, parts=self._all)
            self._in_use = free

    def _may_use(self, run: Run, threads: int) -> bool:
        config = run.config
        if config.overlap or len(run.memory) < config.batch_size:
            return False
        if not (run.player.is_atari or config.async_envs):  # The env may compute with torch too.
            return False
        # A trial calls the agent's code a few more times, which only our own is sure not to notice.
        agent = run.agent
        is_as_built = self._as_built.matches((agent.online, agent.target, agent.rule))
        if not (is_as_built and inside.is_built_in(agent)):
            return False
        if threads not in self._trials:
            batch = run.memory.transitions(-config.batch_size)
            self._trials[threads] = rounds_alike(agent, batch, run.player.obs, threads)
        return self._trials[threads]

    def use_all_threads(self) -> None:
        """Undo `on_step`'s choice of fewer."""
        if self._in_use != self._all:
            use_threads(self._all)
            self._in_use = self._all

    def _spin_again(self) -> None:
        if self._sleeping:
            self._sleeping.close()
            self._sleeping = None
            limit_compiled_threads(0)

    def close(self) -> None:
        """Leave the threads as they were found."""
        self.use_all_threads()
        self._spin_again()


class AllThreads(Callback):
    """It comes first and `Crowding` last, so that the callbacks between have all the threads."""

    def __init__(self, crowding: Crowding) -> None:
        self._crowding = crowding

    def on_episode(self, run: Run, episode: Episode) -> None:
        self._crowding.use_all_threads()

    def on_step(self, run: Run) -> None:
        self._crowding.use_all_threads()
