"""What goes into a memory's file, and the checks on what comes out of one."""

from dataclasses import asdict
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from . import checks, file
from .layout import Layout
from .priorities import LARGEST_ERROR, Prioritized
from .store import Store

if TYPE_CHECKING:
    from .replay import ReplayMemory

SETTINGS = ("capacity", "n_step", "gamma", "frame_stack", "padding", "compress")
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


def save(memory: "ReplayMemory", target: IO[bytes]) -> None:
    store, priorities = memory._store, memory._priorities
    header = {
        "settings": {name: getattr(memory, name) for name in SETTINGS},
        "prioritized": priorities and asdict(priorities.settings),
        "largest_priority": priorities and priorities.largest,
        "generator": memory._rng.bit_generator.state,
        "next_key": memory._rows.next_key,
        "rows": len(memory),
        "layout": store and store.layout.to_json(),
        "heap_bytes": store.frames.heap_bytes if store else 0,
        "held_out": len(memory._held_out[0]) if memory._held_out else 0,
    }
    arrays = []
    if store:
        tables = [memory._rows.table, store.ids, store.payload]
        tables += [priorities.values()] if priorities else []
        arrays += [table[span] for table in tables for span in memory._rows.spans()]
        arrays += [store.frames.data[: store.frames.heap_bytes]]
        arrays += [np.ascontiguousarray(leaf) for leaf in memory._held_out]
    file.write(target, header, arrays)


def load(cls: "type[ReplayMemory]", source: IO[bytes], name: str, whole: bool) -> "ReplayMemory":
    """With `whole`, the memory must be all that the file holds."""
    if isinstance(source.read(0), str):
        raise TypeError(f"open {name} in binary mode, 'rb'")
    reader = file.Reader(source, name)
    try:
        memory = _read(cls, reader)
    except file.MemoryFileError:
        raise
    except MemoryError as error:
        raise file.MemoryFileError(f"{name} is too large to load here: {error}") from None
    except MALFORMED as error:
        raise reader.altered(str(error)) from None
    if whole and source.read(1):
        raise reader.altered("more bytes follow its end")
    return memory


def _read(cls: "type[ReplayMemory]", reader: file.Reader) -> "ReplayMemory":
    header = reader.header()
    prioritized = header["prioritized"] is not None and Prioritized(**header["prioritized"])
    memory = cls(**{name: header["settings"][name] for name in SETTINGS}, prioritized=prioritized)
    memory._rng.bit_generator.state = header["generator"]
    if header["generator"]["state"]["inc"] % 2 == 0:  # Such a generator can stand still.
        raise ValueError("its generator is not valid")
    size = checks.count("rows", header["rows"], 0, memory.capacity if header["layout"] else 0)
    memory._rows.counters[:] = checks.count("next_key", header["next_key"], size, 2**62), size
    if header["layout"]:
        _read_contents(memory, header, reader)
    else:
        checks.count("next_key", header["next_key"], 0, 0)
        reader.finish()
    return memory


def _read_contents(memory: "ReplayMemory", header: dict[str, Any], reader: file.Reader) -> None:
    rows = memory._rows
    store = memory._store = Store(Layout.from_json(header["layout"]), rows, memory.compress)
    for table in (rows.table, store.ids, store.payload):
        for span in rows.spans():
            reader.fill(table[span])
    priorities = reader.new_bytes(8 * len(rows) if memory._priorities else 0).view(np.float64)
    heap = reader.new_bytes(checks.count("heap_bytes", header["heap_bytes"], 0))
    held_out = checks.count("held_out", header["held_out"], 0)
    for leaf in store.layout.obs.leaves if held_out else ():
        data = reader.new_bytes(held_out * leaf.nbytes)
        memory._held_out.append(data.view(leaf.dtype).reshape(held_out, *leaf.shape))
    reader.finish()

    rows.check()
    slots = rows.all_slots()
    store.frames.adopt(heap, store.ids, rows.keys[slots])
    if memory._priorities:
        largest = float(header["largest_priority"])
        if not (
            1 <= largest <= LARGEST_ERROR and np.all((priorities > 0) & (priorities <= largest))
        ):
            raise ValueError("a priority is out of range")
        memory._priorities.largest = largest
        memory._priorities.assign(slots, priorities)
