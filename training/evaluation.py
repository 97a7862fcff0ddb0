"""Playing fresh episodes with an agent, which changes nothing in it or in its run."""

import copy
import dataclasses
import inspect
import math
import statistics
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space
from torch import nn

from ..agents import DQN, Policy
from ..agents.explorers import EpsilonGreedy
from ..agents.networks.encoders import leaf_spaces
from ..agents.policy import unseated
from ..configs import Config, ConfigError
from ..configs.files import anchored, checked_settings
from ..configs.privacy import NAMELESS
from ..memory import ReplayMemory, checks
from ..memory.nest import Nest, leaves, map_leaves, take
from ..wrappers.spaces import bounds, map_space
from . import env_setup
from .envs.factory import (
    LONGEST_GAME,
    EnvFactory,
    EnvFunction,
    capture_copies,
    is_an_env,
    is_disturbed,
    make_atari,
    make_copies,
    require_one_env,
)
from .envs.layers import RECORDERS
from .envs.player import Episode, Player, first_seeds
from .envs.separate_games import SeparateGames
from .envs.sharing import SharedEnv
from .envs.values import short
from .errors import RunError
from .files import as_metric
from .loop import Loop
from .schedules import EVALUATION, generator

# In an env with no time limit, evaluation cuts an episode at the larger of these.
ENDLESS = 10_000  # Steps.
SEATS = 12  # A multiple of the usual numbers of players.
FEWEST_TO_PROBE = 10  # Episodes, for which it pays to find out whether they would all be alike.
# Equal episodes of so many steps in all are needed, as a simulator's own generator cannot be seen.
STEPS_TO_PROBE = 10_000
Actor = DQN | Callable[..., Any]
FAR_BEYOND = 10  # Times the longest episode that has been seen to end.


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
        self.factory = dataclasses.replace(factory, is_scored=True)
        self.config = factory.config
        self._explorer = EpsilonGreedy(self.config.eval_epsilon, self.config.eval_noise)
        self._lender = lender
        self._disturbed = disturbed
        self._longest_episode = 0  # As `score` has found it.
        self._resets_at_random = False
        self.is_fixed = False  # Whether the last episodes that were asked for were all one.
        self._are_copies_separate: bool | None = None
        self.while_playing: Callable[[int], None] = lambda finished: None

    def test_seeds(self, episodes: int) -> list[int]:
        """Return the seeds of the test episodes, which only `test_seed` decides."""
        config = dataclasses.replace(self.config, seed=self.config.test_seed)
        seeds = first_seeds(generator(config, EVALUATION), episodes)
        # A seed's remainder picks the agent's seat in a game, and each seat is to come as often.
        return [seed - seed % SEATS + number % SEATS for number, seed in enumerate(seeds)]

    def score(self, actor: Actor, seeds: Sequence[int]) -> list[Episode]:
        """Play an episode for each seed. If a cut one turns out to end later, cut later."""
        rng = np.random.default_rng(seeds)
        played = self.play(actor, copy.deepcopy(rng), len(seeds), seeds=seeds)
        cut = next((episode for episode in played if episode.was_cut), None)
        if cut is None or self.config.eval_max_steps or self.factory.is_atari:
            return played
        self._longest_episode = cut.length
        if self._play(actor, copy.deepcopy(rng), 1, math.inf, [cut.seed])[0].was_cut:
            return played
        return self.play(actor, rng, len(seeds), seeds=seeds)

    def play(
        self,
        actor: Actor,
        rng: np.random.Generator,
        episodes: float,
        steps: float = math.inf,
        seeds: Sequence[int] = (),
    ) -> list[Episode]:
        """Play `episodes` episodes, or those that start within `steps` steps."""
        is_worth_it = FEWEST_TO_PROBE <= episodes < math.inf
        only = self._only_episode(actor, int(episodes)) if is_worth_it else None
        self.is_fixed = only is not None
        if only:
            return [only._replace(seed=seed) for seed in seeds or range(int(episodes))]
        return self._play(actor, rng, episodes, steps, seeds) if episodes else []

    def _play(
        self, actor: Actor, rng: np.random.Generator, episodes: float, steps: float, seeds: Any
    ) -> list[Episode]:
        """Play each episode that starts to its end. The first to finish would be the shortest."""
        played: dict[int, Episode] = {}
        # A function may keep a state of its own, so it plays one episode at a time.
        count = int(min(self.config.eval_envs, episodes)) if isinstance(actor, DQN) else 1
        with self.player(actor, rng, count, seeds) as player:
            policy = self.policy_of(actor, player)
            numbers = {env: env for env in range(player.count)}  # Of the episode that each plays.
            started = player.count
            while numbers:
                self.while_playing(len(played))
                for episode in self.step(policy, player):
                    if episode.env in numbers:
                        played[numbers.pop(episode.env)] = episode
                        if started < episodes and player.clock * player.count < steps:
                            numbers[episode.env] = started
                            started += 1
                        elif isinstance(player.env, SeparateGames):
                            player.env.is_playing[episode.env] = False
        return [played[number] for number in sorted(played)]

    def _only_episode(self, actor: Actor, most: int) -> Episode | None:
        """Return the episode that every seed gives, if the env replays one fixed series."""
        config = self.config
        is_random = config.eval_epsilon or config.eval_noise or not isinstance(actor, DQN)
        is_random = is_random or (isinstance(actor, DQN) and "players" in actor.env_setup)
        if is_random or self._resets_at_random or self.factory.is_atari:
            return None
        outcomes, count, checksum = set(), 0, 0
        with self.player(actor, np.random.default_rng(0), 1) as player:
            policy, copies = self.policy_of(actor, player), player.env.unwrapped
            copies.set_attr("watches_draws", True)
            player.start()
            self._resets_at_random = copies.call("may_be_random")[0]
            while True:
                self.while_playing(0)
                for leaf in leaves(player.obs):
                    checksum = zlib.crc32(leaf.tobytes(), checksum)
                ended = self.step(policy, player)
                is_time_to_look = ended or player.clock % 100 == 1
                if is_time_to_look and copies.call("may_be_random")[0]:
                    return None
                for episode in ended:
                    outcomes.add((checksum, *episode[:2]))
                    count, checksum = count + 1, 0
                    if len(outcomes) > 1:
                        return None
                    if count == most or (count > 1 and count * episode.length >= STEPS_TO_PROBE):
                        return episode

    def policy_of(self, actor: Actor, player: Player) -> Any:
        """Return what plays for an agent or a function."""
        if isinstance(actor, DQN):
            return Policy(actor)
        is_stacked = self._lender and self.config.frame_stack > 1
        space = player.env.single_action_space
        return FunctionPolicy(actor, space, self.config.mask_key, is_stacked, bool(player.game))

    def step(self, policy: Any, player: Player) -> list[Episode]:
        """Take one step in every copy, with the settings of evaluation."""
        episodes = player.step(policy.act(player.obs, player.mask, self._explorer, player.rng))
        if episodes:
            policy.reset(np.bincount([episode.env for episode in episodes], None, player.count) > 0)
        if player.is_atari and not 0 < self.config.eval_max_steps < self._longest_game():
            return [
                episode._replace(was_cut=False) for episode in episodes
            ]  # It is the game's limit.
        return episodes

    @contextmanager
    def player(
        self, actor: Actor, rng: np.random.Generator, count: int, seeds: Sequence[int] = ()
    ) -> Iterator[Player]:
        """Yield a player of up to `count` copies, each at the start of an episode."""
        agent = actor if isinstance(actor, DQN) else None
        firsts = list(seeds[:count]) or first_seeds(rng, count)
        with _restored(self._lender or self._disturbed), self._env(agent, firsts) as env:
            env.recording = False
            player = Player(env, rng, self.config.mask_key, seeds)
            player.start()
            has_masks = agent and agent.env_setup.get("has_masks") and self.config.mask_key
            if has_masks and player.mask is None:
                raise RunError(
                    "the agent was trained with action masks, and this env gives none, so it would "
                    "take illegal actions. Wrap the env as in training. If all its actions are "
                    "legal, give a mask of ones."
                )
            yield player

    def _env(self, agent: DQN | None, seeds: list[int]) -> AbstractContextManager:
        if self._lender:
            return self._borrowed(agent, self._lender)
        return (
            self._new_games(agent, len(seeds)) if self.factory.is_atari else self._new(agent, seeds)
        )

    @contextmanager
    def _new(self, agent: DQN | None, seeds: list[int]) -> Iterator[Any]:
        with closing(self._copies(len(seeds))) as copies:
            if agent:
                require_same_spaces(copies, agent, self.config.env)
            self._prepare(copies.unwrapped, agent)
            config = dataclasses.replace(self.config, frame_stack=1)  # The policy stacks.
            yield capture_copies(copies, config, ReplayMemory(1), seeds[: copies.num_envs])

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
    def _new_games(self, agent: DQN | None, count: int) -> Iterator[Any]:
        longest = min(self.config.eval_max_steps or math.inf, self._longest_game())
        config = dataclasses.replace(self.config, max_episode_steps=int(longest))
        games = [make_atari(config, None, 1) for _ in range(count)]
        with closing(SeparateGames(games, config.threads or count)) as env:
            if agent:
                require_same_spaces(env, agent, config.env)
            yield env

    def _longest_game(self) -> int:
        unlimited = max(LONGEST_GAME, self.config.eval_max_steps)
        return self.config.max_episode_steps or unlimited

    @contextmanager
    def _borrowed(self, agent: DQN | None, lender: Player) -> Iterator[Any]:
        copies = lender.env.unwrapped
        self._prepare(copies, agent)
        try:
            yield lender.env
        finally:  # Also after a stop, which saves a checkpoint.
            copies.set_attr("cut_at", 0)
            copies.call("call_normalizers", "thaw")

    def _prepare(self, copies: Any, agent: DQN | None) -> None:
        config, setup = self.config, agent.env_setup if agent else {}
        if config.eval_max_steps:
            copies.set_attr("cut_at", config.eval_max_steps)
        elif not copies.get_attr("time_limit")[0]:
            longest = max(self._longest_episode, setup.get("longest_episode", 0))
            copies.set_attr("cut_at", max(ENDLESS, FAR_BEYOND * longest))
        if not (self.factory.is_users_choice or self._lender):
            copies.set_attr("muted", frozenset({"Monitor"}))
        if agent is None:
            copies.call("call_normalizers", "pass_through")
        elif "statistics" in setup:
            copies.call("call_normalizers", "freeze", setup["statistics"])
        elif any(t["of"] == "obs_rms" for t in copies.call("call_normalizers", "statistics")[0]):
            warnings.warn(
                "This agent has no statistics for NormalizeObservation, so the env's own are used. "
                "If they are new, the score will be too low.",
                stacklevel=1,
            )


class FunctionPolicy:
    """Lets a user's function of the observation, and perhaps of the info, play one env."""

    def __init__(
        self,
        function: Callable[..., Any],
        action_space: Space,
        mask_key: str,
        is_stacked: Any = False,
        is_a_game: bool = False,
    ) -> None:
        self._action_space = action_space
        self._is_a_game = is_a_game
        self._function = function
        self._mask_key = mask_key
        self._is_stacked = is_stacked
        try:
            inspect.signature(function).bind(None)
            self._takes_info = "info" in inspect.signature(function).parameters
        except (TypeError, ValueError) as error:  # A ValueError is a built-in with no signature.
            self._takes_info = isinstance(error, TypeError)
        self.reset()

    def reset(self, ended: np.ndarray | None = None) -> None:
        """Tell a function that has a `reset` that an episode starts."""
        getattr(self._function, "reset", lambda: None)()

    def act(self, obs: Nest, mask: Any, *_: Any) -> Nest:
        """Return its action, as a batch of one."""
        own = take(obs, np.s_[0, -1] if self._is_stacked else 0)
        action = self.decide(own, None if mask is None else take(mask, 0))
        try:
            parts = leaf_spaces(self._action_space)
            return map_leaves(lambda part, leaf: np.reshape(leaf, (1, *part.shape)), parts, action)
        except (LookupError, TypeError, ValueError):
            space = short(self._action_space)
            raise RunError(
                f"a function gave {action!r:.80}, which is no action of {space}"
            ) from None

    def decide(self, obs: Nest, mask: Any) -> Any:
        """Return its action for one observation."""
        own = map_leaves(copy.copy, unseated(obs) if self._is_a_game else obs)
        info = {} if mask is None else {self._mask_key: mask}
        return self._function(own, info) if self._takes_info else self._function(own)


def evaluators_for_run(
    loop: Loop, training: EnvFactory, eval_env: Any, test_env: Any
) -> tuple[Evaluator, Evaluator]:
    """Return the evaluators that validate and that test. Each is tried before any training."""
    config = loop.config
    factory = dataclasses.replace(training, config=config.for_validation())
    if config.eval_env:
        factory = EnvFactory(factory.config, eval_env, is_users_choice=True)
    validator = _evaluator(loop, factory, bool(config.eval_env or config.eval_env_kwargs))
    if not (config.test_env or config.test_env_kwargs):
        return validator, validator
    factory = dataclasses.replace(factory, config=config.for_test())
    if config.test_env:
        factory = EnvFactory(factory.config, test_env, is_users_choice=True)
    # The test env is made now, so that a wrong name costs no training, but it is not played.
    if not factory.is_atari:
        with closing(make_copies(factory, 1)) as copies:
            require_same_spaces(copies, loop.agent, factory.config.env)
    return validator, Evaluator(factory)


def _evaluator(loop: Loop, factory: EnvFactory, is_other_env: bool) -> Evaluator:
    config, player = factory.config, loop.player
    is_unused = not (config.has_an_env and (config.eval_episodes or config.validate_every))
    if is_unused or (factory.is_atari and player.is_atari and not is_other_env):
        return Evaluator(factory)
    if player.game:
        return Evaluator(factory)
    is_alone = config.num_envs == 1 and not (config.async_envs or player.is_atari)
    own = player.env.unwrapped.envs[0] if is_alone else None
    if is_other_env:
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
        player.load_state_dict(state, is_same_env=True)
        player.env.unwrapped.set_attr("muted", frozenset())


def count_cuts(episodes: list[Episode]) -> int:
    """Return how many of them evaluation cut short."""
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
    """Return each key's mean over the episodes whose last `info` has a number there."""
    means = {}
    for key in keys:
        values = [info_value(episode, key) for episode in episodes]
        found = [value for value in values if isinstance(value, int | float)]
        means[key] = statistics.fmean(found) if found else None
    return means


def info_value(episode: Episode, key: str) -> bool | int | float | str | None:
    """Return an entry of the episode's last `info`, as a line of metrics holds it."""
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
    agent: DQN | Policy | Callable[..., Any],
    env: str | EnvFunction | gym.Env,
    episodes: int | None = None,
    seed: int = 0,
    *,
    epsilon: float = 0.0,
    episode_seeds: Sequence[int] | None = None,
    **settings: Any,
) -> list[float]:
    """Play fresh episodes, and return the env's own return for each. The agent does not change.

    The env is stacked, wrapped and normalised as the agent's was in training.

    Args:
        agent: A `DQN`, a `Policy`, or any function from an observation to an action.
        env: An id, a function that makes one env, or an env, which is left open.
        episodes: How many to play. By default 10, or one for each of `episode_seeds`.
        seed: Chooses the episodes, as a run's `test_seed` does.
        epsilon: The chance that an agent takes a random action.
        episode_seeds: The seed of each episode's reset, in place of `seed`.
        **settings: Any setting of the env or the score, such as `env_kwargs` or `eval_max_steps`.

    Examples:
        >>> env = gym.make("CartPole-v1")
        >>> untrained = DQN(env.observation_space, env.action_space, seed=0)
        >>> len(evaluate(untrained, env, episodes=3))
        3
    """
    trained = agent.agent if isinstance(agent, Policy) else agent
    actor = trained if type(agent) is Policy else agent  # A subclass may act in its own way.
    if not (isinstance(actor, DQN) or (callable(actor) and not isinstance(actor, nn.Module))):
        raise TypeError(
            "evaluate needs a DQN, a Policy or a function of the observation, such as result.agent "
            f"or DQN.load(folder), not {agent!r:.80}"
        )
    if settings.get("log_info"):
        raise ConfigError("evaluate gives only the returns. Use `relive eval --log-info`.")
    if epsilon and not isinstance(actor, DQN):
        raise ConfigError("epsilon is for an agent. Let a function draw its own random actions.")
    evaluator = evaluator_for(trained, env, {"test_seed": seed, "eval_epsilon": epsilon} | settings)
    if episode_seeds is None:
        seeds = evaluator.test_seeds(checks.count("episodes", 10 if episodes is None else episodes))
    else:
        seeds = [checks.count("each of episode_seeds", seed, 0) for seed in episode_seeds]
        if episodes not in (None, len(seeds)) or not seeds:
            raise ValueError(f"episode_seeds has {len(seeds)} seeds. Give one for each episode.")
    played = evaluator.score(actor, seeds)
    warn_of_cuts(played)
    return [episode.total_reward for episode in played]


def evaluator_for(agent: Actor, env: Any, settings: dict[str, Any]) -> Evaluator:
    """Return an evaluator for an agent that comes without its run's config."""
    given = None if isinstance(env, str) else env
    if given is not None and not callable(given):
        require_one_env(given, "evaluate was given")
    if is_an_env(given):
        settings = settings | {"eval_envs": 1, "async_envs": False}
    named = settings | {"env": env if given is None else NAMELESS}
    own = anchored(checked_settings(named), Path())
    if not isinstance(agent, DQN):
        own.setdefault("frame_stack", 4)  # Only an Atari game uses it.
        return Evaluator(EnvFactory(Config(**own), given))
    if "env_kwargs" not in settings and not isinstance(given, gym.Env):
        own["env_kwargs"] = env_setup.env_kwargs_for(agent, env)
    config = Config(**env_setup.settings_of(agent) | own)
    if "wrappers" in settings:
        return Evaluator(EnvFactory(config, given))
    return Evaluator(env_setup.factory_for(agent, config, given))


def require_same_spaces(env: Any, agent: DQN, name: str) -> None:
    """Refuse a vector env unless its actions, and its observations or a stack, are the agent's."""
    if _outline(env.single_action_space, True) != _outline(agent.action_space, True):
        raise RunError(
            f"{name} has the actions {short(env.single_action_space)}, but the agent has "
            f"{short(agent.action_space)}. Score it on an env with the same actions."
        )
    space = env.single_observation_space
    wanted = _outline(agent.observation_space)
    depth = (*leaves(wanted)[0][0], 1)[0]
    if wanted in (_outline(space), _outline(batch_space(space, depth))):
        return
    raise RunError(
        f"{name} has the observations {short(space)}, but the agent was built for "
        f"{short(agent.observation_space)}. Wrap the env as in training."
    )


def _outline(space: Space, with_bounds: bool = False) -> Nest:
    """Return all of a space that a network depends on. An observed Box may have other bounds."""

    def describe(part: Any, name: str) -> list[Any]:
        has_bounds = with_bounds or isinstance(part, spaces.Discrete | spaces.MultiDiscrete)
        return [part.shape, [np.asarray(end).tolist() for end in bounds(part) if has_bounds]]

    return map_space(describe, space, "obs")
