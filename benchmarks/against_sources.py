"""Each published preset beside its source's own learner, from the same weights and batches.

    python benchmarks/against_sources.py FOLDER [PRESET ...]

FOLDER holds clones of google-deepmind/dqn_zoo (45061f4), google/dopamine (bec5f4e) and
VIPTankz/BeyondTheRainbow (7c10b2f). They need the packages of the `sources` extra.

Both sides make 20 updates on frames of Ms. Pac-Man, with a target update after the tenth. Rewards,
endings and importance weights are drawn at random, so that every branch of a loss is used. Each
figure is a relative difference: the worst of any update for losses and priorities, and for the
last weights, their distance as a share of how far they have moved.
"""

import argparse
import dataclasses
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from source_learners import ACTIONS, LEARNERS

from relive.agents import DQN
from relive.configs import load
from relive.memory import ReplayMemory
from relive.wrappers import atari

UPDATES = 20


class Scripted(DQN):
    """Uses the noise and the quantiles that the source drew."""

    def _draw_noises(self, rows):
        return self.draws


def played(rng):
    env = atari("MsPacman", memory := ReplayMemory(300, seed=0))
    env.reset(seed=0)
    for _ in range(memory.capacity):
        env.step(rng.integers(ACTIONS, size=1))
    return env, memory


def varied(batch, config, rng):
    rows = len(batch)
    batch.reward = rng.normal(size=rows).astype(np.float32)
    batch.terminated = rng.random(rows) < 0.2
    batch.discount = np.float32(config.gamma**config.n_step * ~batch.terminated)
    batch.weight = np.float32(rng.uniform(0.2, 1, rows) if config.prioritized else np.ones(rows))
    return batch


def distance(ours, theirs, start=0):
    ours, theirs = np.asarray(ours, float), np.asarray(theirs, float)
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs - start)


def joined(arrays):
    return np.concatenate([np.ravel(array) for array in arrays])


def compare(folder, preset):
    torch.set_num_threads(1)
    rng, source = np.random.default_rng(0), LEARNERS[preset](folder)
    env, memory = played(rng)
    config = dataclasses.replace(load(preset), **source.settings)
    agent = Scripted(env.single_observation_space, env.single_action_space, config)
    source.prepare(agent)
    parameters, start = list(agent.online.parameters()), source.weights()
    for parameter, array in zip(parameters, start, strict=True):
        assert parameter.shape == array.shape, (parameter.shape, array.shape)
        parameter.data.copy_(torch.tensor(array))
    agent.update_target()
    losses, priorities = [], []
    for update in range(1, UPDATES + 1):
        batch = varied(memory.sample(source.rows), config, rng)
        their_loss, their_priorities, agent.draws = source.learn(batch)
        errors = agent.learn(batch).numpy()
        loss = np.mean(batch.weight * errors**2 / 2) if source.reports_half_squares else agent.loss
        losses.append(distance(float(loss), their_loss))
        if their_priorities is not None:
            priorities.append(distance(abs(errors), their_priorities))
        if update == UPDATES // 2 or config.target_every == 1:
            source.update_target()
            agent.update_target()
    ours = joined(parameter.detach() for parameter in parameters)
    weights = distance(ours, joined(source.weights()), joined(start))
    worst = f"{max(priorities):.0e}" if priorities else ""
    return f"| `{preset}` | {max(losses):.0e} | {worst} | {weights:.0e} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("presets", nargs="*", default=LEARNERS)
    arguments = parser.parse_args()
    print("| Preset | Losses | Priorities | Weights |\n|---|---|---|---|")
    # The sources keep their settings in global registries, so each gets a process of its own.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for preset in arguments.presets:
            print(pool.submit(compare, arguments.folder, preset).result(), flush=True)
