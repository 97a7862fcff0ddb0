"""Races the memory against cpprb, Stable-Baselines3 and TorchRL, taking turns in one process.

python benchmarks/memory_race.py [--plot docs/images/memory.png]
"""

import argparse
import itertools
import multiprocessing
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import gymnasium as gym
import machine
import numpy as np
import scene_frames
import torch
from atari_frames import GAMES, recording, transitions
from contenders import Compact, Cpprb, Relive, StableBaselines3, TorchRL, in_own_layout

from relive.wrappers import capture

CONTENDERS = (Relive, Compact, Cpprb, StableBaselines3, TorchRL)
SCENE = "vizdoom"
SCENE_ROWS = 4_000
ATARI = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
VECTOR = gym.spaces.Box(-np.inf, np.inf, (4,), np.float32)
TURN = 50  # Calls that one contender makes before the next takes over.
Figures = dict[str, float]


class Playback(gym.Env):
    """Plays recorded steps, so that the env's own time is small and the same with and without."""

    def __init__(self, space: gym.Space) -> None:
        self.observation_space, self.action_space = space, gym.spaces.Discrete(18)
        self.next_step: tuple = ()

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple:
        return self.next_step[0], {}

    def step(self, action: int) -> tuple:
        return self.next_step[3], self.next_step[2], self.next_step[4], False, {}


def player(env: gym.Env) -> Callable[..., None]:
    playback, needs_reset = env.unwrapped, True

    def play(*step: Any) -> None:
        nonlocal needs_reset
        playback.next_step = step
        if needs_reset:
            env.reset()
        needs_reset = env.step(step[1])[2]

    return play


def race_adds(contenders: list[Any], space: gym.Space, steps: Iterable[tuple]) -> Figures:
    """Mean microseconds a step. Ours is what `capture` adds to the env's own."""
    steps, count = iter(steps), 0
    ours = [contender for contender in contenders if isinstance(contender, Relive)]
    adds = {contender: contender.add for contender in contenders}
    adds |= {each: player(capture(Playback(space), each.memory)) for each in ours}
    adds[None] = player(Playback(space))
    seconds: dict[Any, float] = defaultdict(float)
    while turn := list(itertools.islice(steps, TURN)):
        for contender, add in adds.items():
            prepared = [in_own_layout(contender, step) for step in turn]
            start = time.perf_counter()
            for step in prepared:
                add(*step)
            seconds[contender] += time.perf_counter() - start
        count += len(turn)
    for each in ours:
        seconds[each] -= seconds[None]
    return {contender.name: seconds[contender] / count * 1e6 for contender in contenders}


def race_samples(contenders: list[Any], turns: int) -> Figures:
    """Microseconds for a batch of 32 and its priority update, the median over the turns."""
    times = defaultdict(list)
    for _, contender in itertools.product(range(turns), contenders):
        start = time.perf_counter()
        for _ in range(TURN):
            contender.sample()
        times[contender.name].append((time.perf_counter() - start) / TURN * 1e6)
    return {name: statistics.median(turn_times) for name, turn_times in times.items()}


def steps_of(game: str, rows: int) -> tuple[gym.Space, Iterator[tuple]]:
    if game == SCENE:
        return gym.spaces.Box(0, 255, scene_frames.SHAPE, np.uint8), scene_frames.transitions(rows)
    return ATARI, transitions(recording(game, rows))


def filled(kind: type, capacity: int, space: gym.Space, steps: Iterator[tuple]) -> Any:
    contender = kind(capacity, space)
    for step in itertools.islice(steps, capacity - 1):  # An iterator that ends frees its recording.
        contender.add(*in_own_layout(contender, step))
    contender.sample()
    return contender


def resident_bytes(kind: type, game: str, rows: int) -> float:
    """How much a fresh process grows for each transition, once the code is loaded."""
    filled(kind, 100, *steps_of(game, rows))
    space, steps = steps_of(game, rows)
    growth = machine.watch_growth()
    _kept = filled(kind, rows, space, steps)
    return growth() / rows


def resident_sizes(game: str, rows: int) -> Figures:
    """Call it before any race, whose freed memory would blur what a forked process grows by."""
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        pool.apply(resident_bytes, (Relive, game, rows))  # It may have to record the game first.
        return {kind.name: pool.apply(resident_bytes, (kind, game, rows)) for kind in CONTENDERS}


def race_game(game: str, rows: int, sizes: Figures) -> dict[str, Figures]:
    space, steps = steps_of(game, rows)
    contenders = [kind(rows, space) for kind in CONTENDERS]
    adds = race_adds(contenders, space, steps)
    nbytes = {each.name: each.memory.nbytes / rows for each in contenders[:2]}
    return {"bytes": sizes, "nbytes": nbytes, "add": adds, "sample": race_samples(contenders, 5)}


def cartpole_steps(count: int) -> Iterator[tuple]:
    env, rng = gym.make("CartPole-v1"), np.random.default_rng(0)
    obs, _ = env.reset(seed=0)
    for action in rng.integers(2, size=count).tolist():
        next_obs, reward, done, _, _ = env.step(action)
        yield obs, action, reward, next_obs, done
        obs = env.reset()[0] if done else next_obs


def filled_with_vectors(kind: type, rows: int) -> Any:
    contender, rng, size = kind(rows, VECTOR), np.random.default_rng(0), 100_000
    obs = rng.random((size + 1, 4), np.float32)
    for _ in range(rows // size):
        obs = np.concatenate([obs[-1:], rng.random((size, 4), np.float32)])
        contender.add_many(
            obs[:-1], np.zeros(size, int), np.ones(size), obs[1:], np.zeros(size, bool)
        )
    return contender


def row(label: str, figures: Figures) -> str:
    cells = [
        f"{figures[k.name]:,.{int(figures[k.name] < 100)}f}" if k.name in figures else ""
        for k in CONTENDERS
    ]
    return f"| {label} | {' | '.join(cells)} |"


def mean_over(games: dict[str, dict[str, Figures]], measure: str) -> Figures:
    names = games[GAMES[0]][measure]
    return {
        name: statistics.fmean(game[measure][name] for game in games.values()) for name in names
    }


def plot(games: dict[str, dict[str, Figures]], path: str) -> None:
    from matplotlib.figure import Figure

    titles = {
        "bytes": "Resident bytes a transition",
        "add": "Add, microseconds",
        "sample": "Sample 32, microseconds",
    }
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    for axes, (measure, title) in zip(
        figure.subplots(1, 3, sharey=True), titles.items(), strict=True
    ):
        for i, kind in enumerate(CONTENDERS):
            values = [game[measure][kind.name] for game in games.values()]
            axes.barh(np.arange(len(games)) + 0.17 * (i - 2), values, 0.17, label=kind.name)
        axes.set_title(title, fontsize=10)
        axes.set_xscale("log")
        axes.tick_params(which="minor", labelbottom=False)
        axes.set_yticks(range(len(games)), list(games))
        axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False
    )
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=20_000, help="transitions of each game")
    parser.add_argument("--plot", help="also draw each game's figures in this file")
    arguments = parser.parse_args()
    print(machine.describe("numba", "cpprb", "stable-baselines3", "torchrl"))
    np.empty(31 * 2**20, np.uint8)  # As in `torch_settings`: else a batch may fault in fresh pages.
    torch.set_num_threads(1)
    warm_up = [Relive(40, VECTOR), Compact(40, VECTOR)]  # Loads the compiled code.
    race_adds(warm_up, VECTOR, cartpole_steps(100))
    race_samples(warm_up, 1)

    lengths = dict.fromkeys(GAMES, arguments.rows) | {SCENE: SCENE_ROWS}
    sizes = {game: resident_sizes(game, rows) for game, rows in lengths.items()}
    games = {game: race_game(game, rows, sizes[game]) for game, rows in lengths.items()}
    scene = games.pop(SCENE)
    small = race_adds(
        [kind(50_000, VECTOR) for kind in CONTENDERS[:-1]], VECTOR, cartpole_steps(50_000)
    )
    million = race_samples([filled_with_vectors(kind, 10**6) for kind in (Relive, Cpprb)], 200)
    print(f"\n| | {' | '.join(kind.name for kind in CONTENDERS)} |\n{'|---' * 6}|")
    print(row("Resident bytes an Atari transition", mean_over(games, "bytes")))
    print(row("The same by `nbytes`", mean_over(games, "nbytes")))
    print(row("Sample 32 Atari stacks and update, µs", mean_over(games, "sample")))
    print(row("Sample 32 of 1M four-float rows, µs", million))
    print(row("Capture or add an Atari step, µs", mean_over(games, "add")))
    print(row("Capture or add a CartPole step, µs", small))
    print(row("Resident bytes a ViZDoom transition", scene["bytes"]))
    print(row("The same by `nbytes`", scene["nbytes"]))
    print(row("Sample 32 of those and update, µs", scene["sample"]))
    print(row("Capture or add one, µs", scene["add"]))
    for name in scene["nbytes"]:
        sizes = {game: round(figures["nbytes"][name]) for game, figures in games.items()}
        print(f"\n{name}, nbytes a transition by game: {sizes}")
    if arguments.plot:
        plot(games | {SCENE: scene}, arguments.plot)


if __name__ == "__main__":
    main()
