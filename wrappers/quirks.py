"""The ways in which vector envs depart from their interface. Each is handled or refused here."""

import contextlib
import copy
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from ..memory.nest import Nest, leaves
from .recording import Info, Recording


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

    def after_reset(self, info: Any) -> None:
        """Refuse an `info` that is a list, where entries must be read from it."""
        if self._needs_dict_info and not isinstance(info, dict):
            raise TypeError(
                f"the vector env gives its info as a {type(info).__name__}, as DictInfoToList "
                "does, and capture must read entries from it. Put that wrapper outside: "
                "DictInfoToList(capture(env, memory))."
            )

    def after_step(self, terminated: np.ndarray, info: Info) -> None:
        """`life_loss_info` cannot be read back. Its sign is an ending that restarts no game."""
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
        """An env that reuses its array overwrites the final observation with the next first one."""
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
        """Tried on another copy of the env. One that cannot be tried is trusted."""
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
