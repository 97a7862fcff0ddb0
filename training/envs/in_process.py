"""Copies of an env in the run's own process."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from ...memory.nest import Nest, map_leaves, take
from .adapter import Adapter


class InProcess(SyncVectorEnv):
    """A SyncVectorEnv with a shorter `step`, which can trust what each `Adapter` returns.

    With an env as quick as CartPole, the general one takes a tenth of a run's time.
    """

    def __init__(self, envs: list[Adapter]) -> None:
        makers: list[Any] = [lambda env=env: env for env in envs]
        super().__init__(makers, autoreset_mode=AutoresetMode.DISABLED)

    def step(self, actions: Nest) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step every copy."""
        is_flat = type(actions) is np.ndarray
        results = [
            env.step(actions[i] if is_flat else take(actions, i)) for i, env in enumerate(self.envs)
        ]
        obs, rewards, terminated, truncated, infos = zip(*results, strict=True)
        self._env_obs = list(obs)  # A reset of some copies takes the others' from here.
        info: dict[str, Any] = {}
        for i, own in enumerate(infos):
            if own:
                info = self._add_info(info, own, i)
        batch = map_leaves(_stacked, *obs)
        return batch, np.array(rewards), np.array(terminated), np.array(truncated), info


def _stacked(*parts: np.ndarray) -> np.ndarray:
    return np.array(parts)
