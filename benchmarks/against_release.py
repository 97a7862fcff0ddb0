"""Times each preset while it learns, beside another release of Relive.

    python benchmarks/against_release.py OTHER_PYTHON [PRESET ...]

OTHER_PYTHON is the interpreter of an environment that has the other release.
"""

import argparse

import machine
from turns import Contender, race

from relive.configs.files import PRESETS

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other_python")
    parser.add_argument("presets", nargs="*", default=list(PRESETS))
    parser.add_argument("--seconds", type=float, default=6, help="of training, for each release")
    arguments = parser.parse_args()
    print(machine.describe("torch", "numba"))
    print("| Preset | Steps a second | The other release | Ratio |\n|---|---|---|---|")
    for preset in arguments.presets:
        both = [Contender(preset, {}), Contender(preset, {}, python=arguments.other_python)]
        ours, theirs = (figures.steps_a_second for figures in race(both, arguments.seconds))
        print(f"| `{preset}` | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.2f} |", flush=True)
