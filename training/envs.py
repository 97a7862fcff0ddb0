"""From a config to a vector env whose every step is real."""

import contextlib
import functools
import multiprocessing
import signal
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from ..configs import Config
from ..configs.values import nearest
from ..memory import ReplayMemory
from ..wrappers import atari, capture
from ..wrappers.atari_pipeline import find_rom, for_learning, game_ids, rom_name
from ..wrappers.spaces import ARRAY_SPACES
from . import importing
from .errors import RunError, describe

Factory = Callable[..., gym.Env] | None
ATARI_SETTINGS = (
    "sticky_actions", "frame_skip", "frame_stack", "noop_max", "fire_on_reset",
    "life_loss_terminal", "clip_rewards",
)  # fmt: skip
# Packages that register their ids only once imported, and how to get them.
PACKAGES = {
    "MinAtar/": ("minatar.gym", "relive-rl[minatar]"),
    "MiniGrid-": ("minigrid", "minigrid"),
    "highway-": ("highway_env", "highway-env"),
}


def is_atari(env_id: str) -> bool:
    if env_id.removeprefix("ale_py:").startswith("ALE/"):
        return bool(rom_name(env_id))
    # An id that someone else has registered, such as their own "Pong-v0", is theirs.
    spec = gym.registry.get(env_id)
    return (spec is None or "ale_py" in str(spec.entry_point)) and find_rom(env_id) is not None


def _make_vector(config: Config, factory: Factory, count: int, max_steps: int) -> VectorEnv:
    """Without autoreset: the player gives each episode its seed."""
    makers = [functools.partial(make_env, config, factory, max_steps)] * count
    if config.async_envs:
        return _Workers(makers, context="spawn", autoreset_mode=AutoresetMode.DISABLED)
    return SyncVectorEnv(makers, autoreset_mode=AutoresetMode.DISABLED)


def make_captured(
    config: Config, factory: Factory, memory: ReplayMemory, count: int, max_steps: int, threads: int
) -> Any:
    if factory is None and is_atari(config.env):
        return _atari(config, memory, count, max_steps, threads)
    env = _make_vector(config, factory, count, max_steps)
    try:
        has_mask = config.mask_key and config.mask_key in env.reset(seed=0)[1]
        clip = functools.partial(for_learning, clip_rewards=True, life_loss_terminal=False)
        return capture(
            env,
            memory,
            frame_stack=config.frame_stack if config.frame_stack > 1 else None,
            hook=clip if config.clip_rewards else None,
            state_keys=[config.mask_key] if has_mask else [],
        )
    except BaseException:
        env.close()
        raise


def _atari(config: Config, memory: ReplayMemory, count: int, max_steps: int, threads: int) -> Any:
    if config.env_kwargs or config.wrappers:
        raise RunError(
            "the Atari pipeline takes no env_kwargs or wrappers. Use its own settings, such as "
            "sticky_actions, or make the env in a function and give that as the env."
        )
    return atari(
        config.env,
        memory,
        num_envs=count,
        max_episode_steps=max_steps or 27_000,
        threads=min(threads, count),
        **{name: getattr(config, name) for name in ATARI_SETTINGS},
    )


def make_env(config: Config, factory: Factory, max_steps: int) -> gym.Env:
    """One env with its wrappers."""
    if multiprocessing.current_process().name.startswith("Worker<"):
        # The whole process group gets the signal, but the run still needs its envs to stop well.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
    make = factory or _find_maker(config.env, config.max_episode_steps)
    try:
        with warnings.catch_warnings():
            # MinAtar's v0 is another action set, and the one with published scores.
            warnings.filterwarnings("ignore", ".*MinAtar.* is out of date")
            env = make(**config.env_kwargs)
        if not isinstance(env, gym.Env):
            raise RunError(f"{config.env} must return one Gymnasium Env, not {env!r:.80}")
        for wrapper in config.wrappers:
            arguments = dict(wrapper) if isinstance(wrapper, dict) else {"name": wrapper}
            env = importing.find(arguments.pop("name"), "wrapper")(env, **arguments)
    except RunError:
        raise
    except Exception as error:
        raise RunError(f"cannot make the env {config.env}: {describe(error)}") from error
    if config.env.startswith("MinAtar/"):
        env = _ForgetLastAction(env)
    env = _without_text(env)
    return gym.wrappers.TimeLimit(env, max_steps) if max_steps else env


def _find_maker(name: str, max_steps: int) -> Callable[..., gym.Env]:
    module_name, _, env_id = name.rpartition(":")
    module = importing.import_module(module_name) if module_name else _import_known_package(env_id)
    known = {*gym.registry, *(key.rpartition("-v")[0] for key in gym.registry)}
    could_be_callable = module_name and all(part.isidentifier() for part in env_id.split("."))
    if name == importing.NAMELESS or (
        could_be_callable and (hasattr(module, env_id) or env_id not in known)
    ):
        return importing.find(name, "env")
    if env_id not in known:
        hint = nearest(env_id, [*gym.registry, *game_ids()])
        raise RunError(
            f"there is no env {env_id!r}. Did you mean {hint}? "
            "For your own, give package:Id, module:callable or file.py:callable."
        )
    return functools.partial(gym.make, env_id, max_episode_steps=max_steps or None)


def _import_known_package(env_id: str) -> Any:
    for prefix, (module_name, package) in PACKAGES.items():
        if env_id.startswith(prefix) and env_id not in gym.registry:
            try:
                module = importing.import_module(module_name)
            except RunError:
                raise RunError(f"{env_id} needs a package: pip install '{package}'") from None
            with warnings.catch_warnings(action="ignore"), contextlib.suppress(AttributeError):
                module.register_envs()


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


class _Workers(AsyncVectorEnv):
    """Closes quietly even if a worker has died, and ends workers that ignore SIGTERM."""

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        with contextlib.suppress(EOFError, OSError, AttributeError):
            if (
                not terminate
                and self._state.value == "default"
                and all(p.is_alive() for p in self.processes)
            ):
                super().close_extras(timeout)
        for process in getattr(self, "processes", ()):
            process.kill()
            process.join()


class _ForgetLastAction(gym.Wrapper):
    """MinAtar's sticky action outlives a seeded reset, which would make a resume inexact."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        self.unwrapped.game.last_action = 0  # type: ignore[attr-defined]
        return self.env.reset(seed=seed, options=options)
