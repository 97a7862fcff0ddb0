"""One actor: it plays its own envs with the learner's weights, and returns packed pieces."""

import dataclasses
import io
import uuid
from typing import Any, NamedTuple

import numpy as np
import torch

from ...agents import inside
from ...configs import Config
from ...memory import ReplayMemory
from .. import parts
from ..envs import building
from ..envs.adapter import can_send
from ..envs.player import Episode, Player, first_seeds
from ..randomness import ACTORS, generator


class Weights(NamedTuple):
    """The online network, as arrays that Ray's object store can share."""

    updates: int
    arrays: dict[str, np.ndarray]


class Piece(NamedTuple):
    """`piece_steps` steps of all the envs of one actor."""

    rows: bytes  # A saved compact memory, so each frame is sent once, and packed.
    errors: np.ndarray | None  # The first priority of each row.
    episodes: list[list[Episode]]  # Those that ended at each step.
    life: str  # A restarted actor has another, as its envs start afresh.
    number: int  # Counted within that life.


class Actor:
    """It starts with its first order, so that after a restart it does not replay old episodes."""

    def __init__(self, config: Config, given: parts.Given, index: int) -> None:
        self._config = dataclasses.replace(config, threads=1, device="cpu")
        self._given = given
        self._index = index
        self._life = uuid.uuid4().hex
        self._pieces = 0
        self._updates = -1

    def _start(self, step: int) -> None:
        config = self._config
        rng = generator(config, ACTORS, self._index, step)
        rows = config.num_envs * config.piece_steps
        self._memory = ReplayMemory(rows, n_step=config.n_step, gamma=config.gamma, compact=True)
        recipe = parts.training_recipe(config, self._given)
        env = building.make_captured(
            recipe,
            self._memory,
            first_seeds(rng, config.num_envs),
            lambda copies: copies.set_attr("info_layout", self._given.info_layout),
        )
        self._agent = parts.new_agent(config, self._given, env)
        self._player = Player(env, rng, config.mask_key)
        self._player.start()

    def play(self, weights: Weights, epsilon: float, step: int) -> Piece:
        """`step` is the learner's, as it gave the order."""
        if not self._pieces:
            self._start(step)
        self._load(weights)
        self._memory.clear()
        player = self._player
        episodes = []
        for _ in range(self._config.piece_steps):
            actions = player.choose(self._agent, epsilon, noise=True, rng=player.rng)
            episodes.append(list(map(self._for_the_learner, player.step(actions))))
        rows = io.BytesIO()
        self._memory.save(rows)
        self._pieces += 1
        return Piece(rows.getvalue(), self._first_errors(), episodes, self._life, self._pieces)

    def _load(self, weights: Weights) -> None:
        if weights.updates != self._updates:
            tensors = {name: torch.tensor(array) for name, array in weights.arrays.items()}
            self._agent.online.load_state_dict(tensors)
            self._agent.target.load_state_dict(tensors)
            self._updates = weights.updates

    def _first_errors(self) -> Any:
        """A sequence's priority needs the pieces around it, so those rows start at the largest."""
        if self._config.recurrent or not self._config.prioritized:
            return None
        return inside.errors_on(self._agent, self._memory.transitions())

    def _for_the_learner(self, episode: Episode) -> Episode:
        info = {key: value for key, value in episode.info.items() if can_send(value)}
        return episode._replace(info=info, env=self._index * self._config.num_envs + episode.env)
