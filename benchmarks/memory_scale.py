"""The memory at full size: a million Atari steps, ten million small rows, and a wrapped ring.

python benchmarks/memory_scale.py
"""

import itertools
import multiprocessing
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import machine
import numpy as np
from atari_frames import recording, transitions
from contenders import Cpprb, Relive
from memory_race import VECTOR, cartpole_steps, filled_with_vectors, race_adds, race_samples

from relive.configs import load
from relive.memory import ReplayMemory
from relive.training import checkpoint, pieces, trainer
from relive.training.pieces import UserObjects
from relive.training.system import usable_cores

GAME = "ALE/Seaquest-v5"
START_UP = "from relive.memory import *; m = ReplayMemory(9); m.add(0, 0, 0, 1); m.sample(1)"


def seconds(function, *arguments) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def million_atari_steps() -> None:
    """Random play through the real loop, so that its checkpoint can be timed too."""
    config = load(
        "nature",
        env=GAME,
        num_envs=16,
        learning_starts=10**7,
        prioritized=True,
        threads=usable_cores(),
    )
    memory = pieces.new_memory(config)
    loop = trainer.new_loop(config, UserObjects(), memory, ExitStack())
    loop.player.start()
    loop.take_step()
    growth = machine.watch_growth()
    while len(memory) < memory.capacity:
        loop.take_step()
    memory.sample(32)
    print(f"{GAME}: {memory}, and the process grew by {growth() / 1e6:.0f} MB")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "memory.relive")
        saving, loading = seconds(memory.save, path), seconds(ReplayMemory.load, path)
        print(
            f"A file of {path.stat().st_size / 1e6:.0f} MB: saved in {saving:.1f} s, "
            f"loaded in {loading:.1f} s"
        )
        saving = seconds(checkpoint.write, path, config, {"agent": loop.agent.state_dict()}, memory)
        print(f"A checkpoint of {path.stat().st_size / 1e6:.0f} MB: saved in {saving:.1f} s")


def wrapped_ring() -> None:
    played, memory = recording("seaquest", 20_000), ReplayMemory(100_000)
    Relive(9, VECTOR).add(*next(transitions(played)))  # Loads the compiled code.
    growth = machine.watch_growth()
    for turn in range(11):
        for step in itertools.chain.from_iterable(transitions(played) for _ in range(5)):
            memory.add(*step)
        if turn in (0, 10):
            print(
                f"Wrapped {turn} times: nbytes {memory.nbytes / 1e6:.1f} MB, "
                f"resident {growth() / 1e6:.1f} MB"
            )


def small_rows() -> None:
    race_adds([Relive(9, VECTOR)], VECTOR, cartpole_steps(99))
    for rows in (10**6, 10**7):
        both = [filled_with_vectors(kind, rows) for kind in (Relive, Cpprb)]
        samples, adds = race_samples(both, 50), race_adds(both, VECTOR, cartpole_steps(20_000))
        times = "; ".join(
            f"{name} samples in {samples[name]:.0f} µs, adds in {adds[name]:.1f}"
            for name in samples
        )
        print(f"{rows:,} small rows: {both[0].memory.nbytes / rows:.1f} bytes each; {times}")


def start_up() -> None:
    times = [seconds(subprocess.check_call, [sys.executable, "-c", START_UP]) for _ in range(4)]
    print(f"Starting Python, importing, adding and sampling: {np.median(times[1:]):.2f} s")


if __name__ == "__main__":
    print(machine.describe("numba", "cpprb"), flush=True)
    for part in (start_up, small_rows, wrapped_ring, million_atari_steps):
        process = multiprocessing.get_context("spawn").Process(target=part)
        process.start()
        process.join()
