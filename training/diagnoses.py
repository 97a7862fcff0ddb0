"""What looks wrong with a finished run, and which setting to try.

Each check returns one sentence, or "" if it finds nothing. docs/not-learning.md explains them.
"""

import math
import statistics
from typing import Any

from ..agents import inside as inside_agent
from ..memory import inside as inside_memory
from . import probe, schedules
from .run import Run

Metrics = list[dict[str, Any]]

DIVERGED = 5  # Times the largest return. Plain DQN overrates by less than this and recovers.
FEWEST_STATES = 8  # In which the agent must choose alike, before that means anything.
FEWEST_EPISODES = 5  # From which the noise of a mean can be judged.
STILL_TO_FALL = 0.05  # Of epsilon's whole fall. An exponential decay never quite ends.


def diagnose(run: Run, metrics: Metrics, summary: dict[str, Any]) -> list[str]:
    """The sentences that are true of this run, with causes before their effects."""
    # A run that never stopped exploring is told to explore for less long, so not also for longer.
    too_short = _epsilon_still_falling(run)
    sentences = [
        _no_reward(run, metrics, "steps" if too_short else "epsilon_steps"),
        _diverged(run, metrics),
        _one_action(run, "steps" if too_short else "epsilon_steps"),
        too_short,
        _no_better_than_random(summary),
    ]
    return [sentence for sentence in sentences if sentence]


def _no_reward(run: Run, metrics: Metrics, to_raise: str) -> str:
    config = run.config
    if config.hindsight or config.cloning:  # One makes its own rewards, and the other needs none.
        return ""
    outcomes = [inside_memory.outcomes(memory) for memory in run.source.memories]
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
        f"{finding}: explore for longer with a larger {to_raise}, or try hindsight or "
        "demonstration_share."
    )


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
    """A bound on the returns of the demonstrations, which the agent itself may never have had."""
    if not run.config.demonstration_share:
        return 0.0
    rewards, _ = inside_memory.outcomes(run.source.memories[-1])
    gamma = run.config.gamma
    return max(map(abs, rewards), default=0) / (1 - gamma) if gamma < 1 else math.inf


def _one_action(run: Run, to_raise: str) -> str:
    greedy = probe.greedy_actions(run)
    if len(greedy) < FEWEST_STATES or len(set(greedy)) > 1:
        return ""
    action = inside_agent.own_action(run.agent, greedy[0])
    return (
        f"The agent takes only one action, {action}, in all {len(greedy)} recent states that were "
        f"tried: unless that is right for this env, raise {to_raise} or lower learning_rate."
    )


def _epsilon_still_falling(run: Run) -> str:
    config = run.config
    if config.offline or config.actors or run.stopped_by == "validation":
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
