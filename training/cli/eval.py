"""`relive eval`."""

import argparse
import statistics
from pathlib import Path
from typing import Any

from ..errors import RunError
from . import flags

# The setting behind each flag.
SETTINGS = {
    "env": "eval_env",
    "env_kwargs": "eval_env_kwargs",
    "episodes": "eval_episodes",
    "epsilon": "eval_epsilon",
    "max_steps": "eval_max_steps",
    "log_info": "log_info",
    "seed": "seed",
    "device": "device",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command's own arguments."""
    as_in_run = "by default as in the run's own evaluation"
    parser.add_argument("run", metavar="DIR", type=Path, help="a run's folder, or a model file")
    parser.add_argument("--env", metavar="ENV", help="score on this env, with the run's wrappers")
    parser.add_argument("--env-kwargs", metavar="TABLE", help="its keyword arguments")
    parser.add_argument("--episodes", metavar="N", help=as_in_run)
    parser.add_argument("--epsilon", metavar="X", help=as_in_run)
    parser.add_argument("--max-steps", metavar="N", help="cut episodes at this length")
    parser.add_argument("--log-info", metavar="LIST", help="keys of info to report")
    parser.add_argument("--seed", metavar="N", help="by default the run's own")
    parser.add_argument("--device", default="auto")
    flags.add_trust(parser)
    parser.add_argument(
        "--video", metavar="FILE", type=Path, help="record an episode as .gif or .mp4"
    )


def run(arguments: argparse.Namespace) -> None:
    """Score a saved agent, and record it playing."""
    from .. import video
    from ..evaluation import count_cuts, info_means
    from ..process import torch_settings
    from ..randomness import EVALUATION, generator
    from ..runs import models, summary

    given = {key: getattr(arguments, flag) for flag, key in SETTINGS.items()}
    settings = {key: flags.parse(key, text) for key, text in given.items() if text is not None}
    code = ["wrappers", *(() if "eval_env" in settings else ("env", "eval_env"))]
    agent = models.load_agent(arguments.run, settings["device"], arguments.trust, code)
    examiner = _examiner(arguments.run, agent, settings)
    config = examiner.recipe.config
    if not (config.eval_episodes or arguments.video):
        raise RunError("there are no episodes to play. Give --episodes a number above 0.")
    with torch_settings(config.threads or 1, config.seed):
        if arguments.video:
            total = video.record(agent, examiner.recipe, arguments.video)
            print(f"Wrote {arguments.video}, an episode with return {total:.6g}")
        episodes = examiner.score(agent, generator(config, EVALUATION), config.eval_episodes)
    if returns := [episode.total_reward for episode in episodes]:
        print(
            f"{config.env}: mean {statistics.fmean(returns):.6g} over {len(returns)} episodes, "
            f"from {min(returns):.6g} to {max(returns):.6g} (epsilon {config.eval_epsilon:g})"
        )
        for line in summary.details(info_means(episodes, config.log_info), count_cuts(episodes)):
            print(line)


def _examiner(source: Path, agent: Any, settings: dict[str, Any]) -> Any:
    """With the settings of the agent's run or, for a model file alone, with those that it holds."""
    from ..envs.recipe import Recipe
    from ..evaluation import Examiner, scored_config
    from ..importing import NAMELESS
    from ..runs import folder, models
    from ..scoring import examiner_for

    path = models.folder_of(source)
    if path is None:
        if "eval_env" not in settings:
            raise RunError(
                f"{source} is not one of the model*.safetensors files in a run's folder, so its "
                "env is unknown. Name the env to play with --env."
            )
        env = settings.pop("eval_env")
        return examiner_for(
            agent, env, {"env_kwargs": settings.pop("eval_env_kwargs", {})} | settings
        )
    if "eval_env" in settings:
        settings = {"eval_env_kwargs": {}} | settings
    if not (folder.read_config(path).has_an_env or "eval_env" in settings):
        raise RunError("this run learned offline, without an env. Name one with --env.")
    config = scored_config(folder.read_config(path, **settings))
    if config.env == NAMELESS:
        raise RunError("this run's env came from Python. Name it with --env file.py:callable.")
    return Examiner(Recipe(config))
