"""A loop that acts and learns at the same time, on two threads.

    this thread:    act, step the env, sample batch 2 | act, step the env, sample batch 3 |
    the learner:    learn from batch 1                | learn from batch 2                |

Weights, batches and errors change hands only at the bars, where one side waits for the other. So
timing changes nothing, and a seed still decides the run. Batches are drawn at the same steps as in
`Loop`. The two differences are that actions come from weights that are one burst of updates old,
and that priorities arrive one burst late.
"""

import contextlib
import copy
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from ..agents import DQN
from ..agents.copying import Detaching, foreign_hooks
from ..agents.devices import flush_denormals, use_threads
from ..agents.networks.encoders import Custom
from ..agents.rules import TDRule, built_in_rule
from ..agents.snapshot import Snapshot
from ..configs import Config
from ..memory import Batch
from . import schedules
from .envs.player import Episode
from .loop import Loop
from .schedules import ACTING, generator

MOST_BYTES = 2**25  # Of observations in the batches that wait.


# The loss and the errors of each update that was made, and the exception that stopped the rest.
Outcome = tuple[list[tuple[Tensor, Tensor]], BaseException | None]


@dataclasses.dataclass
class Burst:
    """The updates that fell due at one step, with a batch for each."""

    step: int
    batches: list[Batch]
    learning_rate: float | None = None  # The agent's, as the burst was handed over.


class Overlap(Loop):
    """Acts with a copy of the agent, while the agent learns from the burst before."""

    def __init__(self, *pieces: Any) -> None:
        super().__init__(*pieces)
        self._actor = ActingCopy(self.agent)
        self._learner = Learner(self.agent, self.config)
        self._rng = generator(self.config, ACTING)
        self._waiting: list[Burst] = []  # Sampled, and not yet learned. The first may be under way.
        self._unreported: list[tuple[Any, Any]] = []  # The keys and errors of the last burst.

    def finish(self, may_learn: bool) -> None:
        """Make the updates that are still due after the last step."""
        if may_learn:
            self._begin_learning()
        self.wait()
        if self.error is not None:
            self.has_failed_cleanly = True
            raise self.error
        if not self._waiting:
            self.update_target(self.counters.step)

    def take_step(self) -> list[Episode]:
        """Step every copy of the env once, and sample any burst that falls due."""
        if self.error is not None:
            raise self.error
        before = self.counters.step
        self._begin_learning()
        episodes = self._play()
        self.counters.step += self.config.num_envs
        updates = schedules.updates_due(self.config, before, self.counters.step)
        while updates:
            self._begin_learning()  # Only a burst too large to hold at once has a part waiting.
            batches = self._sample(updates)
            updates -= len(batches)
            self._waiting.append(Burst(self.counters.step, batches))
            self._learner.note_arrival()
            self.wait()
        return episodes

    # This thread's share

    def _play(self) -> list[Episode]:
        player = self.player
        rng_state = self._rng.bit_generator.state
        explorer_state = copy.deepcopy(self.explorer.state_dict())
        next_key = self.memory.rows.next_key
        try:
            return player.play(self._actor.agent, self.explorer, self.counters.step, self._rng)
        except BaseException:
            # If the step has left no trace, a resumed run can take it again.
            self._rng.bit_generator.state = rng_state
            is_stored = self.memory.rows.next_key != next_key
            self.explorer.load_state_dict(explorer_state)
            self.has_failed_cleanly = not (is_stored or player.statistics)
            raise

    def _sample(self, updates: int) -> list[Batch]:
        batch_bytes = 2 * self.config.batch_size * self.memory.observation_bytes
        count = min(updates, 1 + MOST_BYTES // max(1, batch_bytes))
        return [self.sampler.sample(1, self.counters.step) for _ in range(count)]

    # Handing over

    def _begin_learning(self) -> None:
        while self._waiting and self.error is None and not self._learner.is_busy:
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
        burst.learning_rate = self.agent.learning_rate
        self._learner.begin(burst)
        self._learner.lend_a_hand()
        for keys, errors in self._unreported:
            self.sampler.report(keys, errors)
        self._unreported = []

    def wait(self) -> None:
        """Return once the learner has finished. If it has failed, the run ends with this step."""
        if not self._learner.is_busy or self.is_in_an_update:
            return
        updates, self.error = self._learner.finish()
        for loss, errors in updates:
            self.counters.count_updates(1, loss)
            self._unreported.append((self._waiting[0].batches.pop(0).key, errors))
        if self.error is None:
            self._waiting.pop(0)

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
        """Return the acting copy, and what is on its way from one side to the other."""
        self.wait()
        return {
            "actor": self._actor.state_dict(),
            "generator": self._rng.bit_generator.state,
            "waiting": list(map(dataclasses.asdict, self._waiting)),
            "unreported": self._unreported,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""
        self._actor.load_state_dict(state["actor"])
        self._rng.bit_generator.state = state["generator"]
        self._waiting = [Burst(**fields) for fields in state["waiting"]]
        for burst in self._waiting:
            burst.batches = [Batch(**fields) for fields in burst.batches]  # type: ignore[arg-type]
        self._unreported = state["unreported"]

    def close(self) -> None:
        """End the learner's thread."""
        self._learner.close()


class SharedPass:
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
        self._shared_pass: SharedPass | None = None
        self._has_spoken = threading.Event()  # It has posted a pass, or finished without one.
        self._wants_help = False
        self._finished_at = 0.0

    def begin(self, burst: Burst) -> None:
        """Start on a burst. With only one thread, this makes all its updates."""
        self.is_busy = True
        if self._thread:
            self._shared_pass = None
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
        if threads != self._threads:  # A pass gives the same bits only on as many threads.
            use_threads(threads)
            flush_denormals()
            self._threads = threads
        self._agent.hand_out = self._post if self._may_share_passes() else None
        outcome = self._learn(burst)
        self._agent.hand_out = None
        self._finished_at = time.perf_counter()
        self._has_spoken.set()
        return outcome

    def _may_share_passes(self) -> bool:
        """Return whether no user's code can change the batch or the target before its pass."""
        agent = self._agent
        is_built_in = type(agent.rule) is type(built_in_rule(agent.config))
        has_state = isinstance(agent.online.encoder, Custom) or agent.config.recurrent
        is_td = is_built_in and isinstance(agent.rule, TDRule)
        return is_td and not has_state and agent.target is not agent.online

    def _learn(self, burst: Burst) -> Outcome:
        agent = self._agent
        updates: list[tuple[Tensor, Tensor]] = []
        current_rate = agent.learning_rate
        assert burst.learning_rate is not None
        agent.learning_rate = burst.learning_rate  # After a resume, the agent's has moved on.
        with self._as_part_of_the_update():
            for batch in burst.batches:
                own, torchs = agent.rng.bit_generator.state, torch.get_rng_state()
                try:
                    errors = agent.learn(batch)
                except BaseException as error:  # Its next try draws the same noise and dropout.
                    agent.rng.bit_generator.state = own
                    torch.set_rng_state(torchs)
                    agent.learning_rate = current_rate
                    return updates, error
                updates.append((agent.loss, errors))
        if current_rate != burst.learning_rate:
            agent.learning_rate = current_rate
        return updates, None

    @contextlib.contextmanager
    def _as_part_of_the_update(self) -> Iterator[None]:
        self._updating.add(threading.get_ident())
        try:
            yield
        finally:
            self._updating.remove(threading.get_ident())

    def is_the_caller(self) -> bool:
        """Return whether the calling thread is in an update, and so must not wait for its end."""
        return threading.get_ident() in self._updating

    # Learning usually takes longer than acting, so the acting side runs the target network.

    def _post(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        self._shared_pass = SharedPass(work)
        self._has_spoken.set()
        return self._shared_pass.result

    def lend_a_hand(self) -> None:
        """Called on the acting side after `begin`, to do the first pass if it has the time."""
        if self._wants_help and self._has_spoken.wait() and self._shared_pass:
            with self._as_part_of_the_update():
                self._shared_pass.volunteer()

    def note_arrival(self) -> None:
        """Called when the acting side is ready for the next burst, to even out the two loads."""
        if not (self._thread and self.is_busy):
            return
        arrived_at = time.perf_counter()
        self._outcome.result()
        lead = self._finished_at - arrived_at
        if self._shared_pass is None:
            self._wants_help = False
        elif abs(lead) > self._shared_pass.seconds:  # Otherwise moving the pass would gain nothing.
            self._wants_help = lead > 0

    def close(self) -> None:
        """Let any burst finish, and end the thread."""
        if self._thread:
            self._thread.shutdown()


class ActingCopy:
    """`agent` has the weights that the original had at the last `refresh`.

    Until the first one, it is the original itself.
    """

    def __init__(self, original: DQN) -> None:
        self.agent = original
        self._original = original
        self._snapshot: Snapshot | None = None
        self._pairs: list[tuple[Tensor, Tensor]] = []

    def refresh(self) -> None:
        """Take the original's weights, and any change that has been made to its layers."""
        online = self._original.online
        if self._snapshot and self._snapshot.matches((online,)):
            with torch.no_grad():
                for ours, theirs in self._pairs:
                    ours.copy_(theirs)
            return
        with Detaching():
            self.agent = copy.deepcopy(self._original, {id(part): part for part in self._shared()})
        self._snapshot = Snapshot((online,), watches_gradients=False)
        self._pairs = list(zip(self.agent.online.tensors, online.tensors, strict=True))

    def _shared(self) -> list[Any]:
        """Return what acting does not change, and what may be impossible to copy."""
        original = self._original
        return [original.rule, *foreign_hooks(original.online), *foreign_hooks(original.target)]

    def state_dict(self) -> dict[str, Tensor]:
        """Return the copy's weights, or nothing if there is no copy yet."""
        return {} if self.agent is self._original else self.agent.online.state_dict()

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Take back what `state_dict` returned."""
        if state:
            self.refresh()
            self.agent.online.load_state_dict(state)
