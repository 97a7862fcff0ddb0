"""Learning from logs: offline, beside d3rlpy's DiscreteCQL, and as demonstrations that stay.

    python benchmarks/logged_data.py cartpole|lunar|mountaincar [--d3rlpy PYTHON] [--plot FILE]

Every score is that of the last agent, on new episodes, so no run has used the env to choose one.
The validations only draw the curves. PYTHON is the interpreter of an environment with d3rlpy.
"""

import argparse
import json
import runpy
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import gymnasium as gym
import machine
import numpy as np
from curves import draw_curves

from relive.configs import load
from relive.memory import ReplayMemory
from relive.memory.datasets import episodes
from relive.training import files, plots, train
from relive.wrappers import capture

HERE = Path(__file__).parent
OFFLINE = {"offline": True, "steps": 4_000}
# The env, the seeds, and the settings of each agent.
STUDIES: dict[str, tuple[str, int, dict[str, dict[str, Any]]]] = {
    "cartpole": (
        "CartPole-v1",
        5,
        {"CQL": OFFLINE, "Plain DQN": OFFLINE | {"conservative": 0}},
    ),
    "lunar": (
        "LunarLander-v3",
        2,
        {
            "CQL": OFFLINE | {"steps": 15_000},
            "Cloning": OFFLINE | {"steps": 15_000, "cloning": True},
        },
    ),
    "mountaincar": (
        "MountainCar-v0",
        3,
        {
            "A share of 0.25": {"steps": 60_000, "demonstration_share": 0.25},
            "Preloaded only": {"steps": 60_000},
            "No demonstrations": {"steps": 60_000, "preload": ""},
        },
    ),
}


def log_landings(path: Path, steps: int = 50_000) -> None:
    """Gymnasium's own pilot. By episode, from none to four in five of its actions are random."""
    from gymnasium.envs.box2d.lunar_lander import heuristic

    memory = ReplayMemory(steps)
    env = capture(gym.make("LunarLander-v3"), memory)
    obs, _ = env.reset(seed=0)
    rng = np.random.default_rng(0)
    episode = 0
    for _ in range(steps):
        is_random = rng.random() < episode % 5 / 5
        action = rng.integers(4) if is_random else heuristic(env, obs)
        obs, _, terminated, truncated, _ = env.step(int(action))
        if terminated or truncated:
            episode += 1
            obs, _ = env.reset()
    memory.save(path)


def make_data(study: str, path: Path) -> None:
    if study == "cartpole":
        runpy.run_path(str(HERE.parent / "examples/offline.py"))["log_an_expert"](path)
    elif study == "mountaincar":
        runpy.run_path(str(HERE.parent / "examples/demonstrations.py"))["demonstrate"](path)
    else:
        log_landings(path)


def d3rlpy(python: str, data: Path, env_id: str, seed: int, steps: int) -> dict[str, float]:
    rows = ReplayMemory.load(data).transitions()
    arrays = data.with_suffix(".npz")
    names = "obs", "action", "reward", "terminated", "truncated"
    np.savez(arrays, **{name: getattr(rows, name) for name in names})
    settings = vars(load("cql", env=env_id, seed=seed, steps=steps))
    command = [python, HERE.resolve() / "d3rlpy_peer.py", arrays, json.dumps(settings)]
    return json.loads(subprocess.check_output(command, cwd=data.parent).splitlines()[-1])


def main(study: str, peer: str | None, plot: Path | None, scratch: Path) -> None:
    env_id, seeds, agents = STUDIES[study]
    data = scratch / "data.relive"
    make_data(study, data)
    logged = episodes(ReplayMemory.load(data))
    whole = [s.reward.sum() for s in logged if s.terminated[-1] or s.truncated[-1]]
    print(f"{env_id}: {len(whole)} logged episodes, with a mean return of {np.mean(whole):.1f}")
    print("| Agent | Score of each seed | Mean | Seconds a run |\n|---|---|---|---|")

    def report(agent: str, results: list[dict[str, Any]]) -> None:
        scores = [result["score"] for result in results]
        seconds = statistics.fmean(result["train_seconds"] for result in results)
        each = ", ".join(f"{score:.0f}" for score in scores)
        print(f"| {agent} | {each} | {statistics.fmean(scores):.0f} | {seconds:.1f} |", flush=True)

    curves = {}
    for agent, settings in agents.items():
        every = settings["steps"] // 10 if plot else 0
        common = {"preload": str(data), "score": "last", "eval_episodes": 30, "quiet": True}
        common |= {"validate_every": every, "validation_episodes": 5}
        runs = [
            train(env_id, **common | settings, seed=seed, out=str(scratch / f"{agent}{seed}"))
            for seed in range(seeds)
        ]
        report(agent, [run.summary for run in runs])
        lines = [plots.series(files.read_metrics(run.folder), "validation_return") for run in runs]
        curves[agent] = [np.transpose(line) for line in lines]
    if peer and "CQL" in agents:
        steps = agents["CQL"]["steps"]
        report("d3rlpy", [d3rlpy(peer, data, env_id, seed, steps) for seed in range(seeds)])
    if plot:
        across = "updates" if "CQL" in agents else "steps"
        draw_curves({env_id: curves}, across, "return in validation", plot)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--d3rlpy", metavar="PYTHON")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    print(machine.describe("torch"))
    with tempfile.TemporaryDirectory() as temporary:
        main(arguments.study, arguments.d3rlpy, arguments.plot, Path(temporary))
