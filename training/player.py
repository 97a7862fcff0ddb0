"""Steps a vector env, resets each copy as it ends, and keeps the scores."""

from typing import Any, NamedTuple

import numpy as np

from ..memory.nest import Nest, map_leaves
from .errors import RunError

# A seeded reset reloads an Atari game, which takes as long as a thousand steps.
ATARI_STEPS_PER_SEED = 10_000


class Episode(NamedTuple):
    env: int
    total_reward: float
    length: int


class Player:
    """`env` is a captured vector env. Every reset's seed comes from `rng`."""

    def __init__(self, env: Any, rng: np.random.Generator, mask_key: str) -> None:
        self.env, self.rng, self.count = env, rng, env.num_envs
        self.is_atari: bool = env.is_atari
        self._mask_key = mask_key if mask_key in env.state_keys else None
        in_obs = mask_key in getattr(env.single_observation_space, "keys", tuple)()
        self._unused_mask_key = None if self._mask_key or in_obs or not mask_key else mask_key
        self.last_outcome: tuple = ()
        self._steps_per_seed = ATARI_STEPS_PER_SEED if self.is_atari else 0
        self.obs: Nest = None
        self.returns = np.zeros(self.count)
        self.clock = 0  # Steps of the whole vector.
        self.began_at = [0] * self.count
        self.seeds, self.seeded_at = [0] * self.count, [0] * self.count

    @property
    def mask(self) -> Any:
        if self._mask_key is None:
            return None
        mask = self.env.latest_info[self._mask_key]
        return map_leaves(lambda *parts: np.stack(parts), *mask) if mask.dtype == object else mask

    def start(self) -> None:
        self.reset({i: self.new_seed() for i in range(self.count)})

    def new_seed(self) -> int:
        return int(self.rng.integers(2**31 - 1))

    def step(self, actions: np.ndarray) -> list[Episode]:
        """Returns the episodes that ended. Their envs have already been reset."""
        ended = self.advance(actions)
        if not ended:
            return []
        episodes = [Episode(i, self.returns.item(i), self.clock - self.began_at[i]) for i in ended]
        due = [self.clock - at >= self._steps_per_seed for at in self.seeded_at]
        self.reset({i: self.new_seed() if due[i] else None for i in ended})
        return episodes

    def advance(self, actions: np.ndarray) -> list[int]:
        self.obs, reward, terminated, truncated, info = self.env.step(actions)
        if self._unused_mask_key in info:
            raise RunError(
                f"step gives info[{self._unused_mask_key!r}] and reset does not, so first actions "
                "cannot be masked. Give it from reset too, or set mask_key to ''."
            )
        self.last_outcome = reward, terminated, truncated
        self.returns += reward
        self.clock += 1
        return (terminated | truncated).nonzero()[0].tolist()

    def reset(self, seeds: dict[int, int | None]) -> None:
        mask = np.zeros(self.count, bool)
        mask[list(seeds)] = True
        seed: Any = [seeds.get(i) for i in range(self.count)]
        if self.is_atari:  # It wants a seed only for each env that it resets, and -1 for none.
            seed = np.array([-1 if seeds[i] is None else seeds[i] for i in sorted(seeds)])
        self.obs, _ = self.env.reset(
            seed=seed, options=None if mask.all() else {"reset_mask": mask}
        )
        self.returns[mask] = 0
        for i, new_seed in seeds.items():
            self.began_at[i] = self.clock
            if new_seed is not None:
                self.seeds[i], self.seeded_at[i] = new_seed, self.clock
