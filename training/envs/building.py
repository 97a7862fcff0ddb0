"""From a recipe to a captured vector env whose every step is real."""

import functools
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import Any

import gymnasium as gym
from gymnasium.vector import AutoresetMode, VectorEnv

from ...configs import Config
from ...memory import ReplayMemory
from ...memory.goals import INFO
from ...wrappers import atari, capture
from ...wrappers.atari_pipeline import for_learning
from ..errors import EnvError, RunError
from . import sharing
from .adapter import Adapter
from .finding import find_maker, registered
from .in_process import InProcess
from .recipe import Recipe
from .watching import Watched
from .workers import Workers

ATARI_SETTINGS = (
    "sticky_actions", "frame_skip", "frame_stack", "noop_max", "fire_on_reset",
    "life_loss_terminal", "clip_rewards",
)  # fmt: skip
LONGEST_GAME = 27_000  # Steps: half an hour of play.


def make_captured(
    recipe: Recipe,
    memory: ReplayMemory,
    seeds: list[int],
    prepare: Callable[[Any], None] = lambda copies: None,
) -> Any:
    """Make a copy of the env for each of `seeds`, which are those of their first episodes."""
    if recipe.is_atari:
        return make_atari(recipe.config, memory, len(seeds))
    copies = make_copies(recipe, len(seeds))
    try:
        prepare(copies.unwrapped)
        return capture_copies(copies, recipe.config, memory, seeds)
    except BaseException:
        copies.close()
        raise


def make_copies(recipe: Recipe, count: int, probe: bool = True) -> VectorEnv:
    """Make a vector env without autoreset, since the player gives each episode its seed.

    Raises `SharedEnv` if the copies are one object or, with `probe`, if they disturb each other.
    """
    if recipe.config.async_envs:
        if recipe.given is None:  # A worker that cannot find the env would only die.
            find_maker(recipe.config.env, 0)
        mode = AutoresetMode.DISABLED
        # The id may have been registered in a notebook, which no worker runs.
        make = functools.partial(_make_registered, recipe, registered(recipe.config.env))
        workers = Workers([make] * count, context="spawn", autoreset_mode=mode)
        return Watched(workers)
    with ExitStack() as made:
        envs = [made.enter_context(recipe.make())]
        if count > 1:
            envs.append(made.enter_context(another_copy(recipe, envs[0])))
        envs += [made.enter_context(recipe.make()) for _ in range(count - 2)]
        if probe and count > 1 and not _are_separate(recipe, envs):
            for env in envs:
                env.closes_env = False
            raise sharing.SharedEnv
        copies = Watched(InProcess(envs))
        made.pop_all()
    return copies


def _make_registered(recipe: Recipe, spec: Any) -> Adapter:
    if spec:
        gym.registry.setdefault(spec.id, spec)
    return recipe.make()


def another_copy(recipe: Recipe, first: Adapter) -> Adapter:
    """Make a second copy, or raise `SharedEnv` if it is the first again."""
    try:
        return recipe.make()
    except sharing.SharedEnv:
        first.closes_env = False  # It is the caller's own object, which may be used again.
        raise
    except EnvError as error:
        raise EnvError(
            f"{error}\nThat was its second copy. If there can be only one, set num_envs=1 and "
            "eval_envs=1."
        ) from error.__cause__


def is_disturbed(first: Adapter, recipe: Recipe) -> bool:
    """Return whether playing an env of the recipe changes what `first` shows."""
    try:
        second = another_copy(recipe, first)
    except sharing.SharedEnv:
        return True
    with second:
        if sharing.disturb_each_other(first, second, recipe.config.mask_key):
            first.closes_env = second.closes_env = False  # Their simulator is not ours to close.
            return True
    return False


def _are_separate(recipe: Recipe, envs: list[Adapter]) -> bool:
    """Probe two spare copies, so that those in use stay as they are, or else two of those."""
    with suppress(EnvError), closing(recipe.make()) as first:
        return not is_disturbed(first, recipe)
    return not sharing.disturb_each_other(envs[0], envs[1], recipe.config.mask_key)


def capture_copies(copies: VectorEnv, config: Config, memory: ReplayMemory, seeds: Any) -> Any:
    """Wrap the copies, so that their steps and any action masks are remembered."""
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


def _can_hold_masks(memory: ReplayMemory, mask_key: str) -> bool:
    if not len(memory) or mask_key in memory.transitions(0, 1).next_extras:
        return True
    warnings.warn(
        "This run began without its env's action masks, so its memory has none. From here on it "
        "takes only legal actions, but its targets still count illegal ones. A new run would not.",
        stacklevel=1,
    )
    return False


def make_atari(config: Config, memory: ReplayMemory, count: int) -> Any:
    """The standard Atari pipeline, with the config's settings."""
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
