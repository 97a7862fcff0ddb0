"""What a sweep will take, from a second of real training for each of its protocols."""

import dataclasses
import datetime
import time
from contextlib import ExitStack
from typing import NamedTuple

import psutil

from ...configs import Config
from ...memory.checks import in_units
from .. import pieces, trainer
from ..errors import describe
from ..loop import Loop
from ..pieces import UserObjects
from ..protocols import protocol_of
from .plan import Job

WARM_UP_STEPS = 1_000
SECONDS_OF_LEARNING = 1.0


class Costs(NamedTuple):
    """What one protocol was measured to take."""

    playing: float  # Seconds a step, without updates.
    learning: float  # Seconds a step, with them.
    row_bytes: float
    weight_bytes: int


def print_estimates(jobs: list[Job], at_once: int) -> None:
    """Print the time, RAM and disk of each run, and of all together."""
    probed: dict[str, Costs] = {}
    seconds = []
    disk = most_ram = 0.0
    for name, config, *_ in jobs:
        protocol = protocol_of(config)
        try:
            costs = probed[protocol] = probed.get(protocol) or _probe(config)
        except Exception as error:
            print(f"{name} would fail: {describe(error)}")
            continue
        learning = max(0, config.steps - config.learning_starts)
        validating = (
            config.steps // config.validate_every * config.validation_steps
            if config.validate_every
            else 0
        )
        seconds.append(
            learning * costs.learning + (config.steps - learning + validating) * costs.playing
        )
        size = min(config.steps, config.capacity) * costs.row_bytes + 6 * costs.weight_bytes
        ram = size + psutil.Process().memory_info().rss
        disk += size
        most_ram = max(most_ram, ram)
        print(f"{name}  {_clock(seconds[-1])}  {in_units(ram)} of RAM  {in_units(size)} of disk")
    if seconds:
        at_once = min(at_once, len(seconds))
        print(
            f"In all, {at_once} at a time: about {_clock(max(sum(seconds) / at_once, *seconds))}, "
            f"{in_units(most_ram * at_once)} of RAM and {in_units(disk)} of disk.\n"
            "Measured here on each protocol's first env, without the final evaluation or "
            "validations that count episodes. Other games can need several times the memory."
        )


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


def _probe(config: Config) -> Costs:
    config = dataclasses.replace(
        config,
        learning_starts=0 if config.offline else WARM_UP_STEPS,
        actors=0,  # One process is timed, as the cluster may not be there yet.
        memory_directory="",
        compact=config.compact or bool(config.memory_directory),
        epsilon_start=config.epsilon_end,
        random_warmup=False,  # Validations play by the network too.
    )
    with ExitStack() as stack:
        loop = trainer.new_loop(config, UserObjects(), pieces.new_memory(config), stack)
        pieces.start(loop)
        half = max(1, config.learning_starts // 2)
        _seconds_a_step(loop, half)  # Loads the compiled code.
        playing = _seconds_a_step(loop, half)
        _seconds_a_step(loop, config.update_every)
        learning = _seconds_a_step(loop, config.update_every, SECONDS_OF_LEARNING)
    weights = sum(4 * parameter.numel() for parameter in loop.agent.online.parameters())
    return Costs(playing, learning, loop.memory.bytes_per_transition, weights)


def _seconds_a_step(loop: Loop, steps: int, at_least_seconds: float = 0) -> float:
    first = loop.counters.step
    began = time.monotonic()
    while loop.counters.step < first + steps or time.monotonic() < began + at_least_seconds:
        loop.take_step()
    return (time.monotonic() - began) / (loop.counters.step - first)
