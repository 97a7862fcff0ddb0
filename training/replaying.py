"""Bringing envs back to where a checkpoint left them, by replaying their actions.

Envs cannot be saved reliably, but one that honours its seed does the same again when it is given
the same seed and actions. So a checkpoint interrupts no episode and changes nothing.
"""

import warnings
import zlib
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from ..memory.nest import leaves
from .player import Player


class ReplayablePlayer(Player):
    def __init__(self, env: Any, rng: np.random.Generator, mask_key: str) -> None:
        super().__init__(env, rng, mask_key)
        self._actions: deque[list[Any]] = deque()  # Those since the oldest seeded reset.
        self._checksums = [0] * self.count  # Of all that each env has shown since its own.

    def advance(self, actions: np.ndarray) -> list[int]:
        if not self.is_atari:  # The emulator is deterministic, and its frames are large.
            self._checksums = self._checksums_with_obs()
        self._actions.append(actions.tolist())
        return super().advance(actions)

    def reset(self, seeds: dict[int, int | None]) -> None:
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

    def state(self) -> dict[str, Any]:
        return {
            "generator": self.rng.bit_generator.state,
            "clock": self.clock,
            "seeds": self.seeds,
            "seeded_at": self.seeded_at,
            "actions": list(self._actions),
            "checksums": self._checksums_with_obs(),
            "returns": self.returns.tolist(),
            "last_keys": self.env.open_episodes(),
        }

    def restore(self, state: dict[str, Any], any_legal_actions: Callable[[], np.ndarray]) -> None:
        self.env.recording = False
        astray = self._replay(state, any_legal_actions)
        self.env.recording = True
        self.rng.bit_generator.state = state["generator"]
        now = zip(self._checksums_with_obs(), self.returns.tolist(), strict=True)
        then = zip(state["checksums"], state["returns"], strict=True)
        astray |= {
            i for i, (ours, saved) in enumerate(zip(now, then, strict=True)) if ours != saved
        }
        for i in set(range(self.count)) - astray:
            self.env.reopen_episode(i, state["last_keys"][i])
        if astray:
            warnings.warn(
                "The env did not repeat itself when given the same seed and actions, so its open "
                "episodes start afresh. The run goes on, but not bit for bit as it would have. "
                "To fix that, draw all its randomness from self.np_random.",
                stacklevel=1,
            )
            self.reset({i: self.new_seed() for i in sorted(astray)})

    def _replay(
        self, state: dict[str, Any], any_legal_actions: Callable[[], np.ndarray]
    ) -> set[int]:
        """Each env idles until its seeded reset, as all step together. Returns those astray."""
        seeded_at, astray = np.array(state["seeded_at"]), set[int]()
        self.clock = state["clock"] - len(state["actions"])
        self.reset(dict(enumerate(state["seeds"])))
        for recorded in state["actions"]:
            actions, replaying = any_legal_actions(), seeded_at <= self.clock
            replaying[list(astray)] = False
            actions[replaying] = np.array(recorded)[replaying]
            ended = self._advance_if_legal(actions, any_legal_actions, astray)
            if not self.is_atari:
                astray.update(i for i in ended if replaying[i])
            seeds: dict[int, int | None] = dict.fromkeys(ended)
            seeds |= {
                i: state["seeds"][i] for i in np.flatnonzero(seeded_at == self.clock).tolist()
            }
            if seeds:
                self.reset(seeds)
        self._actions = deque(state["actions"])
        return astray

    def _advance_if_legal(
        self, actions: np.ndarray, any_legal_actions: Callable[[], np.ndarray], astray: set[int]
    ) -> list[int]:
        """An env that has gone astray may raise at an action that was legal the first time."""
        try:
            return self.advance(actions)
        except Exception:
            astray.update(range(self.count))
            self.reset(dict.fromkeys(range(self.count)))
            return self.advance(any_legal_actions())
