"""Trains Stable-Baselines3 itself on five seeds, since its zoo publishes only one.

python benchmarks/peer_scores.py docs/results.csv
"""

import argparse
import time
from pathlib import Path

import numpy as np
import peer
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from relive.configs import Config, load
from relive.training.studies import scores

PROTOCOL = "Stable-Baselines3 itself"
PRESETS = "sb3-cartpole", "sb3-acrobot", "sb3-mountaincar", "sb3-lunarlander"


def scored(config: Config) -> scores.Row:
    start = time.perf_counter()
    model = peer.make_model(config).learn(config.steps)
    seconds, monitor = round(time.perf_counter() - start, 1), model.env.envs[0]
    ends = np.cumsum(monitor.get_episode_lengths()).tolist()
    curve = scores.curve(zip(ends, monitor.get_episode_rewards(), strict=True), config.steps)
    fresh = make_vec_env(config.env, 10, seed=1_000 + 10 * config.seed)
    score = float(evaluate_policy(model, fresh, config.eval_episodes)[0])
    return scores.Row(
        PROTOCOL, config.env, config.steps, config.seed, "finished", "last", score, seconds, curve
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", type=Path, help="the runs that it holds are skipped")
    table = parser.parse_args().table
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    for config in (load(preset, seed=seed) for preset in PRESETS for seed in range(5)):
        held = [row.run for row in scores.read_table(table)] if table.exists() else []
        if (PROTOCOL, config.env, config.steps, config.seed) not in held:
            row = scored(config)
            scores.add_to_table([row], table)
            print(row.env, row.seed, row.score, flush=True)


if __name__ == "__main__":
    main()
