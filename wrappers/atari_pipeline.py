"""The standard Atari pipeline, on ale-py's vector env."""

import difflib
import re
from functools import cache, partial
from typing import Any

import numpy as np

from ..memory import ReplayMemory, checks
from .entry import stacking_for
from .recording import Recording, Step
from .vector import VectorCapture

ENV_ID = re.compile(r"(?:ale_py:)?(ALE/)?(\w+?)(NoFrameskip|Deterministic)?(-v[045])?")


def atari(
    game: str,
    memory: ReplayMemory | None = None,
    *,
    num_envs: int = 1,
    sticky_actions: float = 0.25,
    noop_max: int = 30,
    fire_on_reset: bool = True,
    life_loss_terminal: bool = True,
    clip_rewards: bool = True,
    frame_stack: int = 4,
    frame_skip: int = 4,
    max_episode_steps: int = 27_000,
    threads: int = 0,
) -> Any:
    """Make a vector env of an Atari game, with the standard preprocessing.

    Each frame is the maximum of the last two that were skipped, in grey and 84 by 84. The env
    always returns whole games with raw rewards.

    Args:
        game: "ALE/Pong-v5", "PongNoFrameskip-v4" or "pong". It names the game and nothing else.
        memory: The `ReplayMemory` to fill, if any.
        num_envs: Copies of the game that step together.
        sticky_actions: The chance that a frame repeats the previous action.
        noop_max: A game starts with fewer no-op frames than this.
        fire_on_reset: Press FIRE as a game starts. It is not pressed after a lost life.
        life_loss_terminal: In `memory`, end the episode at each lost life.
        clip_rewards: In `memory`, clip rewards to the range from -1 to 1.
        frame_stack: Frames in an observation.
        frame_skip: Frames for which an action is held.
        max_episode_steps: Truncate a game after this many steps.
        threads: Threads for the emulator. With 0, each copy gets one if there are enough cores.

    Returns:
        A vector env whose observations are uint8 of shape (num_envs, frame_stack, 84, 84).

    Examples:
        >>> env = atari("ALE/Pong-v5", ReplayMemory(1_000), num_envs=2)
        >>> env.reset(seed=0)[0].shape
        (2, 4, 84, 84)
    """
    from .serving import ServingAtariEnv  # Only Atari users wait for ale-py's import.

    if memory is not None:
        stacking_for(memory, frame_stack, "zero")
    frame_skip = checks.count("frame_skip", frame_skip)
    longest = checks.count("max_episode_steps", max_episode_steps) * frame_skip
    env = ServingAtariEnv(
        rom_name(game),
        checks.count("num_envs", num_envs),
        num_threads=checks.count("threads", threads, 0),
        max_num_frames_per_episode=min(longest, 2**30),
        repeat_action_probability=checks.fraction("sticky_actions", sticky_actions),
        stack_num=checks.count("frame_stack", frame_stack, 1, checks.MAX_STACK),
        frameskip=frame_skip,
        maxpool=frame_skip > 1,
        noop_max=checks.count("noop_max", noop_max, 0),
        use_fire_reset=fire_on_reset,
        reward_clipping=False,  # The emulator's own would hide the score.
    )
    if memory is None:
        return env
    hook = partial(for_learning, clip_rewards=clip_rewards, life_loss_terminal=life_loss_terminal)
    return VectorCapture(env, memory, None, "zero", Recording(hook))


def allow_swallowed_fire(env: Any) -> None:
    """Step an env from `atari` as release 0.1 did, where sticky actions could swallow FIRE.

    A run that began under that release needs this to replay its checkpoints. Call it before the
    env's first reset.
    """
    env.unwrapped.ensures_fire = False


def for_learning(step: Step, clip_rewards: bool, life_loss_terminal: bool) -> Step:
    """The step to store: its reward clipped to [-1, 1], and a lost life made terminal."""
    if clip_rewards:
        step = step._replace(reward=np.minimum(np.maximum(step.reward, -1), 1))
    if life_loss_terminal:
        lost_a_life = step.info["lives"] < step.previous_info["lives"]
        step = step._replace(terminated=step.terminated | lost_a_life)
    return step


def game_id(rom: str) -> str:
    """Such as "ALE/MsPacman-v5" for "ms_pacman"."""
    return f"ALE/{rom.title().replace('_', '')}-v5"


@cache
def game_ids() -> dict[str, str]:
    """The Gymnasium id of each game, and the name of its ROM."""
    from ale_py import roms

    names = set(roms.get_all_rom_ids()) - {"combat", "joust", "maze_craze", "warlords"}  # 2 players
    return {game_id(name): name for name in sorted(names)}


def find_rom(env_id: str) -> str | None:
    """The ROM that an id or a game's name stands for, or None."""
    match = ENV_ID.fullmatch(env_id)
    if not match:
        return None
    wanted = match[2].replace("_", "").lower()
    return next((rom for rom in game_ids().values() if rom.replace("_", "") == wanted), None)


def rom_name(env_id: str) -> str:
    """Like `find_rom`, but an unknown game is an error that names the nearest."""
    if rom := find_rom(env_id):
        return rom
    nearest = difflib.get_close_matches(env_id, game_ids(), 3, 0)
    raise ValueError(f"{env_id!r} is not an Atari game. The nearest are {', '.join(nearest)}.")
