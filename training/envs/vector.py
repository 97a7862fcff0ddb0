"""Copies of an env as a vector env, in this process or in their own."""

import contextlib
import signal
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from ...memory.nest import Nest, map_leaves, take
from ..errors import EnvError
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


def ignore_signals() -> None:
    """Ignore Ctrl-C and SIGTERM in a worker.

    The whole process group gets a signal, but the run still needs its envs to stop well.
    """
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


class Workers(AsyncVectorEnv):
    """Names a worker's death, closes quietly after one, and ends workers that ignore SIGTERM."""

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        """Reset the copies."""
        with self._naming_a_death("reset"):
            return super().reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        """Step every copy."""
        with self._naming_a_death("step"):
            return super().step(actions)

    def _check_spaces(self) -> None:
        with self._naming_a_death("start"):
            super()._check_spaces()

    @contextlib.contextmanager
    def _naming_a_death(self, call: str) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError):
            for process in self.processes:
                process.join(0.2)
            code = next((p.exitcode for p in self.processes if p.exitcode is not None), "unknown")
            raise EnvError(
                f"the process of an env died in its {call}, with exit code {code}. "
                "It crashed, exited, or was killed for want of RAM. Turn async_envs off to see "
                'the cause. A script needs its call of train under if __name__ == "__main__".'
            ) from None

    def _raise_if_errors(self, successes: Any) -> None:
        if not all(successes):  # Gymnasium would first print the error that we are about to raise.
            with warnings.catch_warnings(action="ignore"):
                super()._raise_if_errors(successes)

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Close the envs if all are well, and in any case end their processes."""
        with contextlib.suppress(EOFError, OSError, AttributeError):
            is_idle = self._state.value == "default"
            if not terminate and is_idle and all(p.is_alive() for p in self.processes):
                super().close_extras(timeout)
        for process in getattr(self, "processes", ()):
            process.kill()
            process.join()
