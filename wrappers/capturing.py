"""`capture`, and its wrapper for one env."""

import multiprocessing
from collections.abc import Sequence
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from ..memory import ReplayMemory
from ..memory.insertion import check_stacking
from ..memory.nest import Nest
from . import specs
from .base import NEEDS_A_RESET, BaseCapture, Hook, Info, Recording, Stacker, Step, snapshot
from .spaces import ActionReader, SpaceReader
from .vector import VectorCapture


def capture(
    env: gym.Env | gym.vector.VectorEnv,
    memory: ReplayMemory,
    *,
    frame_stack: int | None = None,
    padding: str = "reset",
    hook: Hook | None = None,
    info_keys: Sequence[str] = (),
    state_keys: Sequence[str] = (),
) -> Any:
    """Wrap an Env or a VectorEnv so that each of its real steps is remembered in `memory`.

    Args:
        env: A Gymnasium env with all its other wrappers. A vector env may have any autoreset mode.
            In a PettingZoo env, a player's step reaches from one of its turns to its next.
        memory: The `ReplayMemory` to fill. Several envs may share one.
        frame_stack: Return and store the last so many observations, oldest first, on a new
            leading axis. By default, the `frame_stack` and `padding` of the memory.
        padding: What fills an episode's first stacks: "reset" repeats its first observation, and
            "zero" takes the space's value nearest to zero.
        hook: Takes a `Step` and returns the one to store. The caller still gets the env's own.
        info_keys: Entries of a step's `info` to keep in `batch.extras`. A vector env gives a
            value the dtype of its first env, so return 0.0 and not 0 where fractions follow.
        state_keys: Entries of `info` that describe a state, such as an action mask. They are kept
            in `batch.extras` for `obs`, and in `batch.next_extras` for `next_obs`.

    Returns:
        The wrapped env. Its `step(action, extras={...})` also stores columns of your own, and
            setting its `recording` to False lets it play without storing.

    Examples:
        >>> memory = ReplayMemory(1000)
        >>> env = capture(gym.make("CartPole-v1"), memory, frame_stack=2)
        >>> obs, info = env.reset(seed=0)
        >>> obs, reward, terminated, truncated, info = env.step(0)
        >>> len(memory), obs.shape
        (1, (2, 4))
    """
    depth, padding = stacking_for(memory, frame_stack, padding)
    recording = Recording(hook, info_keys, state_keys)
    if isinstance(env, gym.vector.VectorEnv):
        return VectorCapture(env, memory, depth, padding, recording)
    if isinstance(env, gym.Env):
        return Capture(env, memory, depth, padding, recording)
    if is_a_game(env):
        from . import games  # It needs PettingZoo.

        kind = games.TurnCapture if isinstance(env, games.AECEnv) else games.ParallelCapture
        return kind(env, memory, depth, padding, recording)
    raise TypeError(
        "capture needs a Gymnasium Env or VectorEnv, or a PettingZoo env, not "
        f"{type(env).__name__}. Make one with gymnasium.make, or call memory.add yourself."
    )


def is_a_game(env: object) -> bool:
    """Return whether it is a PettingZoo env, without importing PettingZoo."""
    return any(kind.__module__ == "pettingzoo.utils.env" for kind in type(env).__mro__)


def stacking_for(
    memory: ReplayMemory, frame_stack: int | None, padding: str
) -> tuple[int | None, str]:
    """Return the stacking that a wrapper and its memory agree on. Either may ask for zeros."""
    if not isinstance(memory, ReplayMemory):
        raise TypeError(f"capture(env, memory) needs a ReplayMemory, not {type(memory).__name__}")
    depth = check_stacking(frame_stack, padding) or memory.frame_stack
    if memory.frame_stack not in (None, depth):
        raise ValueError(
            f"frame_stack is {depth} here and {memory.frame_stack} in the memory. Set only one."
        )
    memory.known_stack = memory.known_stack or depth
    return depth, memory.padding if padding == "reset" else padding


class Capture(BaseCapture, gym.Wrapper):
    """Remembers the steps of one env, except while `recording` is set to False."""

    def __init__(
        self, env: gym.Env, memory: ReplayMemory, depth: int | None, padding: str, what: Recording
    ) -> None:
        super().__init__(env)
        self.memory = memory
        self.recording = True
        self._what = what
        self._frames = SpaceReader(env.observation_space, "obs")
        self._actions = ActionReader(env.action_space, "action")
        self._stacker = Stacker(env.observation_space, depth, padding, axis=0)
        self.observation_space = self._stacker.space
        self._autoresets = _has_autoreset(env)
        self._streams = [object()]
        self._info: Info = {}
        self._ended = False

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """The spec of an env that shows the same observations, and remembers nothing."""
        return specs.with_stacking(self.env.spec, self._stacker)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        """Reset the env, and start a new episode in the memory."""
        if multiprocessing.current_process().name.startswith("Worker<"):
            raise RuntimeError(
                "capture is inside an AsyncVectorEnv worker, where it would fill a copy of the "
                "memory. Wrap the vector env instead: capture(AsyncVectorEnv(...), memory)."
            )
        call = partial(self.env.reset, seed=seed, options=options)
        return self._call_env(self._obs, call, self._after_reset)

    def _after_reset(self, answer: tuple, is_stored: bool) -> tuple:
        """Start an episode, after a reset or a step in which Autoreset has ignored the action."""
        obs, *outcome, info = answer
        self.memory.end_episode(self._streams[0])
        self._ended = False
        self._info = snapshot(info) if self._what.reads_info else {}
        self._obs = self._stacker.start(self._frames.read(obs))
        return self._shown(obs), *outcome, info

    def step(self, action: Any, *, extras: Info | None = None) -> tuple[Any, Any, bool, bool, Info]:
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


def _has_autoreset(env: gym.Env) -> bool:
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.Autoreset):
            return True
        env = env.env
    return False
