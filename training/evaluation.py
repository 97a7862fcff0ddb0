"""Playing fresh episodes with an agent, which changes nothing in it or in its run."""

import copy
import dataclasses
import math
import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space
from PIL import Image

from ..agents import DQN
from ..agents.explorers import EpsilonGreedy
from ..configs import Config, ConfigError
from ..configs.files import anchored, checked_settings
from ..configs.privacy import NAMELESS
from ..memory import ReplayMemory, checks
from ..memory.atomic import replacing
from ..memory.nest import Nest, leaves
from ..wrappers.spaces import bounds, map_space
from . import env_setup
from .envs.factory import (
    LONGEST_GAME,
    EnvFactory,
    EnvFunction,
    capture_copies,
    is_disturbed,
    make_atari,
    make_copies,
    require_one_env,
)
from .envs.layers import RECORDERS
from .envs.player import Episode, Player, first_seeds
from .envs.sharing import SharedEnv
from .envs.values import short
from .errors import RunError, describe
from .files import as_metric
from .loop import Loop
from .schedules import EVALUATION, generator

# In an env with no time limit, evaluation cuts an episode at the larger of these.
ENDLESS = 10_000  # Steps.
FAR_BEYOND = 10  # Times the longest episode that has been seen to end.


def scored_config(config: Config) -> Config:
    """The config with the env that is validated and scored in place of the one that trains."""
    env = config.eval_env or config.env
    is_same_env = not config.eval_env or config.eval_env == config.env != NAMELESS
    inherited = config.env_kwargs if is_same_env else {}
    return dataclasses.replace(config, env=env, env_kwargs=inherited | config.eval_env_kwargs)


class Evaluator:
    """Plays episodes on new copies of an env or, where there can be only one, on training's own.

    Args:
        lender: The training player, if its env has to be borrowed.
        disturbed: The training player, if playing another env changes the state of its own.
    """

    def __init__(
        self,
        factory: EnvFactory,
        lender: Player | None = None,
        disturbed: Player | None = None,
    ) -> None:
        self.factory = factory
        self._config = factory.config
        self._explorer = EpsilonGreedy(self._config.eval_epsilon, self._config.eval_noise)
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
        if cut is None or self._config.eval_max_steps or self.factory.is_atari:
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
        episodes = player.play(agent, self._explorer, rng=player.rng)
        if player.is_atari and not 0 < self._config.eval_max_steps < self._longest_game():
            return [
                episode._replace(was_cut=False) for episode in episodes
            ]  # The game's own limit.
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
            self._new_games(agent, count) if self.factory.is_atari else self._new(agent, rng, count)
        )

    @contextmanager
    def _new(self, agent: DQN, rng: np.random.Generator, count: int) -> Iterator[Any]:
        with closing(self._copies(count)) as copies:
            depth = stack_that_fits(copies, agent, self._config.env)
            self._prepare(copies.unwrapped, agent)
            config = dataclasses.replace(self._config, frame_stack=depth)
            seeds = first_seeds(rng, copies.num_envs)
            yield capture_copies(copies, config, ReplayMemory(1), seeds)

    def _copies(self, count: int) -> Any:
        count = 1 if self._are_copies_separate is False else count
        try:
            copies = make_copies(self.factory, count, probe=not self._are_copies_separate)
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
        longest = min(self._config.eval_max_steps or math.inf, self._longest_game())
        config = dataclasses.replace(self._config, max_episode_steps=int(longest))
        with closing(make_atari(config, ReplayMemory(1), count)) as env:
            stack_that_fits(env, agent, config.env)
            yield env

    def _longest_game(self) -> int:
        unlimited = max(LONGEST_GAME, self._config.eval_max_steps)
        return self._config.max_episode_steps or unlimited

    @contextmanager
    def _borrowed(self, agent: DQN, lender: Player) -> Iterator[Any]:
        copies = lender.env.unwrapped
        self._prepare(copies, agent)
        try:
            yield lender.env
        finally:  # Also after a stop, which saves a checkpoint.
            copies.set_attr("cut_at", 0)
            copies.call("call_normalizers", "thaw")

    def _prepare(self, copies: Any, agent: DQN) -> None:
        config = self._config
        if config.eval_max_steps:
            copies.set_attr("cut_at", config.eval_max_steps)
        elif not copies.get_attr("time_limit")[0]:
            longest = max(self._longest_episode, agent.env_setup.get("longest_episode", 0))
            copies.set_attr("cut_at", max(ENDLESS, FAR_BEYOND * longest))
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


def evaluator_for_run(loop: Loop, training: EnvFactory, eval_env: Any) -> Evaluator:
    """Return a run's evaluator. Whatever would keep the run from being scored is found here."""
    config, player = scored_config(loop.config), loop.player
    if config.eval_env:
        factory = EnvFactory(config, eval_env)
    else:
        factory = dataclasses.replace(training, config=config)
    is_unused = not (config.eval_episodes or config.validate_every)
    if is_unused or (factory.is_atari and player.is_atari and not config.eval_env):
        return Evaluator(factory)
    is_alone = config.num_envs == 1 and not (config.async_envs or player.is_atari)
    own = player.env.unwrapped.envs[0] if is_alone else None
    if config.eval_env or config.eval_env_kwargs:
        env_setup.record(loop)
        with Evaluator(factory).player(loop.agent, generator(config, EVALUATION), 1):
            pass
        disturbs = own and not factory.is_atari and is_disturbed(own, factory)
        return Evaluator(factory, disturbed=player if disturbs else None)
    loggers = player.env.unwrapped.get_attr("wrappers_that_log")[0]
    if loggers and not (own and loggers == ["Monitor"]):
        warnings.warn(
            f"The env's {loggers[0]} writes to a file, and evaluation plays this env too, so that "
            "log is no true training curve. metrics.jsonl has one. Otherwise set num_envs=1 and "
            "give an eval_env without that wrapper.",
            stacklevel=1,
        )
    if config.num_envs > 1:
        return Evaluator(factory)
    # A second Monitor would empty the first one's file.
    must_borrow = config.eval_envs == 1 or (own and (loggers or is_disturbed(own, factory)))
    return Evaluator(factory, player if must_borrow else None)


@contextmanager
def _restored(player: Player | None) -> Iterator[None]:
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


def evaluate(
    agent: DQN,
    env: str | EnvFunction | gym.Env,
    episodes: int = 10,
    seed: int = 0,
    *,
    epsilon: float = 0.0,
    **settings: Any,
) -> list[float]:
    """Play fresh episodes, and return the env's own return for each. The agent does not change.

    The env is stacked, wrapped and normalised as the agent's was in training.

    Args:
        agent: A `DQN`, such as `result.agent` or `DQN.load(folder)`.
        env: An id, a function that makes one env, or an env, which is left open.
        episodes: How many to play.
        seed: Decides the episodes. With a run's own settings, they are its final evaluation's.
        epsilon: The chance of a random action.
        **settings: Any setting of the env or the score, such as `env_kwargs` or `eval_max_steps`.

    Examples:
        >>> env = gym.make("CartPole-v1")
        >>> untrained = DQN(env.observation_space, env.action_space, seed=0)
        >>> len(evaluate(untrained, env, episodes=3))
        3
    """
    if not isinstance(agent, DQN):
        raise TypeError(
            f"evaluate needs a DQN, such as result.agent or DQN.load(folder), not {agent!r:.80}"
        )
    if settings.get("log_info"):
        raise ConfigError("evaluate gives only the returns. Use `relive eval --log-info`.")
    evaluator = evaluator_for(agent, env, settings | {"seed": seed, "eval_epsilon": epsilon})
    config = evaluator.factory.config
    played = evaluator.score(
        agent, generator(config, EVALUATION), checks.count("episodes", episodes)
    )
    warn_of_cuts(played)
    return [episode.total_reward for episode in played]


def evaluator_for(agent: DQN, env: Any, settings: dict[str, Any]) -> Evaluator:
    """One for an agent that comes without its run's config."""
    given = None if isinstance(env, str) else env
    if given is not None and not callable(given):
        require_one_env(given, "evaluate was given")
    if isinstance(given, gym.Env):
        settings = settings | {"eval_envs": 1, "async_envs": False}
    named = settings | {"env": env if given is None else NAMELESS}
    config = Config(**env_setup.settings_of(agent) | anchored(checked_settings(named), Path()))
    if "wrappers" in settings:
        return Evaluator(EnvFactory(config, given))
    return Evaluator(env_setup.factory_for(agent, config, given))


def stack_that_fits(env: Any, agent: Any, name: str) -> int:
    """How many of a vector env's observations make one of the agent's. 1 means no stack."""
    if _outline(env.single_action_space) != _outline(agent.action_space):
        raise RunError(
            f"{name} has the actions {short(env.single_action_space)}, but the agent has "
            f"{short(agent.action_space)}. Score it on an env with the same actions."
        )
    space = env.single_observation_space
    wanted = _outline(agent.observation_space)
    if _outline(space) == wanted:
        return 1
    first_shape = leaves(wanted)[0][0]
    if (
        first_shape
        and first_shape[0] > 1
        and _outline(batch_space(space, first_shape[0])) == wanted
    ):
        return first_shape[0]
    raise RunError(
        f"{name} has the observations {short(space)}, but the agent was built for "
        f"{short(agent.observation_space)}. Wrap the env as in training."
    )


def _outline(space: Space) -> Nest:
    """All of a space that a network depends on. The bounds of a Box may differ."""

    def describe(part: Any, name: str) -> list[Any]:
        is_discrete = isinstance(part, spaces.Discrete | spaces.MultiDiscrete)
        return [part.shape, [bound.tolist() for bound in bounds(part)] if is_discrete else None]

    return map_space(describe, space, "obs")


LONGEST_SIDE = 400  # Pixels.
SHORTEST_SIDE = 200
MOST_FRAMES = 3_000
EXTRA = "pip install 'relive-rl[video]'"
HOW_TO_DRAW = "Let it take render_mode='rgb_array', and return an array from render()."


def record_video(agent: DQN, factory: EnvFactory, path: Path) -> float:
    """Returns the episode's return. Of a long episode, the file shows the start."""
    if path.suffix not in (".gif", ".mp4"):
        raise RunError(f"a video is saved as .gif or .mp4, not as {path.name}")
    config = dataclasses.replace(factory.config, async_envs=False)
    evaluator = Evaluator(dataclasses.replace(factory, config=config, render=True))
    frames: list[Image.Image] = []
    episodes: list[Any] = []
    with evaluator.player(agent, generator(config, EVALUATION), 1) as player:
        while not episodes:
            if len(frames) < MOST_FRAMES:
                frames.append(_picture(player))
            episodes = evaluator.step(agent, player)
        rate = 30 if player.is_atari else player.env.metadata.get("render_fps") or 10
    with replacing(path) as file:
        if path.suffix == ".gif":
            duration = max(20, 1000 // rate)  # Browsers slow down anything faster.
            frames[0].save(
                file, "GIF", save_all=True, append_images=frames[1:], duration=duration, loop=0
            )
        else:
            file.write(_mp4(map(np.asarray, frames), rate))
    return episodes[0].total_reward


def _picture(player: Any) -> Image.Image:
    """The emulator cannot render, so for Atari it is the newest frame that the agent saw."""
    try:
        pixels = player.obs[0, -1] if player.is_atari else player.env.render()[0]
    except NotImplementedError:
        pixels = None
    except Exception as error:
        raise RunError(
            f"the env's render raised {describe(error)}. {HOW_TO_DRAW} Gymnasium's own envs "
            f"need: {EXTRA}"
        ) from error
    if not isinstance(pixels, np.ndarray):
        raise RunError(f"the env draws no picture, so there can be no video. {HOW_TO_DRAW}")
    image = Image.fromarray(pixels if pixels.dtype == np.uint8 else (pixels * 255).astype(np.uint8))
    side = max(image.size)
    scale = LONGEST_SIDE / side if side > LONGEST_SIDE else -(-SHORTEST_SIDE // side)
    width, height = [
        max(2, round(length * scale / 2) * 2) for length in image.size
    ]  # Even, for MP4.
    return image.resize((width, height), Image.Resampling.BOX)


def _mp4(frames: Iterator[np.ndarray], rate: float) -> bytes:
    try:
        import imageio.v2 as imageio
    except ModuleNotFoundError:
        raise RunError(f"an MP4 needs a package: {EXTRA}. A GIF does not.") from None
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "episode.mp4")
        imageio.mimsave(path, list(frames), fps=rate, macro_block_size=1)
        return path.read_bytes()
