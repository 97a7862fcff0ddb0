"""Blind Cliffwalk (Schaul et al. 2016, figure 1): why to replay by priority.

In a chain of n states one action leads on and the other ends the episode, and only the last step
pays. The memory holds what all 2^n action sequences meet, so the one reward is a needle in it. We
count the updates until a table of Q-values is within a mean squared error of 0.001.

    python examples/blind_cliffwalk.py [plot.png]
"""

import sys

import numpy as np
from matplotlib.figure import Figure

from relive.memory import Prioritized, ReplayMemory

STEP_SIZE = 0.25


def all_experience(n: int, rng: np.random.Generator) -> list[np.ndarray]:
    """State s is reached by 2^(n - s) of the sequences. Its right action is s % 2."""
    state = rng.permutation(np.repeat(np.arange(2 * n), 2 ** (n - 1 - np.arange(2 * n) // 2)))
    state, action = state // 2, state % 2
    is_right, is_last = action == state % 2, state == n - 1
    return [state, action, is_right & is_last, np.minimum(state + 1, n - 1), ~is_right | is_last]


def updates_needed(n: int, prioritized: bool, seed: int) -> int:
    rng, gamma = np.random.default_rng(seed), 1 - 1 / n
    steps = all_experience(n, rng)
    priorities = prioritized and Prioritized(alpha=1, beta=0, eps=1e-4)
    memory = ReplayMemory(len(steps[0]), gamma=gamma, prioritized=priorities, seed=seed)
    memory.add_batch(*steps, rows="parallel")
    true = np.zeros((n, 2))
    true[np.arange(n), np.arange(n) % 2] = gamma ** np.arange(n)[::-1]
    q, updates = rng.normal(0, 0.1, (n, 2)), 0
    while np.mean((q - true) ** 2) > 1e-3:
        row = memory.sample(1)
        error = row.reward + row.discount * q[row.next_obs[0]].max() - q[row.obs, row.action]
        q[row.obs, row.action] += STEP_SIZE * error
        memory.update_priorities(row.key, error)
        updates += 1
    return updates


def main(path: str) -> None:
    lengths, figure = np.arange(2, 13, 2), Figure(figsize=(5.5, 3.5), layout="constrained")
    sizes, axes = 2 ** (lengths + 1) - 2, figure.subplots()
    for label, prioritized in (("uniform", False), ("prioritized", True)):
        counts = np.array(
            [[updates_needed(n, prioritized, seed) for seed in range(5)] for n in lengths]
        )
        print(label, dict(zip(lengths.tolist(), np.median(counts, axis=1).tolist(), strict=True)))
        axes.loglog(sizes, np.median(counts, axis=1), "o-", label=label)
        axes.fill_between(sizes, counts.min(axis=1), counts.max(axis=1), alpha=0.2)
    axes.set(xlabel="transitions in the memory", ylabel="updates needed")
    axes.set_title("Blind Cliffwalk: median and range of 5 seeds", fontsize=10)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "blind_cliffwalk.png")
