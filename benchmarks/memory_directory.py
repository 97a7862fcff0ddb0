"""A memory in a directory, far larger than the RAM that it takes.

    python benchmarks/memory_directory.py camera|atari DIR [--rows N]

camera: 150,000 colour frames of noise, which nothing can compress.
atari: 50M transitions, a tenth from each of ten games: 19,000 recorded steps, repeated.

DIR must be new, and is left for you to delete. Dropping its pages from the cache needs Linux.
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import machine
import numpy as np
import psutil
from atari_frames import GAMES, recording
from numpy.lib.stride_tricks import sliding_window_view

from relive.memory import ReplayMemory

ROWS = {"camera": 150_000, "atari": 50_000_000}
READERS = 3


def camera() -> Iterator[tuple]:
    rng = np.random.default_rng(0)
    frames = np.zeros((1, 120, 160, 3), np.uint8)
    while True:
        noise = rng.bit_generator.random_raw(100 * frames[0].size // 8).view(np.uint8)
        frames = np.concatenate([frames[-1:], noise.reshape(100, *frames.shape[1:])])
        yield frames[:-1], np.zeros(100, int), 0.0, frames[1:], False


def atari(rows: int) -> Iterator[tuple]:
    for game in itertools.cycle(GAMES):
        played = recording(game, 20_000)
        stacks = np.moveaxis(sliding_window_view(played["frame"], 4, axis=0), -1, 1)
        for at in np.arange(0, rows // len(GAMES), 1_000) % 19_000:
            outcome = (played[name][at + 4 : at + 1_004] for name in ("action", "reward", "done"))
            action, reward, done = outcome
            yield stacks[at : at + 1_000], action, reward, stacks[at + 1 : at + 1_001], done


def add(memory: ReplayMemory, batches: Iterator[tuple], rows: int) -> None:
    while rows > 0:
        batch = next(batches)
        memory.add_batch(*batch, rows="consecutive")
        rows -= len(batch[0])


def disk_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def milliseconds_a_batch(memory: ReplayMemory, batches: int) -> float:
    times = []
    for _ in range(batches):
        began = time.perf_counter()
        memory.sample(32)
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1e3


def drop_from_the_cache(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_elsewhere(folder: Path) -> tuple[float, int]:
    began = time.perf_counter()
    memory = ReplayMemory.load(folder)
    seconds = time.perf_counter() - began
    memory.sample(32)
    return seconds, len(memory)


def main(kind: str, folder: Path, rows: int) -> None:
    memory = ReplayMemory(rows, prioritized=True, seed=0, directory=folder)
    batches = camera() if kind == "camera" else atari(rows)
    growth = machine.watch_growth()
    began = time.process_time()
    add(memory, batches, rows)
    memory.checkpoint()
    print(
        f"{len(memory):,} rows, at {(time.process_time() - began) / rows * 1e6:.0f} µs of CPU each"
    )
    print(f"On disk: {disk_bytes(folder) / 1e9:.2f} GB", flush=True)

    for path in folder.iterdir():  # As much as fits comes into the cache.
        with path.open("rb") as file:
            while file.read(2**24):
                pass
    warm = milliseconds_a_batch(memory, 300)
    drop_from_the_cache(folder)
    cold = milliseconds_a_batch(memory, 30)
    print(f"A batch of 32: {warm:.2f} ms warm, {cold:.2f} ms cold")
    print(f"RAM: nbytes {memory.nbytes / 1e6:,.0f} MB, grown by {growth() / 1e6:,.0f} MB, ", end="")
    print(f"whole process {psutil.Process().memory_info().rss / 1e6:,.0f} MB")

    written = psutil.Process().io_counters().write_chars
    add(memory, batches, 1_000)
    began = time.perf_counter()
    memory.checkpoint()
    written = psutil.Process().io_counters().write_chars - written
    seconds = time.perf_counter() - began
    print(f"1,000 more rows and a checkpoint: {written / 1e6:.1f} MB, {seconds:.2f} s")
    readers = READERS if kind == "camera" else 1  # Each holds all the rows in its own RAM.
    with multiprocessing.get_context("spawn").Pool(readers) as pool:
        for seconds, size in pool.map(read_elsewhere, [folder] * readers, chunksize=1):
            print(f"Another process opens {size:,} rows in {seconds:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kind", choices=ROWS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int)
    arguments = parser.parse_args()
    print(machine.describe("numba", "zstandard"), flush=True)
    main(arguments.kind, arguments.folder, arguments.rows or ROWS[arguments.kind])
