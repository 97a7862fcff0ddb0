"""Times `python train.py --seed N` from start to exit, for ten seeds.

python benchmarks/default_run.py
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import machine

TRAIN = [sys.executable, Path(__file__).parents[1] / "train.py"]

if __name__ == "__main__":
    print(machine.describe("torch"))
    for seed in range(10):
        with tempfile.TemporaryDirectory() as out:
            start = time.perf_counter()
            subprocess.check_output([*TRAIN, f"--seed={seed}", f"--out={out}"])
            seconds = time.perf_counter() - start
            score = json.loads(Path(out, "summary.json").read_text())["eval_return_mean"]
        print(f"Seed {seed}: {score:g} in {seconds:.1f} s", flush=True)
