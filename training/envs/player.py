"""Steps a vector env, resets each copy as it ends, and keeps the scores.

Envs cannot be saved reliably, but one that honours its seed does the same again when it is given
the same seed and actions. So a checkpoint interrupts no episode and changes nothing.
"""

import copy
import warnings
import zlib
from collections import deque
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from ...agents import DQN, Explorer
from ...configs import Config
from ...memory.nest import Nest, leaves, map_leaves
from ...memory.sequences import STATE
from ...wrappers.atari_pipeline import allow_swallowed_fire
from ..errors import EnvWarning
from .adapter import ENDING, Ending
from .factory import game_in
from .normalizing import SharedStatistics
from .steering import Envs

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
    """Return the seeds with which a player that draws from `rng` will start."""
    ahead = copy.deepcopy(rng)
    return [_new_seed(ahead) for _ in range(count)]


def _new_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**31 - 1))


class Player:
    """Plays a captured vector env. Episodes take their seeds from `seeds`, and then from `rng`."""

    def __init__(
        self, env: Any, rng: np.random.Generator, mask_key: str, seeds: Sequence[int] = ()
    ) -> None:
        self._next_seeds = deque(seeds)
        self.last_actions: Nest = None
        self.env = env
        self.rng = rng
        self.count: int = env.num_envs
        self.is_atari: bool = env.is_atari
        self.game = game_in(env)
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
        self._steps_per_seed = ATARI_STEPS_PER_SEED if self.is_atari and not seeds else 0
        self.envs = Envs(None, "nothing trains here")
        self.statistics = SharedStatistics(None)
        self._can_replay = False
        self._actions: deque[list[Any]] = deque()  # Those since the oldest seeded reset.
        self._checksums = [0] * self.count  # Of all that each env has shown since its own.
        self._may_swallow_fire = False  # A run that release 1 began goes on as it started.

    def train_with(self, agent: DQN, config: Config) -> None:
        """Keep what a checkpoint needs from now on, and pool any wrappers' statistics."""
        self.statistics = SharedStatistics(None if self.is_atari else self.env.unwrapped)
        refusals = {
            "the envs are in the actors": config.actors,
            "a game's copies are no Gymnasium envs": self.game,
            "an offline run steps no env": config.offline,
            "an Atari game runs inside its emulator": self.is_atari,
        }
        self.envs = Envs(self.env.unwrapped, next(filter(refusals.get, refusals), ""))
        self._can_replay = True
        self._choices, self._inputs = agent.actions, agent.inputs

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
        """Return a seed for the next episode."""
        return self._next_seeds.popleft() if self._next_seeds else _new_seed(self.rng)

    def play(
        self, agent: DQN, explorer: Explorer, step: int = 0, rng: np.random.Generator | None = None
    ) -> list[Episode]:
        """Let the agent take one step in every copy, and return the episodes that ended."""
        if agent.config.recurrent:
            self.state = agent.new_state(self.count) if self.state is None else self.state
            self._next_state = self.state.copy()
        actions = agent.act(
            self.obs, mask=self.mask, state=self._next_state, explorer=explorer, step=step, rng=rng
        )
        if episodes := self.step(actions):
            ended = np.zeros(self.count, bool)
            ended[[episode.env for episode in episodes]] = True
            explorer.reset(ended)
        return episodes

    def step(self, actions: Nest) -> list[Episode]:
        """Take these actions, reset the copies whose episodes end, and return those episodes."""
        episodes = []
        if ended := self.advance(actions):
            episodes = [self._episode(i) for i in ended]
            due = [self.clock - at >= self._steps_per_seed for at in self.seeded_at]
            self.reset({i: self.new_seed() if due[i] else None for i in ended})
        self.statistics.share_if_due(self.clock)
        return episodes

    def advance(self, actions: Nest) -> list[int]:
        """Step every copy, and return the numbers of those that ended."""
        extras = None if self.state is None else {STATE: self.state}
        # The emulator is deterministic, and its frames are large.
        is_checked = self._can_replay and not self.is_atari
        checksums = self._checksums_with_obs() if is_checked else self._checksums
        self.obs, reward, terminated, truncated, info = self.env.step(actions, extras=extras)
        if self._can_replay:  # A step that raised leaves no trace here.
            self._checksums = checksums
            is_nested = self._choices.is_nested
            self._actions.append(
                (self._choices.indices(actions) if is_nested else actions).tolist()
            )
        self.state = self._next_state
        self.last_outcome = (reward, terminated, truncated, info)
        self.returns += reward
        self.last_actions = actions
        self.envs.clock = self.clock = self.clock + 1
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
            self._checksums[i] = 0
            if new_seed is not None:
                self.seeds[i] = new_seed
                self.seeded_at[i] = self.clock
        while len(self._actions) > self.clock - min(self.seeded_at):
            self._actions.popleft()

    # Checkpoints

    def _checksums_with_obs(self) -> list[int]:
        checksums = self._checksums
        for leaf in leaves(self.obs):
            checksums = [zlib.crc32(leaf[i].tobytes(), crc) for i, crc in enumerate(checksums)]
        return checksums

    def state_dict(self) -> dict[str, Any]:
        """Return the seeds and actions of the open episodes, and what they should lead to."""
        self.envs.shorten(self.clock - len(self._actions))
        return {
            "steering": list(self.envs.history),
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

    def load_state_dict(self, state: dict[str, Any], is_same_env: bool = False) -> None:
        """Replay the open episodes. A copy that does not repeat itself starts a new one."""
        self._may_swallow_fire = state["may_swallow_fire"]
        if self.is_atari and self._may_swallow_fire:
            allow_swallowed_fire(self.env)
        self.env.recording = False
        self.statistics.begin_replay(state["statistics"])
        self.envs.history = list(state["steering"])
        # An env that was only borrowed has had its methods called already.
        changes = [entry for entry in state["steering"] if entry[1] == "set" or not is_same_env]
        astray = self._replay(state, changes)
        self.envs.clock = self.clock
        self.statistics.end_replay()
        self.env.recording = True
        self.state = copy.copy(state["recurrent_state"])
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

    def _replay(self, state: dict[str, Any], changes: list[list[Any]]) -> set[int]:
        """Repeat the open episodes.

        Each copy idles until its seeded reset, as all step together. Returns those astray.
        """
        seeded_at = np.array(state["seeded_at"])
        astray: set[int] = set()
        idle_rng = np.random.default_rng(0)
        self.clock = state["clock"] - len(state["actions"])
        by_clock = {at: list(own) for at, own in groupby(changes, lambda entry: entry[0])}
        self.envs.repeat([entry for entry in changes if entry[0] < self.clock])
        self.reset(dict(enumerate(state["seeds"])))
        self.envs.repeat(by_clock.get(self.clock, []))
        for recorded in map(np.array, state["actions"]):
            replaying = seeded_at <= self.clock
            replaying[list(astray)] = False
            wanted = recorded if self._choices.is_nested else self._choices.indices(recorded)
            try:
                ended = self._play(np.where(replaying, wanted.T, self._any_legal(idle_rng).T).T)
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
            self.envs.repeat(by_clock.get(self.clock, []))
        self._actions = deque(state["actions"])
        return astray

    def _any_legal(self, rng: np.random.Generator) -> np.ndarray:
        legal = self._inputs.legal_now(self.obs, self.mask, self.count)
        return self._choices.random(rng, self.count, legal)

    def _play(self, indices: np.ndarray) -> list[int]:
        return self.advance(self._choices.for_env(indices))
