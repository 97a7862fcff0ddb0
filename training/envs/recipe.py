"""Making one copy of an env, with its wrappers."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from ...agents.actions import Actions
from ...configs import Config
from ...wrappers.spaces import ARRAY_SPACES
from .. import importing
from ..errors import EnvError, RunError, describe
from . import finding, workers
from .adapter import OLD_API, Adapter
from .layers import layers_of

Factory = Callable[..., gym.Env]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to make an env.

    Attributes:
        config: Its name, keyword arguments, wrappers and time limit.
        given: A function or an env from Python, which stands in for the name.
        render: Whether it should draw itself.
        wants_wrapper: Takes the name of each wrapper and the layers that the env came with, and
            says whether to apply it. By default, all are applied.
    """

    config: Config
    given: Factory | gym.Env | None = None
    render: bool = False
    wants_wrapper: Callable[[str, list[Any]], bool] | None = None

    @property
    def is_atari(self) -> bool:
        """Whether the Atari pipeline makes it."""
        return self.given is None and finding.is_atari(self.config.env)

    def make(self) -> Adapter:
        """One copy."""
        if finding.is_worker():
            workers.ignore_signals()
        env = self._unwrapped()
        present = layers_of(env)
        for entry in self.config.wrappers:
            if not self.wants_wrapper or self.wants_wrapper(importing.name_in(entry), present):
                env = importing.make(entry, "wrapper", env)
        if self.config.env.startswith("MinAtar/"):
            env = _ForgetLastAction(env)
        _require_spaces(env)
        env = _without_text(env)
        if self.config.max_episode_steps:
            env = gym.wrappers.TimeLimit(env, self.config.max_episode_steps)
        return Adapter(env, self.config.mask_key, closes_env=not isinstance(self.given, gym.Env))

    def _unwrapped(self) -> gym.Env:
        config = self.config
        if isinstance(self.given, gym.Env):
            if config.env_kwargs:
                raise RunError(
                    "an env object takes no env_kwargs. Give its class or its id instead."
                )
            return self.given
        maker = self.given or finding.find_maker(config.env, config.max_episode_steps, self.render)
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


def require_one_env(env: Any, start: str) -> None:
    """Refuse anything but a Gymnasium Env, with advice that suits what it is."""
    if isinstance(env, gym.Env):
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
