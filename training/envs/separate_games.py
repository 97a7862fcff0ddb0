"""Atari games for evaluation, which can stop one by one."""

from itertools import compress
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv


class SeparateGames(VectorEnv):
    """Steps pipelines of one game each, `threads` at a time. ale-py's own vector steps them all.

    Attributes:
        is_playing: For each game, whether it is still stepped.
    """

    is_atari, recording = True, False  # It stands in for `capture`, and stores nothing.

    def __init__(self, games: list[Any], threads: int) -> None:
        self.games = games
        self.num_envs = len(games)
        self.single_observation_space = games[0].single_observation_space
        self.single_action_space = games[0].single_action_space
        self.is_playing = np.ones(len(games), bool)
        self.latest_info: dict[str, Any] = {}
        self._threads = threads
        self._obs = np.zeros((len(games), *games[0].single_observation_space.shape), np.uint8)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Reset all games, or those of `options["reset_mask"]`, with a seed for each of them."""
        mask = options["reset_mask"] if options else np.ones(self.num_envs, bool)
        for i, own_seed in zip(np.flatnonzero(mask), seed, strict=True):
            self._obs[i] = self.games[i].reset(seed=np.array([own_seed]))[0][0]
        return self._obs.copy(), {}

    def step(self, actions: Any, extras: None = None) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step the games that are playing. The others pay nothing, and never end."""
        count, info = self.num_envs, dict[str, Any]()
        reward, (terminated, truncated) = np.zeros(count), np.zeros((2, count), bool)
        playing = list(compress(range(count), self.is_playing))
        for i in playing[: self._threads]:
            self.games[i].send(actions[i : i + 1])
        for place, i in enumerate(playing):
            *outcome, own = self.games[i].recv()
            for waiting in playing[place + self._threads :][:1]:
                self.games[waiting].send(actions[waiting : waiting + 1])
            self._obs[i], reward[i], terminated[i], truncated[i] = (part[0] for part in outcome)
            if terminated[i] or truncated[i]:  # Only a game's last info is read.
                for key, column in own.items():
                    info.setdefault(key, np.zeros(count, column.dtype))[i] = column[0]
        return self._obs.copy(), reward, terminated, truncated, info

    def close_extras(self, **options: Any) -> None:
        """Close every game."""
        for game in self.games:
            game.close()
