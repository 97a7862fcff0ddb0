"""Where the time of a step goes, in the loop that acts and learns in turn.

python benchmarks/step_profile.py [--device cuda]
"""

import argparse
import dataclasses
import multiprocessing
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import machine
import torch
from torch.utils.flop_counter import FlopCounterMode

from relive.agents import DQN
from relive.configs import Config, load
from relive.training import pieces, trainer
from relive.training.loop import Loop
from relive.training.pieces import UserObjects
from relive.training.system import usable_cores

PONG = {"learning_starts": 1_000, "epsilon_steps": 1, "capacity": 10_000}


def split(config: Config, warm_up: int, steps: int, wait: bool = False) -> dict[str, float]:
    """Seconds in each part of the real loop. A GPU only queues its work, unless told to `wait`."""
    seconds = defaultdict(float)

    def timed(owner: Any, method: str, part: str) -> None:
        function = getattr(owner, method)

        def call(*arguments: Any, **options: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments, **options)
            if wait and part == "learning":
                torch.cuda.synchronize()
            seconds[part] += time.perf_counter() - start
            return result

        setattr(owner, method, call)

    with ExitStack() as stack:
        loop = trainer.new_loop(config, UserObjects(), pieces.new_memory(config), stack)
        loop.player.start()
        while loop.counters.step < warm_up:
            loop.take_step()
        for method in ("step", "reset"):
            timed(loop.player.env.env, method, "env")
            timed(loop.player.env, method, "capture")
        for method in ("sample", "update_priorities"):
            timed(loop.memory, method, "sampling")
        timed(loop.agent, "act", "acting")
        timed(loop.agent, "learn", "learning")
        start, updates = time.perf_counter(), loop.counters.updates
        while loop.counters.step < warm_up + steps:
            loop.take_step()
        loop.require_finite()  # Waits for a GPU.
        seconds["all"], seconds["updates"] = (
            time.perf_counter() - start,
            loop.counters.updates - updates,
        )
        seconds["capture"] -= seconds["env"]
        seconds["floor"] = operations(loop) / product_rate(config.device)
    return seconds


def operations(loop: Loop) -> int:
    """In the matrix products and convolutions of one update, as torch counts them."""
    spaces = loop.agent.observation_space, loop.agent.action_space
    agent = DQN(*spaces, dataclasses.replace(loop.config, fused=False))
    with FlopCounterMode(display=False) as counter:
        agent.learn(loop.memory.sample(loop.config.batch_size))
    return counter.get_total_flops()


def onednn_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """On AMD processors with AVX-512 it is faster than torch.mm."""
    return torch.ops.mkldnn._linear_pointwise.default(a, b, None, "none", [], "")


def product_rate(device: str) -> float:
    """The most operations a second that any of torch's libraries reaches, in float32."""
    best, a = 0.0, torch.randn((768, 768) if device == "cpu" else (4096, 4096), device=device)
    has_onednn = device == "cpu" and torch.backends.mkldnn.is_available()
    for product in [torch.mm, *[onednn_product] * has_onednn]:
        for _ in range(20):
            start = time.perf_counter()
            product(a, a)[0, 0].item()
            best = max(best, 2 * len(a) ** 3 / (time.perf_counter() - start))
    return best


def fresh(function: Callable[..., Any], *arguments: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def print_splits(device: str) -> None:
    small = {"device": device, "threads": 1, "overlap": False}
    images = small | {"threads": usable_cores()} if device == "cpu" else small
    cases = {
        "sb3-cartpole": (load("sb3-cartpole", **small), 8_192, 8_192),
        "sb3-atari": (load("sb3-atari", **PONG, **images), 1_200, 800),
        "der": (load("der", **images), 1_700, 400),
        "minatar": (load("minatar", **small, epsilon_steps=1, epsilon_delay=0), 5_100, 2_000),
        "pong-fast": (
            load("pong-fast", **images, learning_starts=1_000, epsilon_steps=1),
            1_400,
            2_400,
        ),
    }
    parts = ("env", "capture", "acting", "sampling", "learning")
    print(
        f"| Preset | µs a step | {' | '.join(parts)} | Update, ms | Its floor, ms |\n{'|---' * 9}|"
    )
    for name, (config, warm_up, steps) in cases.items():
        took = fresh(split, config, warm_up, steps, device != "cpu")
        shares = " | ".join(f"{took[part] / took['all']:.0%}" for part in parts)
        update = f"{took['learning'] / took['updates'] * 1e3:.3g} | {took['floor'] * 1e3:.2g}"
        print(f"| `{name}` | {took['all'] / steps * 1e6:,.0f} | {shares} | {update} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    print(machine.describe("torch", "numba"))
    print_splits(parser.parse_args().device)
