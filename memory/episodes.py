"""Reading a memory episode by episode, however its envs' rows are interleaved."""

from collections.abc import Iterator

import numpy as np

from .batch import Batch
from .inside import contents_of
from .replay import ReplayMemory
from .rows import NONE


def episodes(memory: ReplayMemory) -> Iterator[Batch]:
    """Each run of linked steps, oldest first. Do not add to the memory meanwhile."""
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
        yield store.read(np.array(run), np.ones(len(run), np.float32), 1, memory.gamma)
