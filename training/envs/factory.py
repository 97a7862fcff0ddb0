"""Making an env: one copy with its wrappers, or a captured vector of them."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import Any

import gymnasium as gym
from gymnasium.vector import AutoresetMode, VectorEnv

from ...agents.actions import Actions
from ...configs import Config
from ...memory import ReplayMemory
from ...memory.hindsight import INFO
from ...wrappers import atari, capture
from ...wrappers.atari_pipeline import for_learning
from ...wrappers.capturing import is_a_game
from ...wrappers.spaces import ARRAY_SPACES
from .. import user_code
from ..errors import EnvError, RunError, describe
from . import finding, sharing, vector
from .adapter import OLD_API, Adapter
from .finding import find_maker, registered
from .layers import layers_of
from .values import Watched
from .vector import InProcess, Workers

EnvFunction = Callable[..., gym.Env]


@dataclasses.dataclass(frozen=True)
class EnvFactory:
    """How to make an env.

    Attributes:
        config: Its name, keyword arguments, wrappers and time limit.
        given: A function or an env from Python, which stands in for the name.
        render: Whether it should draw itself.
        is_users_choice: Whether the user named it for evaluation, so that its loggers may run.
        is_scored: Whether a game's other seats are played at random, and not by the agent.
        wants_wrapper: Takes the name of each wrapper and the layers that the env came with, and
            says whether to apply it. By default, all are applied.
        kinds: What the first copy of a game has shown, so that no other needs to be probed.
    """

    config: Config
    given: EnvFunction | gym.Env | None = None
    render: bool = False
    is_users_choice: bool = False
    is_scored: bool = False
    wants_wrapper: Callable[[str, list[Any]], bool] | None = None
    kinds: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False)

    @property
    def is_atari(self) -> bool:
        """Whether the Atari pipeline makes it."""
        return self.given is None and finding.is_atari(self.config.env)

    def make(self) -> Adapter:
        """Return one copy."""
        if finding.is_worker():
            vector.ignore_signals()
        env = self._unwrapped()
        if is_a_game(env):
            from .games import Turns  # It needs PettingZoo.

            config = self.config
            env = Turns(env, config.mask_key, config.sides, self.kinds.get(config.sides))
            self.kinds[config.sides] = env.kind
            env.opponent = env.random_move if self.is_scored and not env.is_team else None
            if config.wrappers or config.frame_stack > 1 or config.async_envs:
                raise EnvError(
                    "wrappers, frame_stack and async_envs are for Gymnasium envs. Wrap a game in "
                    "the function that makes it, as with SuperSuit."
                )
        present = layers_of(env)
        for entry in self.config.wrappers:
            if not self.wants_wrapper or self.wants_wrapper(user_code.name_in(entry), present):
                env = user_code.make(entry, "wrapper", env)
        if self.config.env.startswith("MinAtar/"):
            env = _ForgetLastAction(env)
        _require_spaces(env)
        env = _without_text(env)
        if self.config.max_episode_steps:
            env = gym.wrappers.TimeLimit(env, self.config.max_episode_steps)
        return Adapter(env, self.config.mask_key, closes_env=not is_an_env(self.given))

    def _unwrapped(self) -> Any:
        config = self.config
        if is_an_env(self.given):
            if config.env_kwargs:
                raise RunError(
                    "an env object takes no env_kwargs. Give its class or its id instead."
                )
            return self.given
        maker: Any = self.given or finding.find_maker(
            config.env, config.max_episode_steps, self.render
        )
        try:
            with warnings.catch_warnings():
                # MinAtar's v0 is another action set, and the one with published scores.
                warnings.filterwarnings("ignore", ".*MinAtar.* is out of date")
                env = maker(**config.env_kwargs)
        except RunError:
            raise
        except (Exception, SystemExit) as error:
            raise EnvError(f"cannot make the env {config.env}: {describe(error)}") from error
        require_one_env(env, f"{config.env} returned")
        return env


def is_an_env(env: Any) -> bool:
    """Return whether it is an env or a game, and not a function that makes one."""
    return isinstance(env, gym.Env) or is_a_game(env)


def require_one_env(env: Any, start: str) -> None:
    """Refuse anything but a Gymnasium Env, with advice that suits what it is."""
    if is_an_env(env):
        return
    if hasattr(env, "num_envs"):
        advice = "Give one env, or a function that makes one, and set num_envs"
    elif any(kind.__module__.startswith("gym.") for kind in type(env).__mro__):
        advice = OLD_API
    else:
        advice = "An env must subclass gymnasium.Env"
    raise EnvError(f"{start} {env!r:.80}, which is not one Gymnasium Env. {advice}.")


def _require_spaces(env: gym.Env) -> None:
    for name in ("observation_space", "action_space"):
        if not isinstance(getattr(env, name, None), gym.Space):
            raise EnvError(f"the env has no {name}. Set it to one of gymnasium.spaces in __init__.")
    Actions(env.action_space)


def _without_text(env: gym.Env) -> gym.Env:
    """Leave out the parts of a Dict that are not numbers, such as MiniGrid's mission."""
    space = env.observation_space
    if not isinstance(space, gym.spaces.Dict):
        return env
    usable = (*ARRAY_SPACES, gym.spaces.Dict, gym.spaces.Tuple)
    kept = [key for key, part in space.items() if isinstance(part, usable)]
    if len(kept) in (0, len(space)):
        return env
    left_out = [key for key in space if key not in kept]
    warnings.warn(f"The agent will not see {left_out}, which are not arrays.", stacklevel=1)
    return gym.wrappers.FilterObservation(env, kept)


class _ForgetLastAction(gym.Wrapper):
    """MinAtar's sticky action outlives a seeded reset, which would make a resume inexact."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self.unwrapped.game.last_action = 0  # type: ignore[attr-defined]
        return self.env.reset(seed=seed, options=options)


ATARI_SETTINGS = (
    "sticky_actions", "frame_skip", "frame_stack", "noop_max", "fire_on_reset",
    "life_loss_terminal", "clip_rewards",
)  # fmt: skip
LONGEST_GAME = 27_000  # Steps: half an hour of play.


def make_captured(
    factory: EnvFactory,
    memory: ReplayMemory,
    seeds: list[int],
    prepare: Callable[[Any], None] = lambda copies: None,
) -> Any:
    """Make a copy of the env for each of `seeds`, which are those of their first episodes."""
    if factory.is_atari:
        return make_atari(factory.config, memory, len(seeds))
    copies = make_copies(factory, len(seeds))
    try:
        prepare(copies.unwrapped)
        return capture_copies(copies, factory.config, memory, seeds)
    except BaseException:
        copies.close()
        raise


def make_copies(factory: EnvFactory, count: int, probe: bool = True) -> VectorEnv:
    """Make a vector env without autoreset, since the player gives each episode its seed.

    Raises `SharedEnv` if the copies are one object or, with `probe`, if they disturb each other.
    """
    if factory.config.async_envs:
        if factory.given is None:  # A worker that cannot find the env would only die.
            find_maker(factory.config.env, 0)
        mode = AutoresetMode.DISABLED
        # The id may have been registered in a notebook, which no worker runs.
        make = functools.partial(_make_registered, factory, registered(factory.config.env))
        workers = Workers([make] * count, context="spawn", autoreset_mode=mode)
        return Watched(workers)
    with ExitStack() as made:
        envs = [made.enter_context(factory.make())]
        if count > 1:
            envs.append(made.enter_context(another_copy(factory, envs[0])))
        envs += [made.enter_context(factory.make()) for _ in range(count - 2)]
        if probe and count > 1 and not _are_separate(factory, envs):
            for env in envs:
                env.closes_env = False
            raise sharing.SharedEnv
        copies = Watched(InProcess(envs))
        made.pop_all()
    return copies


def _make_registered(factory: EnvFactory, spec: Any) -> Adapter:
    if spec:
        gym.registry.setdefault(spec.id, spec)
    return factory.make()


def another_copy(factory: EnvFactory, first: Adapter) -> Adapter:
    """Make a second copy, or raise `SharedEnv` if it is the first again."""
    try:
        return factory.make()
    except sharing.SharedEnv:
        first.closes_env = False  # It is the caller's own object, which may be used again.
        raise
    except EnvError as error:
        raise EnvError(
            f"{error}\nThat was its second copy. If there can be only one, set num_envs=1 and "
            "eval_envs=1."
        ) from error.__cause__


def is_disturbed(first: Adapter, factory: EnvFactory) -> bool:
    """Return whether playing an env of the factory changes what `first` shows."""
    try:
        second = another_copy(factory, first)
    except sharing.SharedEnv:
        return True
    with second:
        if sharing.disturb_each_other(first, second, factory.config.mask_key):
            first.closes_env = second.closes_env = False  # Their simulator is not ours to close.
            return True
    return False


def _are_separate(factory: EnvFactory, envs: list[Adapter]) -> bool:
    """Probe two spare copies, so that those in use stay as they are, or else two of those."""
    with suppress(EnvError), closing(factory.make()) as first:
        return not is_disturbed(first, factory)
    return not sharing.disturb_each_other(envs[0], envs[1], factory.config.mask_key)


def capture_copies(copies: VectorEnv, config: Config, memory: ReplayMemory, seeds: Any) -> Any:
    """Wrap the copies, so that their steps and any action masks are remembered."""
    if (game := game_in(copies)) and game.sides != "negamax":
        from .games import PlayersCapture

        return PlayersCapture(copies, memory, config.clip_rewards)
    has_masks = bool(config.mask_key) and config.mask_key in copies.reset(seed=seeds)[1]
    stores_masks = has_masks and _can_hold_masks(memory, config.mask_key)
    # A hook also makes the wrapper keep each `info`, in which the player finds the masks.
    hook = functools.partial(
        for_learning, clip_rewards=config.clip_rewards, life_loss_terminal=False
    )
    return capture(
        copies,
        memory,
        frame_stack=config.frame_stack if config.frame_stack > 1 else None,
        hook=hook if config.clip_rewards or has_masks != stores_masks else None,
        state_keys=[config.mask_key] if stores_masks else [],
        info_keys=[INFO] if copies.unwrapped.get_attr("info_layout")[0] else [],  # type: ignore[attr-defined]
    )


def game_in(copies: Any) -> Any:
    """Return the first copy's `Turns`, if a vector env's copies are games."""
    first = [env.unwrapped for env in getattr(copies.unwrapped, "envs", ())[:1]]
    return next((env for env in first if is_a_game(getattr(env, "game", None))), None)


def _can_hold_masks(memory: ReplayMemory, mask_key: str) -> bool:
    if not len(memory) or mask_key in memory.transitions(0, 1).next_extras:
        return True
    warnings.warn(
        "This run began without its env's action masks, so its memory has none. From here on it "
        "takes only legal actions, but its targets still count illegal ones. A new run would not.",
        stacklevel=1,
    )
    return False


def make_atari(config: Config, memory: ReplayMemory | None, count: int) -> Any:
    """Return the standard Atari pipeline, with the config's settings."""
    if config.env_kwargs or config.wrappers:
        raise RunError(
            "the Atari pipeline takes no env_kwargs or wrappers. Use its own settings, such as "
            "sticky_actions, or make the env in a function and give that as the env."
        )
    return atari(
        config.env,
        memory,
        num_envs=count,
        max_episode_steps=config.max_episode_steps or LONGEST_GAME,
        threads=min(config.threads, count),
        **{name: getattr(config, name) for name in ATARI_SETTINGS},
    )
