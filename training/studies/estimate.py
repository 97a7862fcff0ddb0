"""What a sweep will take, from a second of real training for each of its protocols."""

import dataclasses
import datetime
import time
from typing import NamedTuple

import psutil

from ...configs import Config
from ...memory.checks import in_units
from .. import importing
from ..errors import describe
from ..process import torch_settings
from ..trainer import Trainer, bytes_a_transition, new_memory
from .plan import Job
from .published import protocol_of

WARM_UP_STEPS = 1_000


class Costs(NamedTuple):
    playing: float  # Seconds a step, without updates.
    learning: float  # Seconds a step, with them.
    row_bytes: float
    weight_bytes: int


def print_estimates(jobs: list[Job], at_once: int) -> None:
    probed: dict[str, Costs] = {}
    seconds, disk, most_ram = [], 0.0, 0.0
    for name, config in jobs:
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
        disk, most_ram = disk + size, max(most_ram, ram)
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
        learning_starts=WARM_UP_STEPS,
        epsilon_start=config.epsilon_end,
        random_warmup=False,  # Validations play by the network too.
    )
    network = importing.find_network(config.network)
    trainer = Trainer(config, None, network, new_memory(config))

    def seconds_a_step(steps: int, at_least_seconds: float = 0) -> float:
        first, began = trainer.counters.step, time.monotonic()
        while trainer.counters.step < first + steps or time.monotonic() < began + at_least_seconds:
            trainer.step()
        return (time.monotonic() - began) / (trainer.counters.step - first)

    try:
        with torch_settings(config.threads, 0):
            trainer.player.start()
            seconds_a_step(WARM_UP_STEPS // 2)  # Loads the compiled code.
            playing = seconds_a_step(WARM_UP_STEPS // 2)
            seconds_a_step(config.update_every)
            learning = seconds_a_step(config.update_every, 1.0)
    finally:
        trainer.env.close()
    weights = sum(4 * p.numel() for p in trainer.agent.online.parameters())
    return Costs(playing, learning, bytes_a_transition(trainer.memory, config), weights)
