"""The figures of a finished run, in summary.json and in words."""

import statistics
from typing import Any

from ...configs import Config

SCORE_KINDS = {
    "last": "evaluation of the last agent",
    "best": "best agent in validation, evaluated again on new episodes",
    "training": "training return",
}


CUT = ", with cut episodes"


def is_cut(summary: dict[str, Any]) -> bool:
    """Return whether the score comes from episodes that evaluation cut short."""
    return summary.get("score_kind") != "training" and bool(summary.get("eval_cut_episodes"))


def training_return(config: Config, metrics: list[dict[str, Any]], step: int) -> float | None:
    """The mean return of the last training episodes up to `step`."""
    episodes = [line for line in metrics if "episode_return" in line and line["step"] <= step]
    if config.score_steps:
        episodes = [line for line in episodes if line["step"] > step - config.score_steps]
    else:
        episodes = episodes[-config.score_episodes :]
    return statistics.fmean(line["episode_return"] for line in episodes) if episodes else None


def in_words(summary: dict[str, Any]) -> str:
    """What a run prints as it ends."""
    lines = [
        f"Trained for {summary['steps']:,} steps and {summary['updates']:,} updates "
        f"in {summary['train_seconds']:.1f} s."
    ]
    if summary["stopped_by"] == "validation":
        lines.append("A validation reached stop_return, which ended the run early.")
    if summary["stopped_by"] == "callback":
        lines.append("A callback ended the run early.")
    if summary["score_kind"] == "training" and summary["score"] is not None:
        lines.append(f"Score: {summary['score']:.6g}, the training return.")
    if summary["held_out_loss"] is not None:
        lines.append(f"The loss on held-out episodes is {summary['held_out_loss']:.4g}.")
    if summary["eval_episodes"]:
        best = f"The best agent in validation, from step {summary['model_step']:,},"
        where = f" of {summary['eval_env']}" if summary["eval_env"] != summary["env"] else ""
        lines.append(
            f"{best if summary['score_kind'] == 'best' else 'The last agent'} scores "
            f"{summary['eval_return_mean']:.6g} over {summary['eval_episodes']} fresh episodes"
            f"{where} (epsilon {summary['eval_epsilon']:g})."
        )
    lines += details(summary["eval_info"], summary["eval_cut_episodes"])
    if summary["diagnoses"]:
        lines.append('What looks wrong (see "It is not learning" in the manual):')
        lines += [f"- {sentence}" for sentence in summary["diagnoses"]]
    return "\n".join(lines)


def details(info_means: dict[str, float | None], cut_episodes: int) -> list[str]:
    """The lines that follow an evaluation's score."""
    lines = [f"Mean {key}: {mean:.6g}" for key, mean in info_means.items() if mean is not None]
    if cut_episodes:
        lines.append(f"{cut_episodes} of those episodes were cut short (see eval_max_steps).")
    return lines
