"""A plain list of what an agent saw, to hold the memory to."""

import dataclasses
from collections import Counter
from typing import Any

import numpy as np

from ...configs import Config
from ...memory import ReplayMemory
from ...memory.nest import Nest, leaves, map_leaves, take
from .player import Player

ROWS_AT_ONCE = 50


@dataclasses.dataclass
class Seen:
    """One step of one copy of the env."""

    obs: Nest
    action: Nest
    reward: float
    next_obs: Nest
    terminated: bool
    ended: bool


class Witness(Player):
    """Keeps its own list of every step, in the order in which the memory numbers them."""

    def __init__(self, env: Any, rng: np.random.Generator, mask_key: str) -> None:
        super().__init__(env, rng, mask_key)
        self.seen: list[Seen] = []

    def advance(self, actions: Nest) -> list[int]:
        """Step every copy, and note what each saw."""
        before = map_leaves(np.copy, self.obs)
        ended = super().advance(actions)
        after = map_leaves(np.copy, self.obs)
        reward, terminated, _, _ = self.last_outcome
        for i in range(self.count):
            step = take(before, i), take(actions, i), reward[i], take(after, i)
            self.seen.append(Seen(*step, terminated[i], i in ended))
        return ended

    def saw_the_same_as(self, other: "Witness") -> bool:
        """Whether two witnesses saw the same steps, byte for byte."""
        pairs = zip(self.seen, other.seen, strict=True)
        return all(same_bytes(vars(ours), vars(theirs)) for ours, theirs in pairs)

    def differences(self, memory: ReplayMemory, config: Config) -> Counter[str]:
        """How many of the memory's transitions are wrong, in each of their fields."""
        wrong = Counter(rows=abs(len(memory) - len(self.seen)))
        # A lost life cuts a window short, and only the stored rows know of it.
        stored_ends = memory.transitions(n_step=1).terminated
        for start in range(0, len(memory), ROWS_AT_ONCE):
            batch = memory.transitions(start, start + ROWS_AT_ONCE)
            for row, key in enumerate(batch.key.tolist()):
                window = [self.seen[k] for k in self._window(key, stored_ends, config.n_step)]
                rewards = np.array([step.reward for step in window])
                rewards = np.clip(rewards, -1, 1) if config.clip_rewards else rewards
                total = rewards.astype(np.float32) @ config.gamma ** np.arange(len(window))
                is_lost_life = config.life_loss_terminal and batch.terminated[row]
                is_other_end = batch.terminated[row] != window[-1].terminated
                wrong["obs"] += not same_bytes(take(batch.obs, row), window[0].obs)
                wrong["next_obs"] += not same_bytes(take(batch.next_obs, row), window[-1].next_obs)
                wrong["action"] += not same_bytes(take(batch.action, row), window[0].action)
                wrong["reward"] += not np.isclose(batch.reward[row], total, 1e-5)
                wrong["terminated"] += is_other_end and not is_lost_life
        return +wrong

    def _window(self, key: int, stored_ends: np.ndarray, n_step: int) -> list[int]:
        window = [key]
        while len(window) < n_step and window[-1] + self.count < len(self.seen):
            if self.seen[window[-1]].ended or stored_ends[window[-1]]:
                break
            window.append(window[-1] + self.count)
        return window


def same_bytes(one: Nest, other: Nest) -> bool:
    """Whether two nests hold the same arrays."""
    same = map_leaves(lambda a, b: np.asarray(a).tobytes() == np.asarray(b).tobytes(), one, other)
    return all(leaves(same)) and len(leaves(one)) == len(leaves(other))
