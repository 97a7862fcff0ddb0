"""How collection grows with the actors, and how many of them one learner can serve.

    python benchmarks/actors_race.py slow|intake

slow: the steps a second of 1 and 16 actors, on an env that sleeps 10 ms a step. It starts a Ray.
intake: for Atari, an actor's rate, the bytes that it sends, and the rate at which the learner
stores them, with no updates and with those of `pong-fast`. It needs no Ray.
"""

import argparse
import dataclasses
import pickle
import tempfile
import time
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import machine
import torch

from relive.training import Callback, train, trainer
from relive.training.apex import Actor, Weights
from relive.training.pieces import UserObjects, new_memory
from relive.training.settings import for_new_run

SECONDS = 10


class Sleepy(gym.Wrapper):
    def __init__(self) -> None:
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action: Any) -> Any:
        time.sleep(0.01)
        return self.env.step(action)


class Stopwatch(Callback):
    """It starts once every actor has ended an episode, and the pieces that waited are taken."""

    def __init__(self) -> None:
        self.heard: set[int] = set()
        self.times: list[float] = []

    def on_episode(self, run: Any, episode: Any) -> None:
        self.heard.add(episode.env)

    def on_step(self, run: Any) -> None:
        if len(self.heard) == run.config.actors:
            self.times.append(time.perf_counter())
            if self.times[-1] > self.times[0] + 2 + SECONDS:
                run.stop()

    def rate(self) -> float:
        timed = [moment for moment in self.times if moment > self.times[0] + 2]
        return (len(timed) - 1) / (timed[-1] - timed[0])


def slow() -> None:
    rates = []
    for actors in (1, 16):
        watch = Stopwatch()
        settings = {"actors": actors, "num_envs": 1, "steps": 10**9, "eval_episodes": 0}
        settings |= {"validate_every": 0, "score": "last", "learning_starts": 100}
        with tempfile.TemporaryDirectory() as out:
            train(Sleepy, **settings, callbacks=[watch], out=out, quiet=True)
        rates.append(watch.rate())
        print(f"{actors} actors: {rates[-1]:,.0f} steps a second, {rates[-1] / rates[0]:.1f}x")


class Recorded:
    """Stands in for the team, with pieces that an actor has played."""

    def __init__(self, pieces: list[bytes]) -> None:
        self.pieces = iter(pieces)

    def next_piece(self, while_waiting: Any) -> Any:
        return 0, pickle.loads(next(self.pieces))

    def order(self, *arguments: Any) -> None:
        pass

    publish = order


def intake(game: str) -> None:
    changes = {"env": game, "actors": 1, "threads": 1, "learning_starts": 256}
    config = for_new_run("pong-fast", changes)
    rows = config.num_envs * config.piece_steps
    rates = []
    pieces: list[bytes] = []
    for settings in ({"learning_starts": 10**9}, {}):
        with ExitStack() as stack:
            own = dataclasses.replace(config, **settings)
            loop = trainer.new_loop(own, UserObjects(), new_memory(own), stack)
            if not pieces:
                actor = Actor(config, UserObjects(), 0)
                arrays = {name: t.numpy() for name, t in loop.agent.online.state_dict().items()}
                pieces.append(pickle.dumps(actor.play(Weights(0, arrays), 0)))
                began = time.process_time()
                pieces += [pickle.dumps(actor.play(Weights(0, arrays), 0)) for _ in range(8)]
                rates.append(8 * rows / (time.process_time() - began))
            loop._team = Recorded(pieces)
            while loop.counters.step < len(pieces) * rows:
                if loop.counters.step == 2 * rows:  # The compiled code is loaded by now.
                    began = time.process_time()
                loop.take_step()
            rates.append((loop.counters.step - 2 * rows) / (time.process_time() - began))
    sent = sum(map(len, pieces)) / len(pieces) / rows
    print(f"| {game} | {sent:,.0f} | {' | '.join(f'{rate:,.0f}' for rate in rates)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=["slow", "intake"])
    part = parser.parse_args().part
    torch.set_num_threads(1)
    print(machine.describe("torch", "ray"))
    if part == "slow":
        slow()
    else:
        print("| Game | Bytes sent a step | An actor plays | The learner stores | And learns |")
        print("|---" * 5 + "|")
        for game in ("ALE/Pong-v5", "ALE/MsPacman-v5", "ALE/BattleZone-v5"):
            intake(game)
