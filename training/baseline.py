"""The returns of random play, which a trained agent should beat."""

import warnings
from typing import Any

from .envs.player import Episode
from .errors import describe
from .evaluation import Examiner, count_cuts
from .randomness import BASELINE, generator
from .run import Run

FEWEST_EPISODES = 10  # For which the warm-up can stand in.
MOST_EPISODES = 30
FEWEST_STEPS = 2_000  # That random play may take, however short the evaluation was.


def random_returns(
    run: Run, metrics: list[dict[str, Any]], examiner: Examiner, evaluation: list[Episode]
) -> list[float]:
    """Those of the warm-up if it had enough episodes, and otherwise those of a few new ones."""
    config = run.config
    if config.offline:  # People often learn from logs because it is unsafe to explore.
        return []
    warm_up = [
        line["episode_return"]
        for line in metrics
        if "episode_return" in line and line["step"] <= config.learning_starts
    ]
    may_have_changed = config.eval_env or config.eval_env_kwargs or config.callbacks
    is_other_task = may_have_changed or count_cuts(evaluation)
    # With few episodes for each copy of the env, only the shortest have ended.
    copies = config.num_envs * max(1, config.actors)
    is_enough = len(warm_up) >= max(FEWEST_EPISODES, 3 * copies)
    if config.random_warmup and is_enough and not is_other_task:
        return warm_up
    # A random player may never finish, so it gets about as long as the evaluation took.
    steps = max(FEWEST_STEPS, 2 * sum(episode.length for episode in evaluation))
    try:
        return _play(run, examiner, min(MOST_EPISODES, len(evaluation)), steps)
    except Exception as error:  # The agent's own score must not be lost for this.
        warnings.warn(
            f"Random play failed, so there is no baseline: {describe(error)}", stacklevel=1
        )
        return []


def _play(run: Run, examiner: Examiner, episodes: int, steps: int) -> list[float]:
    returns: list[float] = []
    if not episodes:
        return returns
    with examiner.player(run.agent, generator(run.config, BASELINE), 1) as player:
        while len(returns) < episodes and player.clock < steps:
            run.check_for_stop()
            actions = player.choose(run.agent, 1.0, rng=player.rng)
            returns += [episode.total_reward for episode in player.step(actions)]
    return returns
