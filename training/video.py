"""Pictures of an env, and a video of one episode."""

import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..agents import DQN, Policy
from ..memory.atomic import replacing
from .envs.factory import EnvFactory
from .errors import RunError, describe
from .evaluation import Evaluator
from .schedules import EVALUATION, generator

LONGEST_SIDE = 400  # Pixels.
SHORTEST_SIDE = 200
MOST_FRAMES = 3_000
EXTRA = "pip install 'relive-rl[video]'"
HOW_TO_DRAW = "Let it take render_mode='rgb_array', and return an array from render()."


def record_video(agent: DQN, factory: EnvFactory, path: Path) -> float:
    """Record an episode, or the start of a long one, and return its return."""
    if path.suffix not in (".gif", ".mp4"):
        raise RunError(f"a video is saved as .gif or .mp4, not as {path.name}")
    config = dataclasses.replace(factory.config, async_envs=False)
    evaluator = Evaluator(dataclasses.replace(factory, config=config, render=True))
    frames: list[Image.Image] = []
    episodes: list[Any] = []
    policy = Policy(agent)
    with evaluator.player(
        agent, generator(config, EVALUATION), 1, evaluator.test_seeds(1)
    ) as player:
        while not episodes:
            if len(frames) < MOST_FRAMES:
                frames.append(picture_of(player))
            episodes = evaluator.step(policy, player)
        rate = 30 if player.is_atari else player.env.metadata.get("render_fps") or 10
    with replacing(path) as file:
        if path.suffix == ".gif":
            duration = max(20, 1000 // rate)  # Browsers slow down anything faster.
            frames[0].save(
                file, "GIF", save_all=True, append_images=frames[1:], duration=duration, loop=0
            )
        else:
            file.write(_mp4(map(np.asarray, frames), rate))
    return episodes[0].total_reward


def picture_of(player: Any) -> Image.Image:
    """Return a picture of the player's first env.

    The emulator cannot render, so for Atari it is the newest frame that the agent saw.
    """
    try:
        pixels = player.obs[0, -1] if player.is_atari else player.env.render()[0]
    except NotImplementedError:
        pixels = None
    except Exception as error:
        raise RunError(
            f"the env's render raised {describe(error)}. {HOW_TO_DRAW} Gymnasium's own envs "
            f"need: {EXTRA}"
        ) from error
    if not isinstance(pixels, np.ndarray):
        raise RunError(f"the env draws no picture, so there can be no video. {HOW_TO_DRAW}")
    image = Image.fromarray(pixels if pixels.dtype == np.uint8 else (pixels * 255).astype(np.uint8))
    side = max(image.size)
    scale = LONGEST_SIDE / side if side > LONGEST_SIDE else -(-SHORTEST_SIDE // side)
    # An MP4 needs even sides.
    width, height = (max(2, round(length * scale / 2) * 2) for length in image.size)
    return image.resize((width, height), Image.Resampling.BOX)


def _mp4(frames: Iterator[np.ndarray], rate: float) -> bytes:
    try:
        import imageio.v2 as imageio
    except ModuleNotFoundError:
        raise RunError(f"an MP4 needs a package: {EXTRA}. A GIF does not.") from None
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "episode.mp4")
        imageio.mimsave(path, list(frames), fps=rate, macro_block_size=1)
        return path.read_bytes()
