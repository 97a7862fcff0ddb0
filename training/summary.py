"""The figures of a finished run. One that the run has no data for is None."""

import statistics
from typing import TYPE_CHECKING, Any

from ..configs import Config

if TYPE_CHECKING:  # A report reads scores without loading torch.
    from .trainer import Trainer

SCORE_KINDS = {
    "last": "evaluation of the last agent",
    "best": "best agent in validation, evaluated again on new episodes",
    "training": "training return",
}


def training_return(config: Config, metrics: list[dict[str, Any]], step: int) -> float | None:
    episodes = [line for line in metrics if "episode_return" in line and line["step"] <= step]
    if config.score_steps:
        episodes = [line for line in episodes if line["step"] > step - config.score_steps]
    else:
        episodes = episodes[-config.score_episodes :]
    return statistics.fmean(line["episode_return"] for line in episodes) if episodes else None


def summarize(
    trainer: "Trainer", metrics: list[dict[str, Any]], returns: list[float]
) -> dict[str, Any]:
    config, counters = trainer.config, trainer.counters
    evaluated = statistics.fmean(returns) if returns else None
    trained = training_return(config, metrics, counters.step)
    # A run too short for any validation has only its last agent.
    kind = "last" if config.score == "best" and not trainer.best_weights else config.score
    return {
        "env": config.env,
        "seed": config.seed,
        "steps": counters.step,
        "stopped_early": counters.step < config.steps,
        "updates": counters.updates,
        "target_updates": counters.target_updates,
        "episodes": sum("episode_return" in line for line in metrics),
        "train_seconds": round(counters.seconds, 3),
        "score": trained if config.score == "training" else evaluated,
        "score_kind": kind,
        "score_meaning": SCORE_KINDS[kind],
        "model_step": counters.best_step or counters.step,
        "train_return_mean": trained,
        "eval_return_mean": evaluated,
        "eval_return_std": statistics.stdev(returns) if len(returns) > 1 else None,
        "eval_episodes": len(returns),
        "eval_epsilon": config.eval_epsilon,
        "eval_returns": returns,
        "mean_max_q": trainer.mean_max_q(),
        "memory_bytes": trainer.memory.nbytes,
        "device": str(trainer.agent.device),
    }


def in_words(summary: dict[str, Any]) -> str:
    lines = [
        f"Trained for {summary['steps']:,} steps and {summary['updates']:,} updates "
        f"in {summary['train_seconds']:.1f} s."
    ]
    if summary["stopped_early"]:
        lines.append("A validation reached stop_return, which ended the run early.")
    if summary["score_kind"] == "training" and summary["score"] is not None:
        lines.append(f"Score: {summary['score']:.6g}, the training return.")
    if summary["eval_episodes"]:
        best = f"The best agent in validation, from step {summary['model_step']:,},"
        lines.append(
            f"{best if summary['score_kind'] == 'best' else 'The last agent'} scores "
            f"{summary['eval_return_mean']:.6g} over {summary['eval_episodes']} fresh episodes "
            f"(epsilon {summary['eval_epsilon']:g})."
        )
    return "\n".join(lines)
