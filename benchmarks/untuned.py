"""`train(env)` with no setting, beside Stable-Baselines3's defaults at equal steps.

    python benchmarks/untuned.py relive dqn ppo            # The discrete tasks.
    python benchmarks/untuned.py relive sac --tasks Pendulum Hopper
    python benchmarks/untuned.py                           # The table so far.

Each run has one thread, and is timed in CPU seconds. As it goes, it is scored on 30 episodes, off
the clock, until its mark first reaches 0.9. At its end it is scored on 100 others. Each result is
added to untuned.csv, and a run that is there already is skipped.
"""

import argparse
import csv
import json
import math
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import tasks
import torch

TABLE = Path(__file__).with_suffix(".csv")
COLUMNS = ("task", "agent", "seed", "steps", "score", "mark", "seconds", "seconds_to_0.9", "curve")
STEPS = 200_000
SAC_STEPS = {"Pendulum": 20_000, "Hopper": 100_000}
GROWTH = 1.3  # Of the steps, from one look at a run to the next.


class Watch:
    """Scores a run as it goes, and keeps that time off its clock."""

    def __init__(self, task):
        self.task = task
        self.curve = []  # Seconds and scores.
        self.reached_at = math.inf
        self.next_step = 2_000
        self.zero = time.process_time()

    @property
    def seconds(self):
        return time.process_time() - self.zero

    def look(self, step, act):
        is_wanted = self.reached_at == math.inf or self.task in SAC_STEPS
        if step >= self.next_step and is_wanted:
            seconds = self.seconds
            score, mark = tasks.mark_of(self.task, act, 30, 2 * tasks.FIRST_TEST_SEED)
            self.curve.append((round(seconds, 1), float(f"{score:.4g}")))
            self.reached_at = min(self.reached_at, seconds if mark >= 0.9 else math.inf)
            self.next_step = min(step * GROWTH, step + 40_000)
            self.zero = time.process_time() - seconds


def acting(agent):
    def act(observations, infos):
        space = agent.observation_space
        batch = gym.vector.utils.create_empty_array(space, len(observations))
        batch = gym.vector.utils.concatenate(space, observations, batch)
        masks = [info["action_mask"] for info in infos] if "action_mask" in infos[0] else None
        return agent.act(batch, mask=masks)

    return act


def relive(task, seed, **settings):
    from relive.training import Callback, train

    class Looking(Callback):
        def on_step(self, run):
            if run.step >= watch.next_step:
                watch.look(run.step, acting(run.agent))

    watch = Watch(task)
    with tempfile.TemporaryDirectory() as out:
        options = {"seed": seed, "out": out, "threads": 1, "quiet": True} | settings
        result = train(tasks.TASKS[task].make, callbacks=[Looking()], **options)
    return watch, acting(result.agent), result.summary["steps"]


def peer(kind, task, seed):
    import stable_baselines3 as sb3
    from stable_baselines3.common import callbacks, vec_env

    class Looking(callbacks.BaseCallback):
        def _on_step(self):
            watch.look(self.num_timesteps, act)
            return True

    def act(observations, _):
        batch = np.array([gym.spaces.flatten(space, obs) for obs in observations])
        batch = env.normalize_obs(batch) if kind == "ppo" else batch
        return model.predict(batch, deterministic=True)[0]

    make = tasks.TASKS[task].make
    space = make().observation_space
    watch = Watch(task)
    env = vec_env.DummyVecEnv([lambda: gym.wrappers.FlattenObservation(make())])
    env = vec_env.VecNormalize(env) if kind == "ppo" else env
    model = getattr(sb3, kind.upper())("MlpPolicy", env, seed=seed, device="cpu")
    steps = SAC_STEPS[task] if kind == "sac" else STEPS
    model.learn(steps, Looking())
    return watch, act, steps


def measure(agent, task, seed, **settings):
    watch, act, steps = (
        relive(task, seed, **settings) if agent == "relive" else peer(agent, task, seed)
    )
    seconds = watch.seconds
    score, mark = tasks.mark_of(task, act)
    reached_at = min(watch.reached_at, seconds if mark >= 0.9 else math.inf)
    curve = json.dumps(watch.curve) if task in SAC_STEPS else ""
    figures = f"{score:.5g}", f"{mark:.3f}", f"{seconds:.1f}", f"{reached_at:.1f}"
    return dict(zip(COLUMNS, (task, agent, seed, steps, *figures, curve), strict=True))


def read_rows():
    with TABLE.open(newline="") as file:
        return list(csv.DictReader(file))


def print_table(names):
    """Print each seed's mark and the median time, and sum up the tasks that every agent has run."""
    runs = {}
    for row in read_rows():
        if row["task"] in names:
            runs.setdefault(row["agent"], {}).setdefault(row["task"], []).append(row)
    agents = sorted(runs, key=lambda agent: (agent != "relive", agent))

    def median(agent, task, column):
        return statistics.median(float(row[column]) for row in runs[agent][task])

    def cell(marks, seconds):
        shown = ", ".join(f"{float(mark):.2f}" for mark in marks)
        return f"{shown} ({seconds:.0f} s)".replace("inf s", "never")

    titles = [agent.title() if agent == "relive" else agent.upper() for agent in agents]
    lines = [["Task", *titles], ["---"] * (1 + len(agents))]
    for task in (name for name in names if any(name in own for own in runs.values())):
        cells = [
            cell([row["mark"] for row in runs[a][task]], median(a, task, "seconds_to_0.9"))
            if task in runs[a]
            else "not run"
            for a in agents
        ]
        lines.append([task, *cells])
    if len(common := [name for name in names if all(name in own for own in runs.values())]) > 1:
        marks = [statistics.fmean(median(a, task, "mark") for task in common) for a in agents]
        times = [statistics.median(median(a, t, "seconds_to_0.9") for t in common) for a in agents]
        cells = [cell([mark], seconds) for mark, seconds in zip(marks, times, strict=True)]
        lines.append([f"Mean of the {len(common)} that all ran", *cells])
    print(*(f"| {' | '.join(line)} |" for line in lines), sep="\n", end="\n\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("agents", nargs="*", help="relive, dqn, ppo or sac")
    parser.add_argument("--tasks", nargs="+", default=tasks.DISCRETE, choices=tasks.TASKS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    if not TABLE.exists():
        TABLE.write_text(",".join(COLUMNS) + "\n")
    for seed in arguments.seeds:
        for task in arguments.tasks:
            for agent in arguments.agents:
                done = {(row["task"], row["agent"], row["seed"]) for row in read_rows()}
                if (task, agent, str(seed)) not in done:
                    row = measure(agent, task, seed)
                    with TABLE.open("a", newline="") as file:
                        csv.DictWriter(file, COLUMNS, lineterminator="\n").writerow(row)
    print_table(tasks.DISCRETE)
    print_table(tasks.CONTINUOUS)


if __name__ == "__main__":
    main()
