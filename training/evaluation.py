"""Playing fresh episodes with an agent. It changes nothing in the agent or in its run."""

import copy
import dataclasses
import math
import statistics
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Any

import numpy as np

from ..agents import DQN
from ..configs import Config
from ..memory import ReplayMemory
from .envs import building
from .envs.fitting import stack_that_fits
from .envs.player import Episode, Player, first_seeds
from .envs.recipe import Recipe
from .envs.replaying import ReplayablePlayer
from .envs.sharing import RECORDERS, SharedEnv
from .errors import RunError
from .importing import NAMELESS
from .runs.metrics import as_metric

FAR_BEYOND = 10  # Times the longest episode that has been seen to end, where evaluation cuts one.


def scored_config(config: Config) -> Config:
    """The config with the env that is validated and scored in place of the one that trains."""
    env = config.eval_env or config.env
    is_same_env = not config.eval_env or config.eval_env == config.env != NAMELESS
    inherited = config.env_kwargs if is_same_env else {}
    return dataclasses.replace(config, env=env, env_kwargs=inherited | config.eval_env_kwargs)


class Examiner:
    """Plays episodes on new copies of an env or, where there can be only one, on training's own.

    Args:
        lender: The training player, if its env has to be borrowed.
        disturbed: The training player, if playing another env changes the state of its own.
    """

    def __init__(
        self,
        recipe: Recipe,
        lender: ReplayablePlayer | None = None,
        disturbed: ReplayablePlayer | None = None,
    ) -> None:
        self.recipe = recipe
        self._config = recipe.config
        self._lender = lender
        self._disturbed = disturbed
        self._longest_episode = 0  # As `score` has found it.
        self._are_copies_separate: bool | None = None
        self.while_playing: Callable[[int], None] = lambda finished: None

    def score(self, agent: DQN, rng: np.random.Generator, episodes: int) -> list[Episode]:
        """Play as `play` does. If a cut episode turns out to end later, play again with no cut."""
        start = copy.deepcopy(rng)
        played = self.play(agent, rng, episodes)
        cut = next((episode for episode in played if episode.was_cut), None)
        if cut is None or self._config.eval_always_cut or self.recipe.is_atari:
            return played
        self._longest_episode = cut.length
        with self.player(agent, rng, 1) as player:
            player.reset({0: cut.seed})
            while not (ended := self.step(agent, player)):
                self.while_playing(len(played))
        return played if ended[0].was_cut else self.play(agent, start, episodes)

    def play(
        self, agent: DQN, rng: np.random.Generator, episodes: float, steps: float = math.inf
    ) -> list[Episode]:
        """Play `episodes` episodes, or those that start within `steps` steps.

        Every episode that counts is played to its end. Taking the first ones to finish would favour
        short episodes.
        """
        if not episodes:
            return []
        played: list[Episode] = []
        with self.player(agent, rng, int(min(self._config.eval_envs, episodes))) as player:
            counting = set(range(player.count))
            started = player.count
            while counting:
                self.while_playing(len(played))
                for episode in self.step(agent, player):
                    if episode.env not in counting:
                        continue
                    played.append(episode)
                    if started < episodes and player.clock * player.count < steps:
                        started += 1
                    else:
                        counting.remove(episode.env)
        return played

    def step(self, agent: DQN, player: Player) -> list[Episode]:
        """One step of every copy, with the settings of evaluation."""
        config = self._config
        actions = player.choose(agent, config.eval_epsilon, noise=config.eval_noise, rng=player.rng)
        episodes = player.step(actions)
        if player.is_atari and config.eval_max_steps >= self._longest_game():
            return [
                episode._replace(was_cut=False) for episode in episodes
            ]  # It is the game's own.
        return episodes

    @contextmanager
    def player(self, agent: DQN, rng: np.random.Generator, count: int) -> Iterator[Player]:
        """A player of up to `count` copies, each at the start of an episode."""
        with _restored(self._lender or self._disturbed), self._env(agent, rng, count) as env:
            env.recording = False
            player = Player(env, rng, self._config.mask_key)
            player.start()
            if agent.env_setup.get("has_masks") and self._config.mask_key and player.mask is None:
                raise RunError(
                    "the agent was trained with action masks, and this env gives none, so it would "
                    "take illegal actions. Wrap the env as in training. If all its actions are "
                    "legal, give a mask of ones."
                )
            yield player

    def _env(self, agent: DQN, rng: np.random.Generator, count: int) -> AbstractContextManager:
        if self._lender:
            return self._borrowed(agent, self._lender)
        return (
            self._new_games(agent, count) if self.recipe.is_atari else self._new(agent, rng, count)
        )

    @contextmanager
    def _new(self, agent: DQN, rng: np.random.Generator, count: int) -> Iterator[Any]:
        with closing(self._copies(count)) as copies:
            depth = stack_that_fits(copies, agent, self._config.env)
            self._prepare(copies.unwrapped, agent)
            config = dataclasses.replace(self._config, frame_stack=depth)
            seeds = first_seeds(rng, copies.num_envs)
            yield building.capture_copies(copies, config, ReplayMemory(1), seeds)

    def _copies(self, count: int) -> Any:
        count = 1 if self._are_copies_separate is False else count
        try:
            copies = building.make_copies(self.recipe, count, probe=not self._are_copies_separate)
            self._are_copies_separate = True if count > 1 else self._are_copies_separate
            return copies
        except SharedEnv:
            if count > 1:
                self._are_copies_separate = False
                return self._copies(1)
            raise RunError(
                "this env object is in the middle of training, which an evaluation would spoil. "
                "Give a new env, or a function that makes one."
            ) from None

    @contextmanager
    def _new_games(self, agent: DQN, count: int) -> Iterator[Any]:
        longest = min(self._config.eval_max_steps, self._longest_game())
        config = dataclasses.replace(self._config, max_episode_steps=longest)
        with closing(building.make_atari(config, ReplayMemory(1), count)) as env:
            stack_that_fits(env, agent, config.env)
            yield env

    def _longest_game(self) -> int:
        unlimited = max(building.LONGEST_GAME, self._config.eval_max_steps)
        return self._config.max_episode_steps or unlimited

    @contextmanager
    def _borrowed(self, agent: DQN, lender: ReplayablePlayer) -> Iterator[Any]:
        copies = lender.env.unwrapped
        self._prepare(copies, agent)
        try:
            yield lender.env
        finally:  # Also after a stop, which saves a checkpoint.
            copies.set_attr("cut_at", 0)
            copies.call("call_normalizers", "thaw")

    def _prepare(self, copies: Any, agent: DQN) -> None:
        config = self._config
        if config.eval_always_cut:
            copies.set_attr("cut_at", config.eval_max_steps)
        elif not copies.get_attr("has_time_limit")[0]:
            longest = max(self._longest_episode, agent.env_setup.get("longest_episode", 0))
            copies.set_attr("cut_at", max(config.eval_max_steps, FAR_BEYOND * longest))
        if not (config.eval_env or self._lender):
            copies.set_attr("muted", frozenset({"Monitor"}))
        if "statistics" in agent.env_setup:
            copies.call("call_normalizers", "freeze", agent.env_setup["statistics"])
        elif any(t["of"] == "obs_rms" for t in copies.call("call_normalizers", "statistics")[0]):
            warnings.warn(
                "This agent has no statistics for NormalizeObservation, so the env's own are used. "
                "If they are new, the score will be too low.",
                stacklevel=1,
            )


@contextmanager
def _restored(player: ReplayablePlayer | None) -> Iterator[None]:
    """Give training its open episode back as a resume would, unseen by the user's recorders."""
    if player is None:
        yield
        return
    state = player.state_dict()
    player.env.unwrapped.set_attr("muted", RECORDERS)
    try:
        yield
    finally:  # Also after a stop, which saves a checkpoint.
        player.load_state_dict(state)
        player.env.unwrapped.set_attr("muted", frozenset())


def count_cuts(episodes: list[Episode]) -> int:
    """How many of them evaluation cut short."""
    return sum(episode.was_cut for episode in episodes)


def warn_of_cuts(episodes: list[Episode]) -> None:
    """Say so if episodes were cut, since their returns lack whatever came later."""
    if cut := [episode.length for episode in episodes if episode.was_cut]:
        warnings.warn(
            f"{len(cut)} of {len(episodes)} evaluation episodes were cut after "
            f"{max(cut):,} steps, so their returns lack any later reward. Raise "
            "eval_max_steps, or give the env a time limit with max_episode_steps.",
            stacklevel=1,
        )


def info_means(episodes: list[Episode], keys: Iterable[str]) -> dict[str, float | None]:
    """For each key, its mean over the episodes whose last `info` has a number there."""
    means = {}
    for key in keys:
        values = [info_value(episode, key) for episode in episodes]
        found = [value for value in values if isinstance(value, int | float)]
        means[key] = statistics.fmean(found) if found else None
    return means


def info_value(episode: Episode, key: str) -> bool | int | float | str | None:
    """An entry of the episode's last `info`, as a line of metrics holds it."""
    try:
        return as_metric(key, episode.info[key])
    except (KeyError, ValueError):
        warnings.warn(
            f"log_info asks for {key!r}, but the last info of an episode has no number or text "
            "under that key. Such episodes are left out of its mean.",
            stacklevel=1,
        )
        return None
