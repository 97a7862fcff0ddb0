"""What goes into a memory's file, and the checks on what comes out of one."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import IO, Any

import numpy as np

from . import checks, compact_saving, file
from .compact import CompactStore
from .contents import Contents
from .guard import reads
from .layout import Layout
from .priorities import LARGEST_ERROR, Prioritized
from .store import Store

SETTINGS = ("capacity", "n_step", "gamma", "frame_stack", "padding", "compress")
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


@reads
def save(
    contents: Contents, settings: dict[str, Any], target: IO[bytes], folder: str | None
) -> None:
    """Write `contents`, and the `SETTINGS` of its memory.

    With `folder`, the rows and frames stay in the memory's directory, and the file names them.
    `folder` is where a reader of this file finds that directory.
    """
    store = contents.store
    priorities = contents.priorities
    header: dict[str, Any] = {
        "settings": settings,
        "prioritized": priorities and asdict(priorities.settings),
        "largest_priority": priorities and priorities.largest,
        "generator": contents.randomness.generator().bit_generator.state,
        "seeded": contents.randomness.is_seeded,
        "next_key": contents.rows.next_key,
        "rows": len(contents.rows),
        "layout": store and store.layout.to_json(),
        "heap_bytes": store.frames.heap_bytes if store and not contents.compact else 0,
        "held_out": len(contents.held_out[0]) if contents.held_out else 0,
    }
    if contents.compact:
        header["settings"] = settings | {"compact": True}
    if contents.directory and folder:
        header |= {"directory": folder} | contents.directory.to_header()
    spans = contents.rows.spans()
    shares = [priorities.values()[span] for span in spans] if priorities else []
    held_out = [np.ascontiguousarray(leaf) for leaf in contents.held_out]
    arrays: Iterable[np.ndarray] = []
    if isinstance(store, CompactStore):
        header["sizes"], packed = compact_saving.to_write(store, is_whole=not folder)
        arrays = itertools.chain(packed, shares, held_out)
    elif store:
        tables = [table[span] for table in _tables(store) for span in spans]
        arrays = [*tables, *shares, store.frames.data[: store.frames.heap_bytes], *held_out]
    file.write(target, header, arrays)


def _tables(store: Store) -> list[np.ndarray]:
    return [store.rows.table, store.ids, store.payload]


@contextmanager
def reading(source: IO[bytes], name: str, whole: bool) -> Iterator[file.Reader]:
    """A reader of `source`. Any fault found inside the block becomes a `MemoryFileError`.

    With `whole`, the memory must be all that the file holds.
    """
    if isinstance(source.read(0), str):
        raise TypeError(f"open {name} in binary mode, 'rb'")
    reader = file.Reader(source, name)
    try:
        yield reader
    except file.MemoryFileError:
        raise
    except MemoryError as error:
        raise file.MemoryFileError(f"{name} is too large to load here: {error}") from None
    except MALFORMED as error:
        raise reader.altered(str(error)) from None
    if whole and source.read(1):
        raise reader.altered("more bytes follow its end")


def arguments(header: dict[str, Any]) -> dict[str, Any]:
    """The arguments that make an empty memory like the saved one."""
    settings = {name: header["settings"][name] for name in SETTINGS}
    prioritized = header["prioritized"] is not None and Prioritized(**header["prioritized"])
    # A subclass that was written before there was `compact` may not take it.
    compact = {"compact": True} if "compact" in header["settings"] else {}
    return settings | compact | {"prioritized": prioritized}


def fill(contents: Contents, header: dict[str, Any], reader: file.Reader) -> None:
    """Read all that follows the header into the empty `contents`."""
    # The files of release 0.1 do not say whether their memory had a seed.
    contents.randomness.restore(header["generator"], is_seeded=header.get("seeded") is True)
    rows = contents.rows
    size = checks.count("rows", header["rows"], 0, rows.capacity if header["layout"] else 0)
    rows.counters[:] = checks.count("next_key", header["next_key"], size, 2**62), size
    if header["layout"]:
        _read_arrays(contents, header, reader)
    else:
        checks.count("next_key", header["next_key"], 0, 0)
        reader.finish()


def _read_arrays(contents: Contents, header: dict[str, Any], reader: file.Reader) -> None:
    rows = contents.rows
    store = contents.store_for(Layout.from_json(header["layout"]))
    contents.store = store
    packed = None
    if isinstance(store, CompactStore):
        packed = compact_saving.Saved(store, header["sizes"], reader)
    else:
        for table, span in itertools.product(_tables(store), rows.spans()):
            reader.fill(table[span])
    priorities = reader.new_bytes(8 * len(rows) if contents.priorities else 0).view(np.float64)
    heap = reader.new_bytes(checks.count("heap_bytes", header["heap_bytes"], 0))
    held_out = checks.count("held_out", header["held_out"], 0)
    for leaf in store.layout.obs.leaves if held_out else ():
        data = reader.new_bytes(held_out * leaf.nbytes)
        contents.held_out.append(data.view(leaf.dtype).reshape(held_out, *leaf.shape))
    reader.finish()

    if packed:
        packed.restore()
    rows.check()
    slots = rows.all_slots()
    if not packed:
        store.frames.adopt(heap, store.ids, rows.keys[slots])
    if contents.priorities:
        largest = float(header["largest_priority"])
        in_range = np.all((priorities > 0) & (priorities <= largest))
        if not (1 <= largest <= LARGEST_ERROR and in_range):
            raise ValueError("a priority is out of range")
        contents.priorities.largest = largest
        contents.priorities.assign(slots, priorities)
