"""Summing up a finished run."""

import statistics
import warnings
from typing import Any

from ..agents import Policy
from ..agents.explorers import EpsilonGreedy
from ..configs.files import as_written
from . import files
from .envs.player import Episode
from .errors import EnvWarning, describe
from .evaluation import Evaluator, count_cuts, info_means, warn_of_cuts
from .run import Run
from .schedules import BASELINE, generator


def summarize(
    run: Run,
    metrics: list[dict[str, Any]],
    best_step: int | None,
    episodes: list[Episode],
    seconds: float,
) -> dict[str, Any]:
    """Return the content of summary.json. A figure that the run has no data for is None."""
    config = run.config
    returns = [episode.total_reward for episode in episodes]
    evaluated = statistics.fmean(returns) if returns else None
    trained = files.training_return(config, metrics, run.step)
    # A run too short for any validation has only its last agent.
    kind = "last" if config.score == "best" and best_step is None else config.score
    stopped_early = run.step < config.steps
    tested = config.for_test()
    is_cut = kind != "training" and count_cuts(episodes) > 0
    return {
        "env": config.env,
        "seed": config.seed,
        "steps": run.step,
        "stopped_early": stopped_early,
        "stopped_by": run.stopped_by if stopped_early else None,
        "updates": run.counters.updates,
        "target_updates": run.counters.target_updates,
        "episodes": sum("episode_return" in line for line in metrics),
        "train_seconds": round(seconds, 3),
        "score": trained if config.score == "training" else evaluated,
        "score_kind": kind,
        "score_meaning": files.SCORE_KINDS[kind] + files.CUT * is_cut,
        "model_step": best_step or run.step,
        "train_return_mean": trained,
        "eval_env": tested.env,
        "eval_env_kwargs": as_written(tested)["env_kwargs"],
        "eval_return_mean": evaluated,
        "eval_return_std": statistics.stdev(returns) if len(returns) > 1 else None,
        "eval_episodes": len(returns),
        "eval_cut_episodes": count_cuts(episodes),
        "eval_epsilon": config.eval_epsilon,
        "eval_info": info_means(episodes, config.log_info),
        "eval_returns": returns,
        "eval_seeds": [episode.seed for episode in episodes],
        "held_out_loss": next(
            (m["held_out_loss"] for m in metrics[::-1] if "held_out_loss" in m), None
        ),
        "mean_max_q": run.mean_max_q(),
        "memory_bytes": run.memory.nbytes,
        "device": str(run.agent.device),
        "learning_path": run.agent.learning_path,
    }


def of_baselines(
    baselines: dict[str, Any], evaluator: Evaluator, seeds: list[int]
) -> dict[str, dict[str, Any]]:
    """Score the user's rules on the agent's own test episodes."""
    returns = {}
    for name, function in baselines.items() if seeds else ():
        try:
            returns[name] = [episode.total_reward for episode in evaluator.score(function, seeds)]
        except Exception as error:  # The agent's own score must not be lost for this.
            warnings.warn(f"The baseline {name!r} failed: {describe(error)}", stacklevel=1)
    means = {name: statistics.fmean(own) for name, own in returns.items()}
    return {"baselines": means, "baseline_returns": returns}


def warn_of_gaps(run: Run, figures: dict[str, Any], episodes: list[Episode]) -> None:
    """Say what makes the score mean less than it seems to."""
    config = run.config
    if not figures["updates"]:
        warnings.warn(
            f"The run ended at step {run.step:,} with no update, so the agent has learned nothing. "
            f"Updates begin after learning_starts, {config.learning_starts:,} steps, and come "
            f"every update_every, {config.update_every:,}. Lower those, or raise steps.",
            stacklevel=1,
        )
    if not (figures["episodes"] or config.offline):
        warnings.warn(
            f"No episode ended in {run.player.clock:,} steps of each env, so there is no training "
            "return. Train for longer, or set max_episode_steps.",
            EnvWarning,
            stacklevel=1,
        )
    # A limit that the user or an Atari protocol set is no surprise. The summary counts all cuts.
    if not (config.eval_max_steps or run.player.is_atari):
        warn_of_cuts(episodes)


FEWEST_EPISODES = 10  # For which the warm-up can stand in.
MOST_EPISODES = 30
FEWEST_STEPS = 2_000  # That random play may take, however short the evaluation was.


def random_returns(
    run: Run, metrics: list[dict[str, Any]], evaluator: Evaluator, evaluation: list[Episode]
) -> list[float]:
    """Return those of the warm-up if it had enough episodes, or else of a few new ones."""
    config = run.config
    if config.offline:  # People often learn from logs because it is unsafe to explore.
        return []
    warm_up = [
        line["episode_return"]
        for line in metrics
        if "episode_return" in line and line["step"] <= config.learning_starts
    ]
    may_have_changed = config.for_test() != config or config.callbacks
    is_other_task = may_have_changed or count_cuts(evaluation)
    # With few episodes for each copy of the env, only the shortest have ended.
    copies = config.num_envs * max(1, config.actors)
    is_enough = len(warm_up) >= max(FEWEST_EPISODES, 3 * copies)
    is_uniform = (
        config.random_warmup
        and config.epsilon_hold == 1
        and not (config.explorer or run.player.game)
    )
    if is_uniform and is_enough and not is_other_task:
        return warm_up
    # A random player may never finish, so it gets about as long as the evaluation took.
    steps = max(FEWEST_STEPS, 2 * sum(episode.length for episode in evaluation))
    try:
        return _play(run, evaluator, min(MOST_EPISODES, len(evaluation)), steps)
    except Exception as error:  # The agent's own score must not be lost for this.
        warnings.warn(
            f"Random play failed, so there is no baseline: {describe(error)}", stacklevel=1
        )
        return []


def _play(run: Run, evaluator: Evaluator, episodes: int, steps: int) -> list[float]:
    returns: list[float] = []
    policy = Policy(run.agent)
    if not episodes:
        return returns
    with evaluator.player(run.agent, generator(run.config, BASELINE), 1) as player:
        while len(returns) < episodes and player.clock < steps:
            evaluator.while_playing(len(returns))
            ended = player.step(policy.act(player.obs, player.mask, EpsilonGreedy(1.0), player.rng))
            returns += [episode.total_reward for episode in ended]
    return returns
