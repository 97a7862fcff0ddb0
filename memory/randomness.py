"""A memory's random generator, which does not repeat its batches in worker processes."""

import os
import sys
import uuid

import numpy as np

_process = uuid.uuid4().hex  # A process id would not do, as containers repeat them.


def this_process() -> str:
    """Return a name that no other process has."""
    return _process


def _rename_process() -> None:
    global _process
    _process = uuid.uuid4().hex


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(after_in_child=_rename_process)


class Randomness:
    """Holds the generator, and gives a copy in another process a sequence of its own.

    Without a seed, the new sequence is fresh. With one it must be repeatable, so it changes only
    in a DataLoader's worker, which has a repeatable seed of its own.
    """

    def __init__(self, seed: int | None) -> None:
        self.is_seeded = seed is not None
        self.home = _process  # The process whose sequence it holds.
        self._generator = np.random.default_rng(seed)

    def generator(self) -> np.random.Generator:
        """Return the generator to draw from in this process."""
        if self.home != _process:
            if self.is_seeded:
                self._mix_in_worker_seed()
            else:
                self._generator = np.random.default_rng()
            self.home = _process
        return self._generator

    def swap(self, generator: np.random.Generator) -> np.random.Generator:
        """Draw from `generator`, and return the one that it replaces."""
        old = self.generator()
        self._generator = generator
        return old

    def restore(self, state: dict, is_seeded: bool) -> None:
        """Take the state of a saved memory."""
        self._generator.bit_generator.state = state
        if state["state"]["inc"] % 2 == 0:  # Such a generator can stand still.
            raise ValueError("its generator is not valid")
        self.is_seeded = is_seeded
        self._mix_in_worker_seed()  # Each worker may load the same file.

    def _mix_in_worker_seed(self) -> None:
        # A process that has not imported torch is no DataLoader's worker.
        torch_data = sys.modules.get("torch.utils.data")
        if worker := torch_data and torch_data.get_worker_info():
            position = self._generator.bit_generator.state["state"]["state"]
            self._generator = np.random.default_rng([position, worker.seed])
