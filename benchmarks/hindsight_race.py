"""Hindsight on bit flipping with random goals, beside plain DQN and Stable-Baselines3.

    python benchmarks/hindsight_race.py [--plot FILE]

A task is solved once 90 of 100 new greedy episodes succeed. Both libraries have one thread, and the
same network, batch, schedules and updates a step.
"""

import argparse
import runpy
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import machine
import numpy as np
import stable_baselines3 as sb3
import torch
from curves import draw_curves
from stable_baselines3.common.vec_env import DummyVecEnv

from relive.configs import load
from relive.memory import Hindsight
from relive.training import Callback, train

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/bit_flipping.py"))
BitFlipping = EXAMPLE["BitFlipping"]
SETTINGS = EXAMPLE["SETTINGS"] | {"validate_every": 5_000, "eval_episodes": 0}
SOLVED = 0.9


class UntilSolved(Callback):
    def __init__(self) -> None:
        self.curve: list[tuple[int, float]] = []

    def on_log(self, run: Any, line: dict[str, Any]) -> None:
        if "validation_is_success" in line:
            self.curve.append((run.step, line["validation_is_success"]))
            if self.curve[-1][1] >= SOLVED:
                run.stop()


def ours(bits: int, seed: int, steps: int, hindsight: bool = True) -> tuple[list, float, Any]:
    watch = UntilSolved()
    settings = SETTINGS | {"seed": seed, "steps": steps, "hindsight": hindsight}
    with tempfile.TemporaryDirectory() as out:
        env = partial(BitFlipping, bits)
        result = train(env, **settings, callbacks=[watch], out=out, quiet=True)
    return watch.curve, result.summary["train_seconds"], result.memory


def theirs(bits: int, seed: int, steps: int) -> tuple[list, float, Any]:
    config = load("general", **SETTINGS)
    began = time.perf_counter()
    model = sb3.DQN(
        "MultiInputPolicy",
        DummyVecEnv([partial(BitFlipping, bits)] * config.num_envs),
        replay_buffer_class=sb3.HerReplayBuffer,
        policy_kwargs={"net_arch": list(config.hidden)},
        learning_rate=config.learning_rate,
        buffer_size=config.capacity,
        learning_starts=config.learning_starts,
        batch_size=config.batch_size,
        gamma=config.gamma,
        train_freq=config.update_every // config.num_envs,
        target_update_interval=config.target_every,
        exploration_fraction=config.epsilon_steps / steps,
        exploration_final_eps=config.epsilon_end,
        seed=seed,
    )
    curve: list[tuple[int, float]] = []

    def validate(*_: Any) -> bool:
        if model.num_timesteps // config.validate_every > len(curve):
            curve.append((model.num_timesteps, success_of(model, bits)))
        return not curve or curve[-1][1] < SOLVED

    model.learn(steps, callback=validate)
    return curve, time.perf_counter() - began, model.replay_buffer


def success_of(model: sb3.DQN, bits: int) -> float:
    envs = DummyVecEnv([partial(BitFlipping, bits)] * 100)
    obs = envs.reset()
    succeeded = np.zeros(100, bool)
    is_playing = np.ones(100, bool)
    while is_playing.any():
        obs, reward, done, _ = envs.step(model.predict(obs, deterministic=True)[0])
        succeeded |= is_playing & (reward == 0)
        is_playing &= ~done
    return succeeded.mean()


def race_sampling(memory: Any, buffer: Any) -> None:
    samplers = Hindsight(memory, BitFlipping().compute_reward), buffer
    times: list[list[float]] = [[], []]
    for _ in range(500):
        for sampler, own in zip(samplers, times, strict=True):
            began = time.perf_counter()
            sampler.sample(256)
            own.append(time.perf_counter() - began)
    our_time, their_time = map(statistics.median, times)
    print(
        f"Sampling 256 rows: {our_time * 1e6:.0f} µs against {their_time * 1e6:.0f} µs, "
        f"{their_time / our_time:.1f}x"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(machine.describe("torch", "stable-baselines3"))
    print("| Bits | Agent | Seed | Steps | Seconds | Success |\n|---|---|---|---|---|---|")
    plain = partial(ours, hindsight=False)
    cases = [
        (15, "Hindsight", ours, range(3), 100_000),
        (15, "Stable-Baselines3", theirs, range(3), 100_000),
        (15, "Plain DQN", plain, range(1), 100_000),
        (30, "Hindsight", ours, range(3), 600_000),
        (30, "Plain DQN", plain, range(1), 100_000),
    ]
    curves: dict[str, dict[str, list]] = {}
    memories = {}
    for bits, agent, function, seeds, steps in cases:
        for seed in seeds:
            curve, seconds, memories[bits, agent] = function(bits, seed, steps)
            curves.setdefault(f"{bits} bits", {}).setdefault(agent, []).append(curve)
            step, success = curve[-1]
            print(f"| {bits} | {agent} | {seed} | {step:,} | {seconds:.1f} | {success:.0%} |")
    race_sampling(memories[15, "Hindsight"], memories[15, "Stable-Baselines3"])
    if arguments.plot:
        draw_curves(curves, "steps", "success in validation", arguments.plot)
