"""Scores over many games and few seeds, as Agarwal et al. 2021 advise.

`games` has an array for each game, whose last axis is its seeds.
"""

from collections.abc import Callable, Sequence

import numpy as np

RESAMPLES = 10_000
Games = Sequence[np.ndarray]


def median(games: Games) -> np.ndarray:
    """Over the games, of each game's mean."""
    return np.median([game.mean(axis=-1) for game in games], axis=0)


def interquartile_mean(games: Games) -> np.ndarray:
    """The mean of the middle half of all runs."""
    runs = np.sort(np.concatenate(games, axis=-1), axis=-1)
    cut = runs.shape[-1] // 4
    return runs[..., cut : runs.shape[-1] - cut].mean(axis=-1)


def interval(statistic: Callable[[Games], np.ndarray], games: Games) -> tuple[float, float]:
    """A 95% percentile bootstrap, stratified: seeds are drawn again within each game."""
    rng = np.random.default_rng(0)
    drawn = statistic([rng.choice(game, (RESAMPLES, len(game))) for game in games])
    low, high = np.percentile(drawn, [2.5, 97.5])
    return float(low), float(high)
