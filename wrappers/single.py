"""The capture wrapper for one env."""

import copy
import multiprocessing
from typing import Any

import gymnasium as gym

from ..memory import ReplayMemory
from ..memory.nest import Nest
from .recording import Info, Recording, Step, snapshot
from .spaces import ActionReader, Reader
from .stacker import Stacker, for_caller


class SharesMemory:
    """A deep copy of a wrapper writes to the same memory, as streams of its own."""

    memory: ReplayMemory

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        memo.setdefault(id(self.memory), self.memory)
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


class Capture(SharesMemory, gym.Wrapper):
    """Made by `capture`. Set `recording` to False to play without remembering."""

    def __init__(
        self, env: gym.Env, memory: ReplayMemory, depth: int | None, padding: str, what: Recording
    ) -> None:
        super().__init__(env)
        self.memory, self.recording, self._what = memory, True, what
        self._frames = Reader(env.observation_space, "obs")
        self._actions = ActionReader(env.action_space, "action")
        self._stacker = Stacker(env.observation_space, depth, padding, axis=0)
        self.observation_space = self._stacker.space
        self._autoresets = _has_autoreset(env)
        self._stream = object()
        self._obs: Nest = None  # What the agent acts on next, or None if a reset must come first.
        self._info: Info = {}
        self._ended = False

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """That of the wrapped env: a spec that named the memory would copy it at every look."""
        return self.env.spec

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Info]:
        if multiprocessing.current_process().name.startswith("Worker<"):
            raise RuntimeError(
                "capture is inside an AsyncVectorEnv worker, where it would fill a copy of the "
                "memory. Wrap the vector env instead: capture(AsyncVectorEnv(...), memory)."
            )
        self._obs = None
        obs, info = self.env.reset(seed=seed, options=options)
        return self._begin(obs, info), info

    def _begin(self, obs: Any, info: Info) -> Any:
        self.memory.end_episode(self._stream)
        self._obs, self._ended = self._stacker.start(self._frames.read(obs)), False
        self._info = snapshot(info) if self._what.reads_info else {}
        return self._shown(obs)

    def _shown(self, obs: Any) -> Any:
        return for_caller(self._obs) if self._stacker.depth or self._frames.converted else obs

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Info]:
        before, previous_info = self._obs, self._info
        if before is None or (self._ended and not self._autoresets):
            raise gym.error.ResetNeeded("no episode is under way. Call env.reset() before step.")
        taken = self._actions.read(action)
        self._obs = None  # If the env raises, nobody knows what state it is in.
        obs, reward, terminated, truncated, info = self.env.step(action)
        if self._ended:  # Autoreset has ignored the action and reset the env.
            return self._begin(obs, info), reward, terminated, truncated, info
        after = self._obs = self._stacker.push(before, self._frames.read(obs))
        self._ended = terminated or truncated
        outcome, extras, next_extras = (reward, terminated, truncated), None, None
        stored = False
        try:
            if self._what.reads_info:
                self._info = snapshot(info)
                step, extras, next_extras = self._what.stored(Step(*outcome, info, previous_info))
                outcome = step[:3]
            if self.recording:
                self.memory.add(
                    before, taken, outcome[0], after, outcome[1], outcome[2],
                    stream=self._stream, extras=extras, next_extras=next_extras, stacked=True,
                )  # fmt: skip
                stored = True
        finally:
            if not stored:  # No n-step window may jump over the missing step.
                self.memory.end_episode(self._stream)
        return self._shown(obs), reward, terminated, truncated, info

    def close(self) -> None:
        self.memory.end_episode(self._stream)
        super().close()


def _has_autoreset(env: Any) -> bool:
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.Autoreset):
            return True
        env = env.env
    return False
