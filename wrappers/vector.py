"""The capture wrapper for a vector env, in any autoreset mode."""

import contextlib
import copy
from functools import partial
from itertools import compress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from ..memory import ReplayMemory
from ..memory.nest import Nest, leaves, map_leaves, take
from . import specs
from .base import (
    NEEDS_A_RESET,
    BaseCapture,
    Info,
    Recording,
    Stacker,
    Step,
    for_caller,
    merge_info,
    snapshot,
    where,
)
from .spaces import ActionReader, SpaceReader


class VectorCapture(BaseCapture, VectorWrapper):
    """Remembers the steps of a vector env, except while `recording` is set to False."""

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
        self._frames = SpaceReader(space, "obs", (n,))
        self._final_frame = SpaceReader(space, "final_obs")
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
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """The spec of a vector env that shows the same observations, and remembers nothing."""
        return specs.of_vector(self.env, self._stacker)

    @property
    def single_spec(self) -> EnvSpec | None:
        """The `spec` of one copy of the env, or None if Gymnasium cannot make one."""
        if self._quirks.is_ale:  # The single env of ale-py does no preprocessing.
            return None
        return specs.with_stacking(specs.of_one_env(self.env), self._stacker)

    @property
    def latest_info(self) -> Info:
        """The `info` that came with each env's current observation, if anything reads `info`."""
        return self._info

    def open_episodes(self) -> list[int]:
        """Return the key of each env's newest transition, for `reopen_episode`."""
        return [self.memory.last_key(stream) for stream in self._streams]

    def reopen_episode(self, env: int, key: int) -> None:
        """Link the next step of `env` to a transition from before the memory was saved."""
        self.memory.reopen_episode(self._streams[env], key)

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Any, Info]:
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

    def _reset_mask(self, options: Info | None) -> np.ndarray:
        """Check and copy the mask before the env is called, as some take it out of `options`."""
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
        self.memory.end_episodes(list(compress(self._streams, rows.tolist())))

    def step(self, actions: Any, *, extras: Info | None = None) -> tuple[Any, Any, Any, Any, Info]:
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
        """Store the step, and move the stacks on.

        `waiting` marks the envs that next-step autoreset has reset instead of stepping.
        """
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


class Quirks:
    """What is known of one vector env's kind, and the checks that it needs."""

    def __init__(self, env: VectorEnv, what: Recording) -> None:
        self._env: Any = env.unwrapped
        # Every AtariVectorEnv writes its mode into one shared dict, so metadata comes second.
        mode = getattr(self._env, "autoreset_mode", None)
        self.mode = AutoresetMode(mode or env.metadata.get("autoreset_mode", "NextStep"))
        self.is_ale = any(c.__name__ == "AtariVectorEnv" for c in type(self._env).__mro__)
        self.obeys_masks = self.is_ale or isinstance(self._env, SyncVectorEnv | AsyncVectorEnv)
        self._frame_numbers = self._terminated = np.zeros(env.num_envs, bool)
        self._copies_obs = False
        self._needs_dict_info = (
            self.is_ale or what.has_columns or self.mode == AutoresetMode.SAME_STEP
        )
        if self.is_ale and getattr(self._env, "batch_size", 0) != env.num_envs:
            raise ValueError(
                "an AtariVectorEnv with batch_size below num_envs passes resets off as steps. "
                "Leave batch_size out."
            )
        if self.is_ale and self.mode == AutoresetMode.SAME_STEP and what.has_columns:
            raise ValueError(
                "AtariVectorEnv drops the info of an episode's last step under same-step "
                "autoreset. Use next-step autoreset with info_keys and state_keys."
            )

    def before_reset(self, ended: np.ndarray, mask: np.ndarray) -> None:
        """Refuse a reset of the envs in `mask` that the vector env would repeat."""
        unshared = isinstance(self._env, AsyncVectorEnv) and not self._env.shared_memory
        if unshared and self.mode == AutoresetMode.NEXT_STEP and (ended & mask).any():
            raise RuntimeError(
                "with shared_memory=False, AsyncVectorEnv would reset an ended env again on its "
                "next step, unannounced. Step once before this reset, or use shared memory."
            )
        self._terminated = self._terminated & ~mask

    def after_reset(self, info: Info | list[Info]) -> None:
        """Refuse an `info` that is a list, where entries must be read from it."""
        if self._needs_dict_info and not isinstance(info, dict):
            raise TypeError(
                f"the vector env gives its info as a {type(info).__name__}, as DictInfoToList "
                "does, and capture must read entries from it. Put that wrapper outside: "
                "DictInfoToList(capture(env, memory))."
            )

    def after_step(self, terminated: np.ndarray, info: Info) -> None:
        """Refuse ale-py's `life_loss_info`, which shows only as an ending that restarts no game."""
        if not self.is_ale:
            return
        flagged = terminated if self.mode == AutoresetMode.SAME_STEP else self._terminated
        numbers = info["episode_frame_number"]
        if flagged.any() and (flagged & (numbers > self._frame_numbers)).any():
            raise RuntimeError(
                "AtariVectorEnv(life_loss_info=True) reports endings that reset nothing. Turn it "
                "off, and use relive.wrappers.atari(life_loss_terminal=True)."
            )
        self._frame_numbers = numbers.copy()
        self._terminated = terminated.copy()

    def check_final_obs(self, final: Nest, first: Nest) -> None:
        """Refuse an env that reuses its array, and so overwrites an episode's final observation."""
        if self._copies_obs or not hasattr(self._env, "env_fns"):
            return
        pairs = zip(leaves(final), leaves(first), strict=True)
        if any(np.array_equal(a, b) for a, b in pairs):
            if self._reset_overwrites_a_step():
                raise RuntimeError(
                    "the env reuses its observation array, so same-step autoreset has overwritten "
                    "the final observation. Return a copy from step and reset."
                )
            self._copies_obs = True

    def _reset_overwrites_a_step(self) -> bool:
        """Try on another copy whether a reset changes a step's obs. Trust an env that fails."""
        with contextlib.suppress(Exception):
            env = self._env.env_fns[0]()
            if any(env.unwrapped is live.unwrapped for live in getattr(self._env, "envs", ())):
                env = copy.deepcopy(env)
            with env:
                env.reset(seed=0)
                env.action_space.seed(0)
                obs = env.step(env.action_space.sample())[0]
                before = [np.asarray(leaf).tobytes() for leaf in leaves(obs)]
                env.reset(seed=1)
                return before != [np.asarray(leaf).tobytes() for leaf in leaves(obs)]
        return False
