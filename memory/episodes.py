"""Reading a memory episode by episode, however its envs' rows are interleaved."""

from collections.abc import Iterator

import numpy as np

from .batch import Batch
from .inside import contents_of
from .replay import ReplayMemory
from .rows import NONE


def episodes(memory: ReplayMemory, chunk: int) -> Iterator[Iterator[Batch]]:
    """Yield each run of linked steps, oldest first, in batches of at most `chunk` steps.

    Do not add to the memory meanwhile.
    """
    rows = contents_of(memory).rows
    store = contents_of(memory).store
    if store is None:
        return
    slots = rows.all_slots()
    links = rows.table["next"][slots]
    for first in slots[~np.isin(rows.keys[slots], links)].tolist():
        run = [first]
        while (key := int(rows.table["next"][run[-1]])) != NONE and rows.holds(key):
            run.append(key % rows.capacity)
        parts = np.split(np.array(run), range(chunk, len(run), chunk))
        yield (store.read(part, np.ones(len(part), np.float32), 1, memory.gamma) for part in parts)
