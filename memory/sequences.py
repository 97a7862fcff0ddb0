"""Sequences for a recurrent agent, as in R2D2 (Kapturowski et al. 2019)."""

from typing import Any

import numpy as np

from . import checks
from .batch import Batch, as_sequences
from .guard import reads
from .replay import ReplayMemory
from .rows import NONE

STATE = "recurrent_state"  # In extras: the agent's state before it saw the step's observation.
WINDOW = "window_steps"  # In next_extras: how many steps lie between obs and next_obs.
LARGEST_SHARE = 0.9  # Of a sequence's priority. The rest follows its mean error.


class Sequences:
    """Samples sequences of transitions for a recurrent agent, with the steps that led up to them.

    A row is drawn as `memory.sample` would, and then falls at a random place in its sequence. So
    sequences are cut differently each time, and an episode's first steps are learned too.

    Args:
        memory: The `ReplayMemory` to sample.
        length: The most steps of a sequence that are learned from. It never leaves its episode.
        burn_in: The most steps before those, on which the agent only warms up its state.

    Examples:
        >>> memory = ReplayMemory(10, seed=0)
        >>> for step in range(3):
        ...     memory.add(step, 0, 1.0, step + 1)
        >>> batch = Sequences(memory, length=1, burn_in=1).sample(1)
        >>> batch.obs.tolist(), batch.weight.tolist()
        ([[0, 1]], [[0.0, 1.0]])
    """

    def __init__(self, memory: ReplayMemory, length: int, burn_in: int = 0) -> None:
        self.memory = memory
        self.length = checks.count("length", length, 1, checks.MAX_WINDOW)
        self.burn_in = checks.count("burn_in", burn_in, 0, checks.MAX_WINDOW)

    def sample(self, n: int, *, beta: float | None = None) -> Batch:
        """Draw `n` sequences, as arrays of shape (n, steps, ...) for `DQN.learn`.

        Each step is the memory's n-step transition. A sequence has its burn-in, the steps to learn
        from, and the steps that their windows reach into. Only the second kind has a `weight` above
        0 and a `key` other than -1. After those three, `mask` is False and all else is zero.
        """
        return _sample(self.memory, self, n, beta)

    def update_priorities(self, keys: np.ndarray, errors: Any) -> None:
        """Give all the learned rows of each sequence one priority, from its steps' errors."""
        is_learned = keys >= 0
        sizes = np.where(is_learned, abs(checks.per_step("errors", errors, keys.shape)), 0)
        means = sizes.sum(axis=1) / is_learned.sum(axis=1).clip(min=1)
        priorities = LARGEST_SHARE * sizes.max(axis=1) + (1 - LARGEST_SHARE) * means
        self.memory.update_priorities(keys[is_learned], priorities.repeat(is_learned.sum(axis=1)))


@reads
def _sample(memory: ReplayMemory, settings: Sequences, n: int, beta: float | None) -> Batch:
    store = memory.filled_store()
    length = settings.length
    n_step = memory.n_step
    columns = np.arange(settings.burn_in + length + n_step - 1)
    drawn, weight = memory.draw(store, n, True, beta, len(columns))
    places = memory.randomness.generator().integers(length, size=len(drawn))
    firsts, back = memory.rows.earlier(drawn, settings.burn_in + places)
    start = np.maximum(back - places, 0)[:, None]  # An episode's start shortens the burn-in.
    slots = memory.rows.sequences(firsts, len(columns))
    mask = (slots != NONE) & (columns < start + length + n_step - 1)
    counts = mask.sum(axis=1)
    steps = store.read(slots[mask], weight.repeat(counts), n_step, memory.gamma)

    batch = as_sequences(steps, mask)
    is_learned = mask & (start <= columns) & (columns < start + length)
    batch.weight[~is_learned] = 0
    batch.key[~is_learned] = NONE
    batch.next_extras[WINDOW] = np.minimum(counts[:, None] - columns, n_step) * is_learned
    return batch
