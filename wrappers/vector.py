"""The capture wrapper for a vector env, in any autoreset mode."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from ..memory import ReplayMemory, inside
from ..memory.nest import Nest, leaves, map_leaves, take
from .quirks import Quirks
from .recording import Info, Recording, Step, merge_info, snapshot
from .single import SharesMemory
from .spaces import ActionReader, Reader
from .stacker import Stacker, for_caller, where


class VectorCapture(SharesMemory, VectorWrapper):
    """Made by `capture`. Set `recording` to False to play without remembering."""

    def __init__(
        self, env: VectorEnv, memory: ReplayMemory, depth: int | None, padding: str, what: Recording
    ) -> None:
        super().__init__(env)
        self.memory, self.recording, self._what = memory, True, what
        self._quirks = Quirks(env, what)
        space, n = env.single_observation_space, env.num_envs
        self._frames, self._final_frame = Reader(space, "obs", (n,)), Reader(space, "final_obs")
        self._actions = ActionReader(env.single_action_space, "action", (n,))
        self._stacker = Stacker(space, depth, padding, axis=1)
        if depth:
            self.single_observation_space = self._stacker.space
            self.observation_space = batch_space(self._stacker.space, n)
        self._streams = [object() for _ in range(n)]
        self._obs: Nest = None  # What the agent acts on next, or None if a reset must come first.
        self._info: Info = {}
        self._ended = np.zeros(n, bool)  # Envs whose episode is over and that are not yet reset.
        # What a run needs to know of its env.
        self.is_atari = self._quirks.is_ale
        self.state_keys = what.state_keys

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
        fresh, before = self._reset_mask(options), self._obs
        if not fresh.any():  # Vector envs raise, reset everything or do nothing, by their kind.
            return for_caller(before), {}
        self._quirks.before_reset(self._ended, fresh)
        self._obs = None
        obs, info = self.env.reset(seed=seed, options=options)
        frames = self._frames.read(obs)
        if not (fresh.all() or self._quirks.obeys_masks) and self._moved(before, frames, ~fresh):
            fresh = np.ones_like(fresh)  # Native envs such as CartPole's ignore the mask.
        others = before if self._stacker.depth and before is not None else None
        self._obs = self._restart(fresh, frames, others)
        self._ended = self._ended & ~fresh
        if self._what.reads_info:
            self._info = snapshot(info if fresh.all() else merge_info(self._info, info, fresh))
        self._cut(fresh)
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
        for i in np.flatnonzero(rows):
            self.memory.end_episode(self._streams[i])

    def _shown(self, obs: Any) -> Any:
        return for_caller(self._obs) if self._stacker.depth or self._frames.converted else obs

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        before, waiting = self._obs, self._ended
        any_waiting = True in waiting.tolist()
        if before is None:
            raise gym.error.ResetNeeded("no episode is under way. Call env.reset() before step.")
        if any_waiting and self._quirks.mode == AutoresetMode.DISABLED:
            raise gym.error.ResetNeeded(
                f"envs {np.flatnonzero(waiting).tolist()} have ended, and autoreset is off. "
                "Call env.reset(options={'reset_mask': terminated | truncated}) before step."
            )
        taken = self._actions.read(actions)
        self._obs = None  # If the env raises, nobody knows what state it is in.
        obs, reward, terminated, truncated, info = self.env.step(actions)
        self._quirks.after_step(terminated, info)
        frames, ended = self._frames.read(obs), np.logical_or(terminated, truncated)
        step = Step(reward, terminated, truncated, info, self._info)

        if self._quirks.mode == AutoresetMode.SAME_STEP and ended.any():
            after = self._stacker.push(before, self._with_final_frames(frames, ended, info))
            self._obs, restarted = self._restart(ended, frames, after), ended
            if self._what.reads_info:
                step = step._replace(info=merge_info(info, info.get("final_info", info), ended))
            info = self._with_final_obs(info, after, ended)
        else:
            # Under next-step autoreset, an env that was waiting has just reset instead of stepping.
            after = self._stacker.push(before, frames)
            self._obs = self._restart(waiting, frames, after) if any_waiting else after
            self._ended, restarted = ended, waiting if any_waiting else None
        if self._what.reads_info:
            self._info = snapshot(info)
        stored = False
        try:
            if self.recording:
                self._remember(before, taken, after, step, ~waiting if any_waiting else None)
                stored = True
        finally:
            if not stored:  # No n-step window may jump over the missing step.
                self._cut(np.ones_like(ended))
            elif restarted is not None:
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
        self, obs: Nest, actions: Nest, next_obs: Nest, step: Step, real: np.ndarray | None
    ) -> None:
        """Store the steps of the envs in `real`, or of all."""
        streams, extras, next_extras = self._streams, None, None
        if real is not None and not real.any():
            return
        if self._what.reads_info:
            rows = np.ones(self.num_envs, bool) if real is None else real
            step, extras, next_extras = self._what.stored(step, rows)
        parts = obs, actions, step.reward, next_obs, step.terminated, step.truncated
        if real is not None:
            parts, streams = take(parts, real), [streams[i] for i in np.flatnonzero(real)]
        self.memory.add_batch(
            *parts, rows="parallel",
            stream=streams, extras=extras, next_extras=next_extras, stacked=True,
        )  # fmt: skip

    def close(self, **kwargs: Any) -> None:
        self._cut(np.ones(self.num_envs, bool))
        super().close(**kwargs)
