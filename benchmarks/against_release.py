"""Compares this checkout with another release of Relive: its speed, or what its runs learn.

    python benchmarks/against_release.py OTHER_PYTHON [PRESET ...]
    python benchmarks/against_release.py OTHER_PYTHON --weights

OTHER_PYTHON is the interpreter of an environment that has the other release.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import machine
from turns import Contender, race

from relive.configs.files import PRESETS


def compare_speed(other_python: str, presets: list[str], seconds: float) -> None:
    print(machine.describe("torch", "numba"))
    print("| Preset | Steps a second | The other release | Ratio |\n|---|---|---|---|")
    for preset in presets:
        both = [Contender(preset, {}), Contender(preset, {}, python=other_python)]
        ours, theirs = (figures.steps_a_second for figures in race(both, seconds))
        print(f"| `{preset}` | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.2f} |", flush=True)


def compare_weights(other_python: str) -> bool:
    script = Path(__file__).with_name("short_runs.py")
    both = [
        subprocess.Popen([python, script], stdout=subprocess.PIPE)
        for python in (sys.executable, other_python)
    ]
    ours, theirs = (json.loads(process.communicate()[0]) for process in both)
    different = [name for name in ours if ours[name] != theirs[name]]
    refused = sum(ours[name] == theirs[name] == "refused" for name in ours)
    for name in different:
        print(f"{name}: {ours[name]} here, {theirs[name]} there")
    equal = len(ours) - refused - len(different)
    print(f"{equal} runs are equal bit for bit, {len(different)} differ, and both refuse {refused}")
    return not different


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other_python")
    parser.add_argument("presets", nargs="*", default=list(PRESETS))
    parser.add_argument("--seconds", type=float, default=6, help="of training, for each release")
    parser.add_argument("--weights", action="store_true", help="compare short runs instead")
    arguments = parser.parse_args()
    if arguments.weights:
        sys.exit(not compare_weights(arguments.other_python))
    compare_speed(arguments.other_python, arguments.presets, arguments.seconds)
