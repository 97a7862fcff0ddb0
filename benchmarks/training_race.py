"""Races our presets against themselves on one thread, Stable-Baselines3 and an earlier release.

    python benchmarks/training_race.py [--release OTHER_PYTHON] [--seconds 10] [RACE ...]

Each contender is a process of its own, and they take short turns. The first line of a race is the
one that the others are compared with. Stable-Baselines3 has the same settings, network and updates,
and one thread or all, whichever suits it. OTHER_PYTHON is the interpreter of an environment that
has the other release.
"""

import argparse
from contextlib import nullcontext

import machine
from turns import RUNNER, Contender, one_core_held, race

from relive.configs.files import PRESETS
from relive.training.system import usable_cores

ONE_THREAD = {"threads": 1}
OVERLAP = {"overlap": True}
SLOW = {"wrappers": [f"{RUNNER}:Slow"]}
HELD = ", one core held"
PEER = "Stable-Baselines3"
HEADER = "| Race | Contender | Steps a second | Ratio | Resident MB |\n|---|---|---|---|---|"


def peers(preset: str, device: str = "cpu") -> dict[str, Contender]:
    return {
        f"{PEER}, threads {threads}": Contender(
            preset, {"threads": threads, "device": device}, "sb3"
        )
        for threads in sorted({1, usable_cores()})
    }


def races(release: str | None) -> dict[str, dict[str, Contender]]:
    def ours(preset: str, settings: dict | None = None) -> dict[str, Contender]:
        default = Contender(preset, {"device": "cpu"} | (settings or {}))
        earlier = {"The other release": default._replace(python=release)} if release else {}
        return earlier | {"Relive": default}

    def one(name: str, preset: str, settings: dict) -> dict[str, Contender]:
        return {f"Relive, {name}": Contender(preset, {"device": "cpu"} | settings)}

    def on_one_thread(preset: str) -> dict[str, Contender]:
        return one("one thread", preset, ONE_THREAD)

    def overlapped(preset: str) -> dict[str, Contender]:
        return one("overlap", preset, OVERLAP)

    in_turn = one("no overlap", "pong-fast", {"overlap": False})
    env_alone = {"The env alone": Contender("general", {}, "random_play")}
    table = {
        "pong-fast": on_one_thread("pong-fast") | in_turn | ours("pong-fast"),
        "sb3-atari": peers("sb3-atari") | ours("sb3-atari") | overlapped("sb3-atari"),
        "sb3-cartpole": peers("sb3-cartpole") | ours("sb3-cartpole"),
        "der": ours("der") | overlapped("der"),
        "general": ours("general") | overlapped("general"),
        "cartpole": ours("cartpole") | overlapped("cartpole"),
        "compact": ours("pong-fast") | one("compact", "pong-fast", {"compact": True}),
        "slow env": env_alone | ours("general", SLOW),
    }
    return table | {preset + HELD: on_one_thread(preset) | ours(preset) for preset in PRESETS}


def rows(name: str, contenders: dict[str, Contender], seconds: float) -> list[str]:
    """Run a race, and return its lines of the table."""
    with one_core_held() if name.endswith(HELD) else nullcontext():
        results = dict(zip(contenders, race(list(contenders.values()), seconds), strict=True))
    rates = {who: figures.steps_a_second for who, figures in results.items()}
    peers_rates = [rate for who, rate in rates.items() if who.startswith(PEER)]
    base = max(peers_rates, default=next(iter(rates.values())))
    return [
        f"| {name} | {who} | {rate:,.0f} | {rate / base:.2f} | {resident / 1e6:.0f} |"
        for who, (rate, resident) in results.items()
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("races", nargs="*", help="their names, or 'one core held'; by default all")
    parser.add_argument("--release", metavar="OTHER_PYTHON")
    parser.add_argument("--seconds", type=float, default=10, help="of training, for each contender")
    arguments = parser.parse_args()
    print(machine.describe("torch", "stable-baselines3"), HEADER, sep="\n")
    for name, contenders in races(arguments.release).items():
        if not arguments.races or {name, *name.split(", ")[1:]} & {*arguments.races}:
            print(*rows(name, contenders, arguments.seconds), sep="\n", flush=True)
