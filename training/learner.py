"""The learning side of the overlapped loop: a thread that makes one burst of updates at a time."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from ..agents import DQN, inside
from ..agents.threads import flush_denormals, use_threads
from ..configs import Config
from ..memory import Batch

# The loss and the errors of each update that was made, and the exception that stopped the rest.
Outcome = tuple[list[tuple[Tensor, Tensor]], BaseException | None]


@dataclasses.dataclass
class Burst:
    """The updates that fell due at one step, with a batch for each."""

    step: int
    batches: list[Batch]
    learning_rate: float | None = None  # The agent's, as the burst was handed over.


class Errand:
    """Work that gives the same result on either thread, and is done by the first to come."""

    def __init__(self, work: Callable[[], Tensor]) -> None:
        self.seconds = 0.0
        self._work = work
        self._result: Tensor | None = None
        self._lock = threading.Lock()

    def result(self) -> Tensor:
        """Do the work, or wait for the thread that is doing it."""
        with self._lock:
            if self._result is None:
                began = time.perf_counter()
                self._result = self._work()
                self.seconds = time.perf_counter() - began
            return self._result

    def volunteer(self) -> None:
        """Do the work unless it has been taken. If it fails, the learner will meet that too."""
        if not self._lock.locked():
            with contextlib.suppress(Exception):
                self.result()


class Learner:
    """Learns from a burst between `begin` and `finish`. Meanwhile the agent is its alone."""

    def __init__(self, agent: DQN, config: Config) -> None:
        self.is_busy = False
        self._agent = agent
        self._updating: set[int] = set()
        # Recording a CUDA graph disturbs what another thread is doing on the GPU.
        has_thread = config.threads > 1 and not (config.cuda_graph and agent.device.type == "cuda")
        self._thread = ThreadPoolExecutor(1, "learner") if has_thread else None
        self._threads = 0  # Of torch, as the learner's thread last set them.
        self._outcome: Future[Outcome] = Future()
        self._errand: Errand | None = None
        self._has_spoken = threading.Event()  # It has posted an errand, or finished without one.
        self._wants_help = False
        self._finished_at = 0.0

    def begin(self, burst: Burst) -> None:
        """Start on a burst. With only one thread, this makes all its updates."""
        self.is_busy = True
        if self._thread:
            self._errand = None
            self._has_spoken.clear()
            self._outcome = self._thread.submit(self._on_thread, burst, torch.get_num_threads())
        else:
            self._outcome = Future()
            self._outcome.set_result(self._learn(burst))

    def finish(self) -> Outcome:
        """Wait for the burst's outcome. After an error, the rest of it can be begun again."""
        outcome = self._outcome.result()
        self.is_busy = False
        return outcome

    def _on_thread(self, burst: Burst, threads: int) -> Outcome:
        if threads != self._threads:  # An errand gives the same bits only on as many threads.
            use_threads(threads)
            flush_denormals()
            self._threads = threads
        with inside.sharing_target_passes(self._agent, self._post):
            outcome = self._learn(burst)
        self._finished_at = time.perf_counter()
        self._has_spoken.set()
        return outcome

    def _learn(self, burst: Burst) -> Outcome:
        agent = self._agent
        updates = []
        try:
            with self._as_part_of_the_update(), inside.at_learning_rate(agent, burst.learning_rate):
                for batch in burst.batches:
                    with inside.generators_restored_on_error(agent):
                        errors = agent.learn(batch)
                    updates.append((agent.loss, errors))
        except BaseException as error:
            return updates, error
        return updates, None

    @contextlib.contextmanager
    def _as_part_of_the_update(self) -> Iterator[None]:
        self._updating.add(threading.get_ident())
        try:
            yield
        finally:
            self._updating.remove(threading.get_ident())

    def is_the_caller(self) -> bool:
        """Whether the calling thread is in an update, and so must not wait for its end."""
        return threading.get_ident() in self._updating

    # Learning usually takes longer than acting, so the acting side runs the target network.

    def _post(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        self._errand = Errand(work)
        self._has_spoken.set()
        return self._errand.result

    def lend_a_hand(self) -> None:
        """Called on the acting side after `begin`, to do the first errand if it has the time."""
        if self._wants_help and self._has_spoken.wait() and self._errand:
            with self._as_part_of_the_update():
                self._errand.volunteer()

    def note_arrival(self) -> None:
        """Called when the acting side is ready for the next burst, to even out the two loads."""
        if not (self._thread and self.is_busy):
            return
        arrived_at = time.perf_counter()
        self._outcome.result()
        lead = self._finished_at - arrived_at
        if self._errand is None:
            self._wants_help = False
        elif abs(lead) > self._errand.seconds:  # Otherwise moving the errand would gain nothing.
            self._wants_help = lead > 0

    def close(self) -> None:
        """Let any burst finish, and end the thread."""
        if self._thread:
            self._thread.shutdown()
