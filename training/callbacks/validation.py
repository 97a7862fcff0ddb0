"""Scoring the agent as it trains, keeping the best one, and stopping when it is good enough."""

import math
import statistics
from typing import Any

import numpy as np

from ...configs import Config
from ..envs.player import Episode, first_seeds
from ..evaluation import Evaluator, count_cuts, info_means
from ..run import Run
from ..schedules import PLAY_OFF, VALIDATION, generator, times_due
from .base import Callback

RECENT_EPISODES = 10
PLAY_OFF_EPISODES = 50
STATE = (
    "validated_at",
    "recent_returns",
    "best_return",
    "best_step",
    "best_weights",
    "best_statistics",
)


class Validation(Callback):
    """Plays some episodes every `validate_every` steps."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self.validated_at = 0
        self.recent_returns: list[float] = []
        self.best_return: float | None = None
        self.best_step: int | None = None
        self.best_weights: dict[str, Any] = {}
        self.best_statistics: Any = None

    def on_start(self, run: Run) -> None:
        self.on_step(run)  # The run may have been stopped in the middle of a validation.
        self._stop_if_solved(run)

    def on_episode(self, run: Run, episode: Episode) -> None:
        self.recent_returns = [*self.recent_returns, episode.total_reward][-RECENT_EPISODES:]

    def on_step(self, run: Run) -> None:
        if not self._is_due(run):
            return
        score, episodes = self._validate(run)
        line: dict[str, Any] = {"validation_return": score}
        for key, mean in info_means(episodes, run.config.log_info).items():
            line[f"validation_{key}"] = mean
        if cut := count_cuts(episodes):
            line["validation_cut_episodes"] = cut
        run.record(line)
        self._stop_if_solved(run)
        run.notify("on_validation", score)

    def _is_due(self, run: Run) -> bool:
        config = run.config
        if not config.validate_every or run.callback_error is not None:
            return False
        since = max(self.validated_at, config.validation_starts - 1)
        if not times_due(config.validate_every, since, run.step):
            return False
        is_unconditional = config.validate_above == Config.validate_above
        recent = statistics.fmean(self.recent_returns or [-math.inf])
        return is_unconditional or recent >= config.validate_above

    def _validate(self, run: Run) -> tuple[float, list[Episode]]:
        """Score the agent, and keep its weights if no earlier score was better."""
        config = run.config
        run.record_env_setup()
        score, episodes = self._play(run, VALIDATION, run.step)
        self.validated_at = run.step
        if config.score == "best" and (self.best_return is None or score >= self.best_return):
            self.best_return = score
            self.best_step = run.step
            self.best_weights, self.best_statistics = _weights_and_statistics(run)
        return score, episodes

    def _play(self, run: Run, *stream: int) -> tuple[float, list[Episode]]:
        config = run.config
        episodes = self._evaluator.play(
            run.agent,
            generator(config, *stream),
            episodes=math.inf if config.validation_steps else config.validation_episodes,
            steps=config.validation_steps or math.inf,
        )
        return statistics.fmean(episode.total_reward for episode in episodes), episodes

    def _stop_if_solved(self, run: Run) -> None:
        best = -math.inf if self.best_return is None else self.best_return
        if run.config.stop_early and best >= run.config.stop_return:
            run.stopped_by = "validation"

    def go_back_to_best(self, run: Run) -> None:
        """Give the agent the best weights, once the last ones have had their turn too.

        The best of many validations has had luck, and its env may have changed since. So it meets
        the last agent on the same new episodes, and must win by more than their noise.
        """
        if not self.best_weights or self.best_step == run.step:
            return
        last = _weights_and_statistics(run)
        if run.player.is_atari and not run.config.callbacks:  # The protocols have no play-off.
            if self.validated_at < run.step:
                self._validate(run)
        else:
            config = run.config
            count = max(config.validation_episodes, min(config.eval_episodes, PLAY_OFF_EPISODES))
            seeds = first_seeds(generator(config, PLAY_OFF, run.step), count)
            ours = self._returns(run, last, seeds)
            leads = self._returns(run, (self.best_weights, self.best_statistics), seeds) - ours
            if leads.mean() <= leads.std() / math.sqrt(count):
                self.best_step = run.step
                self.best_weights, self.best_statistics = last
        _give(run, self.best_weights, self.best_statistics)

    def _returns(self, run: Run, agent: tuple[Any, Any], seeds: list[int]) -> np.ndarray:
        _give(run, *agent)
        rng = np.random.default_rng(seeds)
        played = self._evaluator.play(run.agent, rng, len(seeds), seeds=seeds)
        return np.array([episode.total_reward for episode in played])

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in STATE}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in STATE})


def _weights_and_statistics(run: Run) -> tuple[dict[str, Any], Any]:
    weights = {name: tensor.clone() for name, tensor in run.agent.online.state_dict().items()}
    return weights, run.agent.env_setup["statistics"]


def _give(run: Run, weights: dict[str, Any], statistics: Any) -> None:
    run.agent.online.load_state_dict(weights)
    run.agent.target.load_state_dict(weights)
    if statistics is not None:
        run.agent.env_setup["statistics"] = statistics
