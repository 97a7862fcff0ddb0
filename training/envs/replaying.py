"""Bringing envs back to where a checkpoint left them, by replaying their actions.

Envs cannot be saved reliably, but one that honours its seed does the same again when it is given
the same seed and actions. So a checkpoint interrupts no episode and changes nothing.
"""

import copy
import warnings
import zlib
from collections import deque
from typing import Any

import numpy as np

from ...agents.actions import Actions
from ...agents.inputs import Inputs
from ...memory.nest import Nest, leaves
from ...wrappers.atari_pipeline import allow_swallowed_fire
from ..errors import EnvWarning
from .normalizing import SharedStatistics
from .player import Episode, Player


class ReplayablePlayer(Player):
    """The player of a run's training envs, which can be saved and brought back."""

    def __init__(self, env: Any, rng: np.random.Generator, mask_key: str) -> None:
        super().__init__(env, rng, mask_key)
        self.statistics = SharedStatistics(None if self.is_atari else env.unwrapped)
        self._choices = Actions(env.single_action_space)
        self._inputs = Inputs(env.single_observation_space, self._choices, mask_key)
        self._actions: deque[list[Any]] = deque()  # Those since the oldest seeded reset.
        self._checksums = [0] * self.count  # Of all that each env has shown since its own.
        self._may_swallow_fire = False  # A run that release 1 began goes on as it started.

    def step(self, actions: Nest) -> list[Episode]:
        """Returns the episodes that ended. Their copies have already been reset."""
        episodes = super().step(actions)
        self.statistics.share_if_due(self.clock)
        return episodes

    def advance(self, actions: Nest) -> list[int]:
        """Step every copy, and keep what is needed to repeat that."""
        # The emulator is deterministic, and its frames are large.
        checksums = self._checksums if self.is_atari else self._checksums_with_obs()
        kept = (self._choices.indices(actions) if self._choices.is_nested else actions).tolist()
        ended = super().advance(actions)
        # A step that raised leaves no trace here.
        self._checksums = checksums
        self._actions.append(kept)
        return ended

    def reset(self, seeds: dict[int, int | None]) -> None:
        """Reset some copies, and forget the actions that no copy needs any more."""
        super().reset(seeds)
        for i in seeds:
            self._checksums[i] = 0
        while len(self._actions) > self.clock - min(self.seeded_at):
            self._actions.popleft()

    def _checksums_with_obs(self) -> list[int]:
        checksums = self._checksums
        for leaf in leaves(self.obs):
            checksums = [zlib.crc32(leaf[i].tobytes(), crc) for i, crc in enumerate(checksums)]
        return checksums

    def state_dict(self) -> dict[str, Any]:
        """The seeds and actions of the open episodes, and what they should lead to."""
        return {
            "generator": self.rng.bit_generator.state,
            "clock": self.clock,
            "seeds": list(self.seeds),
            "seeded_at": list(self.seeded_at),
            "actions": list(self._actions),
            "checksums": list(self._checksums_with_obs()),
            "returns": self.returns.tolist(),
            "last_keys": self.env.open_episodes(),
            "statistics": self.statistics.state_dict(),
            "may_swallow_fire": self._may_swallow_fire,
            "recurrent_state": copy.copy(self.state),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replay the open episodes. A copy that does not repeat itself starts a new one."""
        self._may_swallow_fire = state["may_swallow_fire"]
        if self.is_atari and self._may_swallow_fire:
            allow_swallowed_fire(self.env)
        self.env.recording = False
        self.statistics.begin_replay(state["statistics"])
        astray = self._replay(state)
        self.statistics.end_replay()
        self.env.recording = True
        self.state = copy.copy(state.get("recurrent_state"))
        self.rng.bit_generator.state = state["generator"]
        now = list(zip(self._checksums_with_obs(), self.returns.tolist(), strict=True))
        then = list(zip(state["checksums"], state["returns"], strict=True))
        astray.update(i for i in range(self.count) if now[i] != then[i])
        for i in set(range(self.count)) - astray:
            self.env.reopen_episode(i, state["last_keys"][i])
        if astray:
            warnings.warn(
                "The env did not repeat itself when given the same seed and actions, so its open "
                "episodes start afresh. The run goes on, but not bit for bit as it would have. "
                "Unless the env was changed on purpose, draw all its randomness from "
                "self.np_random.",
                EnvWarning,
                stacklevel=1,
            )
            self.reset({i: self.new_seed() for i in sorted(astray)})

    def _replay(self, state: dict[str, Any]) -> set[int]:
        """Each copy idles until its seeded reset, as all step together. Returns those astray."""
        seeded_at = np.array(state["seeded_at"])
        astray: set[int] = set()
        idle_rng = np.random.default_rng(0)
        self.clock = state["clock"] - len(state["actions"])
        self.reset(dict(enumerate(state["seeds"])))
        for recorded in map(np.array, state["actions"]):
            replaying = seeded_at <= self.clock
            replaying[list(astray)] = False
            wanted = recorded if self._choices.is_nested else self._choices.indices(recorded)
            try:
                ended = self._play(np.where(replaying, wanted, self._any_legal(idle_rng)))
            except Exception:  # One that is astray may raise at an action that was once legal.
                astray.update(range(self.count))
                self.reset(dict.fromkeys(range(self.count)))
                ended = self._play(self._any_legal(idle_rng))
            if not self.is_atari:
                astray.update(i for i in ended if replaying[i])
            seeds: dict[int, int | None] = dict.fromkeys(ended)
            for i in np.flatnonzero(seeded_at == self.clock).tolist():
                seeds[i] = state["seeds"][i]
            if seeds:
                self.reset(seeds)
        self._actions = deque(state["actions"])
        return astray

    def _any_legal(self, rng: np.random.Generator) -> np.ndarray:
        legal = self._inputs.legal_now(self.obs, self.mask, self.count)
        return self._choices.random(rng, self.count, legal)

    def _play(self, indices: np.ndarray) -> list[int]:
        return self.advance(self._choices.for_env(indices))
