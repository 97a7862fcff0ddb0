"""Measuring how well a run is learning, and saying what looks wrong with it.

A probe keeps no state and uses none of the run's generators, so it never changes a run.

Each check returns one sentence, or "" if it finds nothing. docs/not-learning.md explains them.
"""

import math
import statistics
from typing import Any

import numpy as np

from ..agents.actions import value_of
from ..memory import Batch, ReplayMemory, checks
from . import schedules
from .files import ACTION_SHARE, as_metric
from .run import Run
from .sampling import for_the_mover

MOST_ACTIONS_LOGGED = 18  # As many as an Atari game has.
NEGLIGIBLE = 0.01  # Rewards that are discounted to less than this are left out of a return.


def measure(run: Run) -> dict[str, float | None]:
    """Return the figures for a line of metrics. There are none before the first update."""
    if not _can_probe(run):
        return {}
    steps = _recent(run, n_step=1)
    values, next_values = run.agent.values_in(steps)
    figures = _action_shares(values.argmax(axis=-1).ravel(), values.shape[-1])
    if not run.config.cloning:  # Its outputs are logits, which predict no return.
        predicted = value_of(values, run.agent.actions.indices(steps.action))
        errors = steps.reward + steps.discount * _best(next_values) - predicted
        # An offline log may hold an action that its own mask forbids.
        is_legal = predicted > -np.inf
        if is_legal.any():
            figures["td_error"] = np.abs(errors[is_legal]).mean()
            figures["predicted_q"] = predicted[is_legal].mean()
            figures |= _returns_that_followed(run)
    return {name: as_metric(name, value) for name, value in figures.items()}  # type: ignore[misc]


def greedy_actions(run: Run) -> np.ndarray:
    """Return the number of the agent's best action in each recent state that left it a choice."""
    if not _can_probe(run):
        return np.zeros(0, int)
    values, _ = run.agent.values_in(_recent(run, n_step=1))
    has_choice = ((values > -np.inf).sum(axis=-1) > 1).reshape(len(values), -1).any(axis=1)
    return values.argmax(axis=-1)[has_choice]


def _can_probe(run: Run) -> bool:
    return bool(run.counters.updates and run.config.held_out_states and len(run.memory))


def _horizon(gamma: float) -> int:
    """Return the number of steps after which rewards no longer matter."""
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
    return for_the_mover(run.memory.windows(len(run.memory) - 1 - picked, n_step), config)


def _returns_that_followed(run: Run) -> dict[str, float]:
    windows = _recent(run, n_step=_horizon(run.config.gamma))
    # Where a time limit or the newest step cuts a window, the agent's own value stands for the
    # rest. A recurrent agent judges that state from what it knew as the window began.
    _, last_values = run.agent.values_in(windows)
    figures = {"actual_return": (windows.reward + windows.discount * _best(last_values)).mean()}
    if (windows.discount < 1).all():
        # This one owes nothing to the agent: a cut window is taken to go on as it began.
        figures["largest_return"] = np.abs(windows.reward / (1 - windows.discount)).max()
    return figures


def _best(values: np.ndarray) -> np.ndarray:
    """Return each row's best value. A state that allows no action is worth nothing."""
    best = value_of(values, values.argmax(axis=-1))
    return np.where(best == -np.inf, 0, best)


def _action_shares(greedy: np.ndarray, actions: int) -> dict[str, float]:
    shares = np.bincount(greedy, minlength=actions) / len(greedy)
    if actions > MOST_ACTIONS_LOGGED:
        return {f"{ACTION_SHARE}commonest": shares.max()}
    return {f"{ACTION_SHARE}{action}": share for action, share in enumerate(shares)}


Metrics = list[dict[str, Any]]

DIVERGED = 5  # Times the largest return. Plain DQN overrates by less than this and recovers.
FEWEST_STATES = 8  # In which the agent must choose alike, before that means anything.
FEWEST_EPISODES = 5  # From which the noise of a mean can be judged.
FEWEST_VALIDATIONS = 6
WORTH_GOING_ON = 0.05  # Of all that the agent has gained over random play.
STILL_TO_FALL = 0.05  # Of epsilon's whole fall. An exponential decay never quite ends.


def diagnose(run: Run, metrics: Metrics, summary: dict[str, Any], how_to_resume: str) -> list[str]:
    """Return the sentences that are true of this run, with causes before their effects."""
    # A run that never stopped exploring is told to explore for less long, so not also for longer.
    too_short = _epsilon_still_falling(run)
    sentences = [
        _no_reward(run, metrics, "steps" if too_short else "epsilon_steps"),
        _diverged(run, metrics),
        _one_action(run, "steps" if too_short else "epsilon_steps"),
        too_short,
        _no_better_than_random(summary),
        *_lost_to_baselines(summary),
        _still_improving(run, metrics, summary, how_to_resume),
    ]
    return [sentence for sentence in sentences if sentence]


def _no_reward(run: Run, metrics: Metrics, to_raise: str) -> str:
    config = run.config
    if config.hindsight or config.cloning:  # One makes its own rewards, and the other needs none.
        return ""
    outcomes = [_outcomes(memory) for memory in run.loop.sampler.memories]
    rewards = {reward for own, _ in outcomes for reward in own}
    has_ended = any(terminated for _, terminated in outcomes)
    # The episodes also speak for the steps that the memory no longer holds.
    returns = {line["episode_return"] for line in metrics if "episode_return" in line}
    if rewards == {0} and returns <= {0}:
        finding = "The run never saw a reward"
    elif len(rewards) == len(returns) == 1 and not has_ended and min(rewards) < 0:
        finding = f"The run never saw a reward but {min(rewards):g} a step until the time limit"
    else:
        return ""
    if config.offline:
        return f"{finding}: give preload some data that has rewards, or try cloning."
    return (
        f"{finding}: {'' if config.ensemble else 'explore deeply with ensemble=10, '}raise "
        f"{to_raise}, or try hindsight or demonstration_share."
    )


def _outcomes(memory: ReplayMemory) -> tuple[set[float], bool]:
    """Return the lowest and the highest reward in a memory, and whether any step terminated."""
    rows = memory.rows.table[memory.rows.all_slots()]
    ends = {rows["reward"].min().item(), rows["reward"].max().item()} if len(rows) else set()
    return ends, bool(rows["terminated"].any())


def _diverged(run: Run, metrics: Metrics) -> str:
    config = run.config
    if config.rule or config.conservative:  # Their values need not be returns.
        return ""
    predicted = [line["predicted_q"] for line in metrics if line.get("predicted_q") is not None]
    largest = max((line.get("largest_return") or 0 for line in metrics), default=0)
    largest = max(largest, _largest_demonstrated(run))
    if not (predicted and largest):
        return ""
    # Beside tiny rewards, the values of an untrained network are large too, but they do not grow.
    has_grown = abs(predicted[-1]) > 2 * min(map(abs, predicted))
    if abs(predicted[-1]) <= DIVERGED * largest or not has_grown:
        return ""
    return (
        f"The Q-values diverge, to {predicted[-1]:.3g} where no discounted return passed "
        f"{largest:.3g} in size: raise target_every, lower learning_rate or gamma, or turn on "
        "layer_norm."
    )


def _largest_demonstrated(run: Run) -> float:
    """Return a bound on the demonstrations' returns, which the agent may never have had."""
    if not run.config.demonstration_share:
        return 0.0
    rewards, _ = _outcomes(run.loop.sampler.memories[-1])
    gamma = run.config.gamma
    return max(map(abs, rewards), default=0) / (1 - gamma) if gamma < 1 else math.inf


def _one_action(run: Run, to_raise: str) -> str:
    greedy = greedy_actions(run)
    if len(greedy) < FEWEST_STATES or (greedy != greedy[0]).any():
        return ""
    action = run.agent.actions.one_for_env(greedy[0])
    return (
        f"The agent takes only one action, {action}, in all {len(greedy)} recent states that were "
        f"tried: unless that is right for this env, raise {to_raise} or lower learning_rate."
    )


def _epsilon_still_falling(run: Run) -> str:
    config = run.config
    if config.offline or config.actors or config.explorer or run.stopped_by == "validation":
        return ""
    epsilon = schedules.epsilon(config, run.step)
    fall = config.epsilon_start - config.epsilon_end
    if fall <= 0 or epsilon - config.epsilon_end <= STILL_TO_FALL * fall:
        return ""
    return (
        f"Epsilon never finished falling, and is still {epsilon:.2f} on its way to "
        f"{config.epsilon_end:g}: raise steps, or lower epsilon_steps from "
        f"{config.epsilon_steps:,} to about {max(1, run.step // 5):,}."
    )


def _no_better_than_random(summary: dict[str, Any]) -> str:
    ours = summary["eval_returns"]
    theirs = summary["random_returns"]
    if not (ours and theirs):
        return ""
    lead = statistics.fmean(ours) - statistics.fmean(theirs)
    noise = 0.0
    if min(len(ours), len(theirs)) >= FEWEST_EPISODES:
        noise = math.sqrt(sum(statistics.variance(each) / len(each) for each in (ours, theirs)))
    if lead > 2 * noise:
        return ""
    return (
        f"The agent is no better than random play{', within the noise' if lead > 0 else ''}, with "
        f"{statistics.fmean(ours):.4g} against {statistics.fmean(theirs):.4g}: raise steps, or try "
        "frame_stack or recurrent if one observation does not show enough."
    )


def _lost_to_baselines(summary: dict[str, Any]) -> list[str]:
    return [
        f"The agent loses to the baseline {name!r}, with {summary['eval_return_mean']:.4g} against "
        f"{mean:.4g}: `relive compare` says whether that is noise, and `relive explain` shows why."
        for name, mean in summary["baselines"].items()
        if mean > summary["eval_return_mean"]
    ]


def _still_improving(run: Run, metrics: Metrics, summary: dict[str, Any], how: str) -> str:
    """Compare the run's last third with its middle one, in validation or else in training."""
    name = "validation_return"
    if sum(name in line for line in metrics) < FEWEST_VALIDATIONS:
        name = "episode_return"
    returns = [line[name] for line in metrics if name in line]
    third = len(returns) // 3
    if third < 2 or run.stopped_by or (summary["opponents"] and name == "episode_return"):
        return ""
    middle, last = np.array(returns[-2 * third : -third]), np.array(returns[-third:])
    gain, noise = last.mean() - middle.mean(), np.diff(last).std() * math.sqrt(1 / third)
    start = statistics.fmean(summary["random_returns"] or returns[:third])
    is_rising = last[third // 2 :].mean() > max(last[: third // 2].mean(), np.quantile(middle, 0.9))
    if not is_rising or gain <= max(2 * noise, WORTH_GOING_ON * abs(last.mean() - start)):
        return ""
    return (
        f"The agent was still improving as the run ended, from {middle.mean():.4g} to "
        f"{last.mean():.4g} in its last third. {how}"
    )
