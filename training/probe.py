"""Holding the agent's Q-values against the newest transitions, to see how well it is learning.

A probe keeps no state and uses none of the run's generators, so it never changes a run.
"""

import math

import numpy as np

from ..agents import inside as inside_agent
from ..memory import Batch, checks
from ..memory import inside as inside_memory
from .run import Run
from .runs.metrics import ACTION_SHARE, as_metric

MOST_ACTIONS_LOGGED = 18  # As many as an Atari game has.
NEGLIGIBLE = 0.01  # Rewards that are discounted to less than this are left out of a return.


def measure(run: Run) -> dict[str, float | None]:
    """The figures for a line of metrics. There are none before the first update."""
    if not _can_probe(run):
        return {}
    steps = _recent(run, n_step=1)
    values, next_values = inside_agent.values_in(run.agent, steps)
    figures = _action_shares(values.argmax(axis=1), values.shape[1])
    if not run.config.cloning:  # Its outputs are logits, which predict no return.
        predicted = values[np.arange(len(steps)), inside_agent.action_numbers(run.agent, steps)]
        errors = steps.reward + steps.discount * _best(next_values) - predicted
        # An offline log may hold an action that its own mask forbids.
        is_legal = predicted > -np.inf
        if is_legal.any():
            figures["td_error"] = np.abs(errors[is_legal]).mean()
            figures["predicted_q"] = predicted[is_legal].mean()
            figures |= _returns_that_followed(run)
    return {name: as_metric(name, value) for name, value in figures.items()}  # type: ignore[misc]


def greedy_actions(run: Run) -> np.ndarray:
    """The number of the agent's best action in each recent state that left it a choice."""
    if not _can_probe(run):
        return np.zeros(0, int)
    values, _ = inside_agent.values_in(run.agent, _recent(run, n_step=1))
    has_choice = (values > -np.inf).sum(axis=1) > 1
    return values.argmax(axis=1)[has_choice]


def _can_probe(run: Run) -> bool:
    return bool(run.counters.updates and run.config.held_out_states and len(run.memory))


def _horizon(gamma: float) -> int:
    """The number of steps after which rewards no longer matter."""
    if gamma in (0, 1):
        return checks.MAX_WINDOW if gamma else 1
    return min(checks.MAX_WINDOW, math.ceil(math.log(NEGLIGIBLE, gamma)))


def _recent(run: Run, n_step: int) -> Batch:
    """Transitions from far enough back that most have seen the returns that followed."""
    config = run.config
    streams = config.num_envs * max(1, config.actors)
    newest = max(config.log_every, config.held_out_states, 2 * streams * _horizon(config.gamma))
    span = len(run.memory) if config.offline else min(newest, len(run.memory))
    # Even spacing could fall in step with the episodes, and see only one kind of state.
    picked = np.random.default_rng(0).choice(span, min(span, config.held_out_states), replace=False)
    return inside_memory.transitions_at(run.memory, len(run.memory) - 1 - picked, n_step)


def _returns_that_followed(run: Run) -> dict[str, float]:
    windows = _recent(run, n_step=_horizon(run.config.gamma))
    # Where a time limit or the newest step cuts a window, the agent's own value stands for the
    # rest. A recurrent agent judges that state from what it knew as the window began.
    _, last_values = inside_agent.values_in(run.agent, windows)
    figures = {"actual_return": (windows.reward + windows.discount * _best(last_values)).mean()}
    if (windows.discount < 1).all():
        # This one owes nothing to the agent: a cut window is taken to go on as it began.
        figures["largest_return"] = np.abs(windows.reward / (1 - windows.discount)).max()
    return figures


def _best(values: np.ndarray) -> np.ndarray:
    """A state that allows no action is worth nothing."""
    best = values.max(axis=1)
    return np.where(best == -np.inf, 0, best)


def _action_shares(greedy: np.ndarray, actions: int) -> dict[str, float]:
    shares = np.bincount(greedy, minlength=actions) / len(greedy)
    if actions > MOST_ACTIONS_LOGGED:
        return {f"{ACTION_SHARE}commonest": shares.max()}
    return {f"{ACTION_SHARE}{action}": share for action, share in enumerate(shares)}
