"""Runs the CUDA tests and the race on a GPU, and prints one table.

    python benchmarks/gpu.py [--device cuda]

The tests get what the races leave of seven and a half minutes.
A contender that fails, or that takes two minutes to start, shows nan. `--device cpu` rehearses it.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import machine
import torch
from training_race import HEADER, PEER, rows
from turns import Contender

LIMIT = 450  # Seconds for everything. The tests get what the races leave.
SECONDS = 5  # Of training, for each contender.
PATHS = {
    "Relive": {},
    "Relive, pinned": {"cuda_pinned": True},
    "Relive, CUDA graphs": {"cuda_graph": True},
    "Relive, overlap": {"overlap": True},
}


def races(device: str) -> dict[str, dict[str, Contender]]:
    on_device = {"device": device, "threads": 2}
    ours = {who: Contender("sb3-atari", on_device | path) for who, path in PATHS.items()}
    theirs = {
        PEER: Contender("sb3-atari", on_device, "sb3"),
        "CleanRL-style, compiled": Contender("sb3-atari", on_device, "cleanrl_style"),
    }
    pong = {
        "Relive": Contender("pong-fast", {"device": device}),
        "Relive, CUDA graphs": Contender("pong-fast", {"device": device, "cuda_graph": True}),
    }
    return {"sb3-atari": theirs | ours, "pong-fast": pong}


def run_tests(seconds: float) -> str:
    """pytest's last line. Its failures are printed above the table."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/agents/test_cuda.py"]
    try:
        done = subprocess.run(
            command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        return f"not finished in {seconds:.0f} s"
    output = (done.stdout + done.stderr).strip()
    if done.returncode:
        print(output)
    return done.stdout.strip().rpartition("\n")[2]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda")
    device = parser.parse_args().device
    if device != "cpu" and not torch.cuda.is_available():
        sys.exit("torch finds no GPU. To rehearse the command, give --device cpu.")
    deadline = time.monotonic() + LIMIT
    table = [row for name, race in races(device).items() for row in rows(name, race, SECONDS)]
    table.append(f"| The CUDA tests | {run_tests(max(1, deadline - time.monotonic()))} | | | |")
    card = "no GPU" if device == "cpu" else torch.cuda.get_device_name(device)
    print(f"{machine.describe('torch', 'stable-baselines3')}, {card}", HEADER, *table, sep="\n")
