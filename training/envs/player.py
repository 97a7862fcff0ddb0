"""Steps a vector env, resets each copy as it ends, and keeps the scores."""

import copy
from typing import Any, NamedTuple

import numpy as np

from ...memory.nest import Nest, map_leaves
from ...memory.sequences import STATE
from .adapter import ENDING, Ending

# A seeded reset reloads an Atari game, which takes as long as a thousand steps.
ATARI_STEPS_PER_SEED = 10_000


class Episode(NamedTuple):
    """An episode that has ended.

    Attributes:
        total_reward: The env's own return, before any clipping or reward wrapper.
        length: Its steps.
        info: The `info` of its last step.
        env: The number of the env's copy that played it.
        terminated: Whether it ended by the env's rules, and not by a time limit.
        was_cut: Whether an evaluation cut it short.
        seed: That of the last seeded reset, which outside Atari is the episode's own.

    Examples:
        >>> from relive.training import Callback
        >>> class Wins(Callback):
        ...     def on_episode(self, run, episode):
        ...         run.log({"won": episode.terminated and episode.total_reward > 0})
    """

    total_reward: float
    length: int
    info: dict[str, Any]
    env: int
    terminated: bool
    was_cut: bool
    seed: int = 0


def first_seeds(rng: np.random.Generator, count: int) -> list[int]:
    """The seeds with which a player that draws from `rng` will start."""
    ahead = copy.deepcopy(rng)
    return [_new_seed(ahead) for _ in range(count)]


def _new_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**31 - 1))


class Player:
    """`env` is a captured vector env. The seed of every reset comes from `rng`."""

    def __init__(self, env: Any, rng: np.random.Generator, mask_key: str) -> None:
        self.env = env
        self.rng = rng
        self.count: int = env.num_envs
        self.is_atari: bool = env.is_atari
        self.obs: Nest = None
        self.last_outcome: tuple = ()  # The rewards, both flags and the info of the last step.
        self.returns = np.zeros(self.count)
        self.clock = 0  # Steps of the whole vector.
        self.began_at = [0] * self.count
        self.seeds = [0] * self.count
        self.seeded_at = [0] * self.count
        self.state: np.ndarray | None = None  # A recurrent agent's, before it has seen `obs`.
        self._next_state: np.ndarray | None = None  # After it has, until the step is taken.
        self._mask_key = mask_key
        self._steps_per_seed = ATARI_STEPS_PER_SEED if self.is_atari else 0

    @property
    def mask(self) -> Any:
        """The legal actions of each copy, or None if they are not given beside the observation."""
        mask = self.env.latest_info.get(self._mask_key)
        if isinstance(mask, dict):  # A vector env adds an entry that starts with _ for each key.
            return {key: part for key, part in mask.items() if key[1:] not in mask or key[0] != "_"}
        if mask is not None and mask.dtype == object:  # It leaves tuples unbatched.
            return map_leaves(lambda *parts: np.stack(parts), *mask)
        return mask

    def start(self) -> None:
        """Begin an episode in every copy."""
        self.reset({i: self.new_seed() for i in range(self.count)})

    def new_seed(self) -> int:
        """A seed for the next episode."""
        return _new_seed(self.rng)

    def choose(self, agent: Any, epsilon: float, **options: Any) -> Nest:
        """The agent's action for each copy. `options` are those of `DQN.act`."""
        if agent.config.recurrent:
            self.state = agent.new_state(self.count) if self.state is None else self.state
            options["state"] = self._next_state = self.state.copy()
        return agent.act(self.obs, epsilon, mask=self.mask, **options)

    def step(self, actions: Nest) -> list[Episode]:
        """Returns the episodes that ended. Their copies have already been reset."""
        ended = self.advance(actions)
        if not ended:
            return []
        episodes = [self._episode(i) for i in ended]
        due = [self.clock - at >= self._steps_per_seed for at in self.seeded_at]
        self.reset({i: self.new_seed() if due[i] else None for i in ended})
        return episodes

    def advance(self, actions: Nest) -> list[int]:
        """Step every copy, and return the numbers of those that ended."""
        extras = None if self.state is None else {STATE: self.state}
        self.obs, reward, terminated, truncated, info = self.env.step(actions, extras=extras)
        self.state = self._next_state
        self.last_outcome = (reward, terminated, truncated, info)
        self.returns += reward
        self.clock += 1
        if not (self.is_atari or ENDING in info):  # This is far quicker than a look at the flags.
            return []
        return (terminated | truncated).nonzero()[0].tolist()

    def _episode(self, i: int) -> Episode:
        _, terminated, _, info = self.last_outcome
        if self.is_atari:
            own = {key: column[i].item() for key, column in info.items() if np.ndim(column) == 1}
            ending = Ending(own, None, was_cut=not terminated[i])
        else:
            ending = info[ENDING][i]
        total = self.returns.item(i) if ending.own_return is None else ending.own_return
        length = self.clock - self.began_at[i]
        has_terminated = bool(terminated[i])
        return Episode(total, length, ending.info, i, has_terminated, ending.was_cut, self.seeds[i])

    def reset(self, seeds: dict[int, int | None]) -> None:
        """Reset the copies that are keys of `seeds`."""
        mask = np.zeros(self.count, bool)
        mask[list(seeds)] = True
        seed: Any = [seeds.get(i) for i in range(self.count)]
        if self.is_atari:  # It wants a seed only for each env that it resets, and -1 for none.
            seed = np.array([-1 if seeds[i] is None else seeds[i] for i in sorted(seeds)])
        options = None if mask.all() else {"reset_mask": mask}
        self.obs, _ = self.env.reset(seed=seed, options=options)
        self.returns[mask] = 0
        if self.state is not None:
            self.state[mask] = 0
        for i, new_seed in seeds.items():
            self.began_at[i] = self.clock
            if new_seed is not None:
                self.seeds[i] = new_seed
                self.seeded_at[i] = self.clock
