"""The `recurrent` preset on three POPGym tasks (Morad et al. 2023), with and without its switch.

    python benchmarks/hidden_state.py [--out DIR] [--plot FILE]

The best return of each task is 1. A score is that of the best agent in validation, on 100 new
episodes. Finished runs in DIR are kept.
"""

import argparse
import statistics
from pathlib import Path

import machine
import numpy as np
from curves import draw_curves

from relive.training import files, plots, train

TASKS = ("RepeatPreviousEasy", "PositionOnlyCartPoleEasy", "RepeatFirstEasy")
# Without the switch a batch counts transitions, so it is made as large as 16 whole sequences.
AGENTS = {"Recurrent": {}, "Without the switch": {"recurrent": False, "batch_size": 800}}
SEEDS = range(3)


def finished_run(task: str, agent: str, seed: int, root: Path) -> Path:
    out = root / f"{task}-{agent.split()[0].lower()}-{seed}"
    if not (out / files.SUMMARY).exists():
        settings = AGENTS[agent] | {"seed": seed, "out": out, "threads": 1}
        train(f"popgym:popgym-{task}-v0", "recurrent", **settings, resume=True, quiet=True)
    return out


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/hidden-state"))
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    print(machine.describe("torch", "popgym"))
    print("| Task | Agent | Score of seeds 0 to 2 | Seconds a run |\n|---|---|---|---|")
    curves: dict[str, dict[str, list]] = {task: {} for task in TASKS}
    for task in TASKS:
        for agent in AGENTS:
            runs = [finished_run(task, agent, seed, arguments.out) for seed in SEEDS]
            summaries = [files.read_summary(run) for run in runs]
            scores = ", ".join(f"{summary['score']:.2f}" for summary in summaries)
            seconds = statistics.fmean(summary["train_seconds"] for summary in summaries)
            print(f"| {task} | {agent} | {scores} | {seconds:.0f} |", flush=True)
            lines = [plots.series(files.read_metrics(run), "validation_return") for run in runs]
            curves[task][agent] = [np.transpose(line) for line in lines]
    if arguments.plot:
        draw_curves(curves, "steps", "return in validation", arguments.plot)
