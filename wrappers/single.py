"""The capture wrapper for one env."""

import multiprocessing
from functools import partial
from typing import Any

import gymnasium as gym

from ..memory import ReplayMemory
from ..memory.nest import Nest
from . import specs
from .base import NEEDS_A_RESET, BaseCapture
from .recording import Info, Recording, Step, snapshot
from .spaces import ActionReader, Reader
from .stacker import Stacker, for_caller


class Capture(BaseCapture, gym.Wrapper):
    """Made by `capture`. Set `recording` to False to play without remembering."""

    def __init__(
        self, env: gym.Env, memory: ReplayMemory, depth: int | None, padding: str, what: Recording
    ) -> None:
        super().__init__(env)
        self.memory = memory
        self.recording = True
        self._what = what
        self._frames = Reader(env.observation_space, "obs")
        self._actions = ActionReader(env.action_space, "action")
        self._stacker = Stacker(env.observation_space, depth, padding, axis=0)
        self.observation_space = self._stacker.space
        self._autoresets = _has_autoreset(env)
        self._streams = [object()]
        self._info: Info = {}
        self._ended = False

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """The spec of an env that shows the same observations, and remembers nothing."""
        return specs.with_stacking(self.env.spec, self._stacker)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Info]:
        """Reset the env, and start a new episode in the memory."""
        if multiprocessing.current_process().name.startswith("Worker<"):
            raise RuntimeError(
                "capture is inside an AsyncVectorEnv worker, where it would fill a copy of the "
                "memory. Wrap the vector env instead: capture(AsyncVectorEnv(...), memory)."
            )
        call = partial(self.env.reset, seed=seed, options=options)
        return self._call_env(self._obs, call, self._after_reset)

    def _after_reset(self, answer: tuple, is_stored: bool) -> tuple:
        """This also serves the step in which Autoreset ignores the action and resets the env."""
        obs, *outcome, info = answer
        self.memory.end_episode(self._streams[0])
        self._ended = False
        self._info = snapshot(info) if self._what.reads_info else {}
        self._obs = self._stacker.start(self._frames.read(obs))
        return self._shown(obs), *outcome, info

    def _shown(self, obs: Any) -> Any:
        return for_caller(self._obs) if self._stacker.depth or self._frames.converted else obs

    def step(self, action: Any, *, extras: Any = None) -> tuple[Any, Any, bool, bool, Info]:
        """Step the env, and remember the transition with any further columns in `extras`."""
        before = self._obs
        if before is None or (self._ended and not self._autoresets):
            raise gym.error.ResetNeeded(NEEDS_A_RESET)
        taken = self._actions.read(action)
        own = None if extras is None else self._what.read_extras(extras, ())
        call = partial(self.env.step, action)
        if self._ended:
            return self._call_env(before, call, self._after_reset)
        finish = partial(self._after_step, before, self._info, taken, own)
        return self._call_env(before, call, finish)

    def _after_step(
        self,
        before: Nest,
        previous_info: Info,
        taken: Nest,
        own: Info | None,
        answer: tuple,
        is_stored: bool,
    ) -> tuple:
        obs, reward, terminated, truncated, info = answer
        after = self._stacker.push(before, self._frames.read(obs))
        self._ended = terminated or truncated
        stream = self._streams[0]
        outcome = (reward, terminated, truncated)
        extras = next_extras = None
        try:
            if self._what.reads_info and not is_stored:
                self._info = snapshot(info)
                step, extras, next_extras = self._what.stored(Step(*outcome, info, previous_info))
                outcome = step[:3]
            if own:
                extras = (extras or {}) | own
            if not self.recording:
                self.memory.end_episode(stream)
            elif not is_stored:
                self.memory.add(
                    before, taken, outcome[0], after, outcome[1], outcome[2],
                    stream=stream, extras=extras, next_extras=next_extras, stacked=True,
                )  # fmt: skip
        except Exception:
            self.memory.end_episode(stream)  # No n-step window may jump over the missing step.
            self._obs = after
            raise
        self._obs = after
        return self._shown(obs), reward, terminated, truncated, info

    def close(self) -> None:
        """Close the env. The memory keeps its rows."""
        self._end_episodes()
        super().close()


def _has_autoreset(env: Any) -> bool:
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.Autoreset):
            return True
        env = env.env
    return False
