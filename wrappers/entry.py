"""`capture`: checks its arguments and picks the wrapper class."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym

from ..memory import ReplayMemory, inside
from ..memory.stacking import check_stacking
from .recording import Hook, Recording
from .single import Capture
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
    raise TypeError(
        f"capture needs a Gymnasium Env or VectorEnv, not {type(env).__name__}. "
        "Make one with gymnasium.make, or call memory.add yourself."
    )


def stacking_for(
    memory: ReplayMemory, frame_stack: int | None, padding: str
) -> tuple[int | None, str]:
    """The stacking that the wrapper and its memory agree on. Either may ask for zero padding."""
    if not isinstance(memory, ReplayMemory):
        raise TypeError(f"capture(env, memory) needs a ReplayMemory, not {type(memory).__name__}")
    depth = check_stacking(frame_stack, padding) or memory.frame_stack
    if memory.frame_stack not in (None, depth):
        raise ValueError(
            f"frame_stack is {depth} here and {memory.frame_stack} in the memory. Set only one."
        )
    inside.expect_stacks(memory, depth)
    return depth, memory.padding if padding == "reset" else padding
