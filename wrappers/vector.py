"""The capture wrapper for a vector env, in any autoreset mode."""

from functools import partial
from itertools import compress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from ..memory import ReplayMemory, inside
from ..memory.nest import Nest, leaves, map_leaves, take
from . import specs
from .base import NEEDS_A_RESET, BaseCapture
from .quirks import Quirks
from .recording import Info, Recording, Step, merge_info, snapshot
from .spaces import ActionReader, Reader
from .stacker import Stacker, for_caller, where


class VectorCapture(BaseCapture, VectorWrapper):
    """Made by `capture`. Set `recording` to False to play without remembering."""

    def __init__(
        self, env: VectorEnv, memory: ReplayMemory, depth: int | None, padding: str, what: Recording
    ) -> None:
        super().__init__(env)
        self.memory = memory
        self.recording = True
        self._what = what
        self._quirks = Quirks(env, what)
        space = env.single_observation_space
        n = env.num_envs
        self._frames = Reader(space, "obs", (n,))
        self._final_frame = Reader(space, "final_obs")
        self._actions = ActionReader(env.single_action_space, "action", (n,))
        self._stacker = Stacker(space, depth, padding, axis=1)
        if depth:
            self.single_observation_space = self._stacker.space
            self.observation_space = batch_space(self._stacker.space, n)
        self._streams = [object() for _ in range(n)]
        self._info: Info = {}
        self._ended = np.zeros(n, bool)  # Envs whose episode is over and that are not yet reset.
        # What a run needs to know of its env.
        self.is_atari = self._quirks.is_ale
        self.state_keys = what.state_keys

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """The spec of a vector env that shows the same observations, and remembers nothing."""
        return specs.of_vector(self.env, self._stacker)

    @property
    def single_spec(self) -> Any:
        """The same for one copy of the env, or None if Gymnasium cannot make one."""
        if self._quirks.is_ale:  # The single env of ale-py does no preprocessing.
            return None
        return specs.with_stacking(specs.of_one_env(self.env), self._stacker)

    @property
    def latest_info(self) -> Info:
        """The `info` that came with each env's current observation, if anything reads `info`."""
        return self._info

    def open_episodes(self) -> list[int]:
        """The key of each env's newest transition, for `reopen_episode`."""
        return [inside.last_key(self.memory, stream) for stream in self._streams]

    def reopen_episode(self, env: int, key: int) -> None:
        """Link the next step of `env` to a transition from before the memory was saved."""
        inside.reopen(self.memory, self._streams[env], key)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, Info]:
        """Reset all envs, or those of `options["reset_mask"]`, and start their new episodes."""
        before = self._obs
        fresh = self._reset_mask(options)
        if not fresh.any():  # Vector envs raise, reset everything or do nothing, by their kind.
            return for_caller(before), {}
        self._quirks.before_reset(self._ended, fresh)
        call = partial(self.env.reset, seed=seed, options=options)
        return self._call_env(before, call, partial(self._after_reset, before, fresh))

    def _after_reset(
        self, before: Nest, fresh: np.ndarray, answer: tuple, is_stored: bool
    ) -> tuple[Any, Info]:
        obs, info = answer
        self._quirks.after_reset(info)
        frames = self._frames.read(obs)
        if not (fresh.all() or self._quirks.obeys_masks) and self._moved(before, frames, ~fresh):
            fresh = np.ones_like(fresh)  # Native envs such as CartPole's ignore the mask.
        self._ended = self._ended & ~fresh
        if self._what.reads_info:
            self._info = snapshot(info if fresh.all() else merge_info(self._info, info, fresh))
        self._cut(fresh)
        self._obs = self._restart(fresh, frames, before if self._stacker.depth else None)
        return self._shown(obs), info

    def _reset_mask(self, options: Any) -> np.ndarray:
        """Read before the env is called: some envs take the mask out of `options`."""
        mask = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))
        if not isinstance(mask, np.ndarray) or (mask.dtype, mask.shape) != (bool, (self.num_envs,)):
            raise ValueError(f"reset_mask must be an array of {self.num_envs} bools, not {mask!r}")
        if self._obs is None and not mask.all():
            raise gym.error.ResetNeeded("reset every env once before a reset with a mask")
        return mask.copy()

    def _moved(self, stacks: Nest, frames: Nest, rows: np.ndarray) -> bool:
        newest = take(stacks, np.s_[:, -1]) if self._stacker.depth else stacks
        pairs = zip(leaves(newest), leaves(frames), strict=True)
        return any(old[rows].tobytes() != new[rows].tobytes() for old, new in pairs)

    def _restart(self, rows: np.ndarray, frames: Nest, others: Nest) -> Nest:
        started = self._stacker.start(frames)
        return started if others is None else where(rows, started, others)

    def _cut(self, rows: np.ndarray) -> None:
        inside.end_episodes(self.memory, list(compress(self._streams, rows.tolist())))

    def _shown(self, obs: Any) -> Any:
        return for_caller(self._obs) if self._stacker.depth or self._frames.converted else obs

    def step(self, actions: Any, *, extras: Any = None) -> tuple[Any, Any, Any, Any, Info]:
        """Step every env, and remember the transitions of those that did not just reset.

        `extras` are further columns to store, each with an entry for every env.
        """
        before = self._obs
        waiting = self._ended if True in self._ended.tolist() else None
        if before is None:
            raise gym.error.ResetNeeded(NEEDS_A_RESET)
        if waiting is not None and self._quirks.mode == AutoresetMode.DISABLED:
            raise gym.error.ResetNeeded(
                f"envs {np.flatnonzero(waiting).tolist()} have ended, and autoreset is off. "
                "Call env.reset(options={'reset_mask': terminated | truncated}) before step."
            )
        taken = self._actions.read(actions)
        own = None if extras is None else self._what.read_extras(extras, (self.num_envs,))
        finish = partial(self._after_step, before, self._info, waiting, taken, own)
        return self._call_env(before, partial(self.env.step, actions), finish)

    def _after_step(
        self,
        before: Nest,
        previous_info: Info,
        waiting: np.ndarray | None,
        taken: Nest,
        own: Info | None,
        answer: tuple,
        is_stored: bool,
    ) -> tuple:
        """`waiting` marks the envs that next-step autoreset has reset instead of stepping."""
        obs, reward, terminated, truncated, info = answer
        self._quirks.after_step(terminated, info)
        frames = self._frames.read(obs)
        ended = np.logical_or(terminated, truncated)
        step = Step(reward, terminated, truncated, info, previous_info)

        restarted = waiting
        if self._quirks.mode == AutoresetMode.SAME_STEP and ended.any():
            restarted = ended
            after = self._stacker.push(before, self._with_final_frames(frames, ended, info))
            if self._what.reads_info:
                step = step._replace(info=merge_info(info, info.get("final_info", info), ended))
            info = self._with_final_obs(info, after, ended)
        else:
            after = self._stacker.push(before, frames)
            self._ended = ended
        now = after if restarted is None else self._restart(restarted, frames, after)
        if self._what.reads_info:
            self._info = snapshot(info)
        try:
            if not self.recording:
                self._cut(np.ones_like(ended))
            elif not is_stored:
                real = None if waiting is None else ~waiting
                self._remember(before, taken, own, after, step, real)
        except Exception:
            self._cut(np.ones_like(ended))  # No n-step window may jump over the missing step.
            self._obs = now
            raise
        self._obs = now
        if restarted is not None:
            self._cut(restarted)
        return self._shown(obs), reward, terminated, truncated, info

    def _with_final_frames(self, frames: Nest, ended: np.ndarray, info: Info) -> Nest:
        finals = map_leaves(np.copy, frames)
        for i in np.flatnonzero(ended):
            final = self._final_frame.read(info["final_obs"][i])
            self._quirks.check_final_obs(final, take(frames, i))
            for batch, leaf in zip(leaves(finals), leaves(final), strict=True):
                batch[i] = leaf
        return finals

    def _with_final_obs(self, info: Info, after: Nest, ended: np.ndarray) -> Info:
        """Give the caller the same final observations that we store."""
        if not (self._stacker.depth or self._final_frame.converted):
            return info
        finals = np.full(self.num_envs, None)
        for i in np.flatnonzero(ended):
            finals[i] = for_caller(take(after, i))
        return info | {"final_obs": finals, "_final_obs": ended.copy()}

    def _remember(
        self,
        obs: Nest,
        actions: Nest,
        own: Info | None,
        next_obs: Nest,
        step: Step,
        real: np.ndarray | None,
    ) -> None:
        """Store the steps of the envs in `real`, or of all."""
        streams = self._streams
        extras = next_extras = None
        if real is not None and True not in real.tolist():
            return
        if self._what.reads_info:
            rows = np.ones(self.num_envs, bool) if real is None else real
            step, extras, next_extras = self._what.stored(step, rows)
        if own:
            extras = (extras or {}) | (own if real is None else take(own, real))
        parts = obs, actions, step.reward, next_obs, step.terminated, step.truncated
        if real is not None:
            parts = take(parts, real)
            streams = list(compress(streams, real.tolist()))
        self.memory.add_batch(
            *parts, rows="parallel",
            stream=streams, extras=extras, next_extras=next_extras, stacked=True,
        )  # fmt: skip

    def close(self, **kwargs: Any) -> None:
        """Close the envs. The memory keeps its rows."""
        self._end_episodes()
        super().close(**kwargs)
