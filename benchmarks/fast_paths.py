"""What each fast path gains over plain torch, and what the built-in callbacks cost.

    python benchmarks/fast_paths.py

Each pair is timed in short turns in one process, and the medians of the turns are compared.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from unittest import mock

import machine

from relive.agents import DQN
from relive.agents.networks.images import Image
from relive.configs import load
from relive.training import pieces, train, trainer
from relive.training.loop import Loop
from relive.training.pieces import UserObjects
from relive.training.run import Run

TURNS = 30


def in_turns(functions: list[Callable[[], object]], calls: int) -> list[float]:
    """The median seconds of a call of each function."""
    times: list[list[float]] = [[] for _ in functions]
    for _ in range(TURNS):
        for function, own in zip(functions, times, strict=True):
            start = time.perf_counter()
            for _ in range(calls):
                function()
            own.append((time.perf_counter() - start) / calls)
    return [statistics.median(own) for own in times]


def without_fusing(agent: DQN, preset: str) -> DQN:
    return DQN(agent.observation_space, agent.action_space, load(preset, fused=False), seed=0)


def without_convolutions(agent: DQN, preset: str) -> DQN:
    other = DQN(agent.observation_space, agent.action_space, load(preset), seed=0)
    for module in (*other.online.modules(), *other.target.modules()):
        if isinstance(module, Image):
            module.shortcut = None
    return other


def without_rmsprop(agent: DQN, preset: str) -> DQN:
    other = DQN(agent.observation_space, agent.action_space, load(preset), seed=0)
    other.optimizer.rmsprop_shortcut = None
    return other


CASES = [
    ("The fused update", without_fusing, "cartpole", "CartPole-v1"),
    ("The fused update", without_fusing, "sb3-cartpole", "CartPole-v1"),
    ("The fused update", without_fusing, "minatar", "MinAtar/Breakout-v0"),
    ("Convolutions", without_convolutions, "pong-fast", "ALE/Pong-v5"),
    ("Convolutions", without_convolutions, "pong-fast", "ALE/BattleZone-v5"),
    ("Convolutions", without_convolutions, "atari", "ALE/Breakout-v5"),
    ("Convolutions", without_convolutions, "sb3-atari", "ALE/Pong-v5"),
    ("Convolutions", without_convolutions, "sb3-atari", "ALE/BattleZone-v5"),
    ("RMSprop", without_rmsprop, "nature", "ALE/Pong-v5"),
    ("RMSprop", without_rmsprop, "dueling", "ALE/Pong-v5"),
]


def gain(name: str, make_plain: Callable[[DQN, str], DQN], preset: str, env: str) -> None:
    config = load(preset, env=env, learning_starts=10**6, capacity=5_000, overlap=False)
    with ExitStack() as stack:
        loop = trainer.new_loop(config, UserObjects(), pieces.new_memory(config), stack)
        loop.player.start()
        while loop.counters.step < 2_000:
            loop.take_step()

        def update(agent: DQN) -> None:
            agent.learn(loop.memory.sample(config.batch_size))

        agents = loop.agent, make_plain(loop.agent, preset)
        fast, plain = in_turns([partial(update, agent) for agent in agents], calls=4)
    figures = f"{fast * 1e3:.3g} | {plain * 1e3:.3g} | {plain / fast:.2f}x"
    print(f"| {name} | `{preset}`, {env} | {figures} |")


def cost_of_callbacks(preset: str) -> None:
    """The share of a real run's loop that is spent outside `take_step`, without validations."""
    seconds = {Loop.take_step: 0.0, Run.train: 0.0}

    def timed(method: Callable[[Loop], object]) -> Callable[[Loop], object]:
        def call(loop: Loop) -> object:
            start = time.perf_counter()
            result = method(loop)
            seconds[method] += time.perf_counter() - start
            return result

        return call

    with (
        tempfile.TemporaryDirectory() as out,
        mock.patch.object(Loop, "take_step", timed(Loop.take_step)),
        mock.patch.object(Run, "train", timed(Run.train)),
    ):
        settings = {"validate_every": 0, "score": "last", "eval_episodes": 0}
        train(preset=preset, steps=32_000, **settings, out=out, quiet=True)
    share = 1 - seconds[Loop.take_step] / seconds[Run.train]
    print(f"`{preset}`: the built-in callbacks, with their logging, take {share:.1%} of the loop")


if __name__ == "__main__":
    print(machine.describe("torch", "numba"))
    print("| Fast path | Work | Update, ms | Without it | Gain |\n|---|---|---|---|---|")
    for case in CASES:
        gain(*case)
    for name in ("cartpole", "sb3-cartpole", "cleanrl-cartpole"):
        cost_of_callbacks(name)
