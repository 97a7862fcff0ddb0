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

import gymnasium as gym
import machine

from relive.agents import DQN, Rule
from relive.agents.networks.images import Image
from relive.configs import AgentConfig, load
from relive.memory import ReplayMemory
from relive.training import Callback, pieces, train, trainer
from relive.training.callbacks.base import UsersCallbacks
from relive.training.loop import Loop
from relive.training.pieces import UserObjects
from relive.training.run import Run
from relive.training.system import torch_settings
from relive.wrappers import capture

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


class Squared(Rule):
    def loss(self, online, target, batch):
        chosen = online(batch.obs).gather(1, batch.action[:, None])[:, 0]
        error = batch.reward + batch.discount * target(batch.next_obs).amax(1) - chosen
        return error**2, error


def gain_for_an_own_rule() -> None:
    env = capture(gym.make("CartPole-v1"), memory := ReplayMemory(9))
    env.reset(seed=0)
    env.step(0)
    batch, spaces = memory.sample(128), (env.observation_space, env.action_space)
    configs = [AgentConfig(layer_norm=True, fused=fused) for fused in (True, False)]
    agents = [DQN(*spaces, config, rule=Squared()) for config in configs]
    with torch_settings(1, 0):
        fast, plain = in_turns([partial(agent.learn, batch) for agent in agents], calls=20)
    figures = f"{fast * 1e3:.3g} | {plain * 1e3:.3g} | {plain / fast:.2f}x"
    print(f"| Compiled passes | An own rule, 128x128 with LayerNorm | {figures} |")


def cost_of_an_idle_callback() -> None:
    """The share of a run's time that is spent on calling a user's `on_step` that does nothing."""

    class Idle(Callback):
        def on_step(self, run):
            pass

    def timed(callbacks, run):
        start = time.perf_counter()
        on_step(callbacks, run)
        seconds.append(time.perf_counter() - start)

    on_step, seconds = UsersCallbacks.on_step, []
    with tempfile.TemporaryDirectory() as out, mock.patch.object(UsersCallbacks, "on_step", timed):
        result = train(callbacks=[Idle()], eval_episodes=0, out=out, quiet=True)
    print(
        f"A callback that does nothing takes {sum(seconds) / result.summary['train_seconds']:.1%}"
    )


if __name__ == "__main__":
    print(machine.describe("torch", "numba"))
    print("| Fast path | Work | Update, ms | Without it | Gain |\n|---|---|---|---|---|")
    for case in CASES:
        gain(*case)
    gain_for_an_own_rule()
    cost_of_an_idle_callback()
    for name in ("cartpole", "sb3-cartpole", "cleanrl-cartpole"):
        cost_of_callbacks(name)
