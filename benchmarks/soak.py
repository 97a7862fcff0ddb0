"""Kills training processes at seeded moments, and checks that each run ends as if it never was.

python benchmarks/soak.py
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

TRAIN = [sys.executable, "-m", "relive.training.cli", "train"]
CARTPOLE = "--steps 24000 --checkpoint-every 400 --eval-episodes 5"
ATARI = (
    "--env ALE/Breakout-v5 --steps 4000 --learning-starts 500 --update-every 16 "
    "--checkpoint-every 200 --eval-episodes 0 --log-every 500"
)
CASES = {  # The flags, and how many kills.
    "CartPole, 8 envs": (CARTPOLE, 20),
    "CartPole, 1 env, prioritized and noisy": (
        f"{CARTPOLE} --steps 8000 --num-envs 1 --prioritized --noisy --update-every 8",
        14,
    ),
    "Breakout with sticky actions, 1 env": (f"{ATARI} --num-envs 1 --no-overlap", 8),
    "Breakout with sticky actions, 4 envs, overlapped": (f"{ATARI} --num-envs 4 --overlap", 8),
}


def outcome(run: Path) -> tuple[bytes, list[dict]]:
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return (run / "model.safetensors").read_bytes(), [line | {"seconds": 0} for line in lines]


def logged(run: Path) -> int:
    return (run / "metrics.jsonl").stat().st_size if (run / "metrics.jsonl").exists() else -1


def kill(arguments: list[str], run: Path, point: float, in_a_save: bool) -> bool:
    """Returns whether it left half a checkpoint behind."""
    stale = set(run.glob(".checkpoint*"))
    with subprocess.Popen([*TRAIN, *arguments], stdout=subprocess.PIPE) as process:
        process.stdout.readline()  # It is training.
        while logged(run) < point or (in_a_save and not set(run.glob(".checkpoint*")) - stale):
            assert process.poll() is None, "the run ended before it was killed"
            time.sleep(0.0005)
        process.kill()
    return bool(set(run.glob(".checkpoint*")) - stale)


def soak(flags: str, kills: int, rng: np.random.Generator, root: Path) -> str:
    straight, killed, arguments = root / "straight", root / "killed", flags.split()
    subprocess.check_output([*TRAIN, *arguments, "--checkpoint-every=0", f"--out={straight}"])
    arguments, in_saves = [*arguments, f"--out={killed}"], 0
    for point in np.sort(rng.uniform(0, 0.9, kills)) * logged(straight):
        in_saves += kill(arguments, killed, point, rng.random() < 0.4)
        arguments = [f"--resume={killed}"]
    subprocess.check_output([*TRAIN, *arguments])
    assert outcome(killed) == outcome(straight), "the runs differ"
    return f"{kills} kills, {in_saves} of them inside a save: the same weights and metrics"


if __name__ == "__main__":
    for seed, (name, case) in enumerate(CASES.items()):
        with tempfile.TemporaryDirectory() as folder:
            print(f"{name}: {soak(*case, np.random.default_rng(seed), Path(folder))}", flush=True)
