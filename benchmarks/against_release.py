"""Times each preset while it learns, beside another release of Relive.

    python benchmarks/against_release.py OTHER_PYTHON [PRESET ...]

OTHER_PYTHON is the interpreter of an environment that has the other release. Both train the same
preset, and are paused in turns of a fifth of a second, so that both meet the same machine.
"""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import machine

from relive.configs import load
from relive.configs.files import PRESETS

TURN = 0.2  # Seconds.


def start(python: str, preset: str, out: Path) -> subprocess.Popen:
    """A run as it goes for most of its length: learning, with epsilon at its end."""
    config = load(preset)
    flags = {
        "steps": 10**9,
        "learning-starts": 256,
        "epsilon-steps": 1,
        "epsilon-delay": 0,
        "capacity": min(config.capacity, 100_000),
        "log-every": 8 if config.frame_stack > 1 else 32 if config.convolutions else 128,
        "held-out-states": 0,
        "validation-starts": 10**9,
        "checkpoint-every": 10**9,
        "out": out,
    }
    command = [python, "-m", "relive.training.cli", "train", preset]
    command += [f"--{name}={value}" for name, value in flags.items()]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=out.parent)


def logged_step(out: Path) -> int:
    path = out / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return next((json.loads(line)["step"] for line in reversed(lines) if "updates" in line), 0)


def steps_a_second(preset: str, pythons: list[str], seconds: float) -> list[float]:
    with tempfile.TemporaryDirectory() as scratch:
        outs = [Path(scratch, str(number)) for number in range(len(pythons))]
        runs = [start(python, preset, out) for python, out in zip(pythons, outs, strict=True)]
        try:
            for run, out in zip(runs, outs, strict=True):
                while logged_step(out) < 300:
                    if run.poll() is not None:
                        sys.exit(f"{preset} stopped before it could be timed")
                    time.sleep(0.1)
                run.send_signal(signal.SIGSTOP)
            first = [logged_step(out) for out in outs]
            for run in runs * round(seconds / TURN):
                run.send_signal(signal.SIGCONT)
                time.sleep(TURN)
                run.send_signal(signal.SIGSTOP)
            return [(logged_step(out) - at) / seconds for out, at in zip(outs, first, strict=True)]
        finally:
            for run in runs:
                run.kill()
                run.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other_python")
    parser.add_argument("presets", nargs="*", default=list(PRESETS))
    parser.add_argument("--seconds", type=float, default=6, help="of training, for each release")
    arguments = parser.parse_args()
    print(machine.describe("torch", "numba"))
    print("| Preset | Steps a second | The other release | Ratio |\n|---|---|---|---|")
    for preset in arguments.presets:
        pythons = [sys.executable, arguments.other_python]
        ours, theirs = steps_a_second(preset, pythons, arguments.seconds)
        print(f"| `{preset}` | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
