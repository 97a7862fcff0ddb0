"""`relive eval`: scoring a run's saved agent."""

import statistics
from pathlib import Path
from typing import Any

from ..agents import DQN
from . import folder, importing, video
from .errors import RunError
from .evaluation import evaluate
from .process import torch_settings
from .trainer import EVALUATION, generator


def score_run(run: Path, settings: dict[str, Any], video_path: Path | None) -> None:
    config = folder.read_config(run.parent if run.name == folder.MODEL else run, **settings)
    if not (config.eval_episodes or video_path):
        raise RunError("there are no episodes to play. Give --episodes a number above 0.")
    network = importing.find_network(config.network)
    agent = DQN.load(run, device=config.device, network=network)
    with torch_settings(config.threads or 1, config.seed):
        if video_path:
            total = video.record(agent, config, video_path)
            print(f"Wrote {video_path}, an episode with return {total:.6g}")
        returns = evaluate(agent, config, None, generator(config, EVALUATION), config.eval_episodes)
    if returns:
        print(
            f"{config.env}: mean {statistics.fmean(returns):.6g} over {len(returns)} episodes, "
            f"from {min(returns):.6g} to {max(returns):.6g} (epsilon {config.eval_epsilon:g})"
        )
