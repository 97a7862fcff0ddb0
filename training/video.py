"""Recording one episode as a GIF or an MP4."""

import dataclasses
import inspect
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..agents import DQN
from ..configs import Config
from ..memory.atomic import replacing
from . import importing
from .envs import is_atari
from .errors import RunError, describe
from .evaluation import fresh_player
from .trainer import EVALUATION, generator

LONGEST_SIDE, SHORTEST_SIDE = 400, 200  # Pixels.
MOST_FRAMES = 3_000
EXTRA = "pip install 'relive-rl[video]'"


def record(agent: DQN, config: Config, path: Path) -> float:
    """Returns the episode's return. Of a long episode, the file shows the start."""
    if path.suffix not in (".gif", ".mp4"):
        raise RunError(f"a video is saved as .gif or .mp4, not as {path.name}")
    rng, frames = generator(config, EVALUATION), list[Image.Image]()
    player = fresh_player(_rendering(config), None, 1, rng)
    try:
        player.start()
        episodes: list[Any] = []
        while not episodes:
            if len(frames) < MOST_FRAMES:
                frames.append(_picture(player))
            actions = agent.act(
                player.obs, config.eval_epsilon, mask=player.mask, noise=config.eval_noise, rng=rng
            )
            episodes = player.step(actions)
        rate = 30 if player.is_atari else player.env.metadata.get("render_fps") or 10
    finally:
        player.env.close()
    with replacing(path) as file:
        if path.suffix == ".gif":
            duration = max(20, 1000 // rate)  # Browsers slow down anything faster.
            frames[0].save(
                file, "GIF", save_all=True, append_images=frames[1:], duration=duration, loop=0
            )
        else:
            file.write(_mp4(map(np.asarray, frames), rate))
    return episodes[0].total_reward


def _rendering(config: Config) -> Config:
    if is_atari(config.env):
        return config
    if ":" in config.env and "-" not in config.env.rpartition(":")[2]:
        parameters = inspect.signature(importing.find(config.env, "env")).parameters.values()
        if not any(p.name == "render_mode" or p.kind == p.VAR_KEYWORD for p in parameters):
            return dataclasses.replace(config, async_envs=False)
    kwargs = config.env_kwargs | {"render_mode": "rgb_array"}
    return dataclasses.replace(config, env_kwargs=kwargs, async_envs=False)


def _picture(player: Any) -> Image.Image:
    """The emulator cannot render, so for Atari it is the newest frame that the agent saw."""
    try:
        pixels = player.obs[0, -1] if player.is_atari else player.env.render()[0]
    except Exception as error:
        raise RunError(
            f"the env cannot draw itself: {describe(error)}. Gymnasium's own need: {EXTRA}"
        ) from error
    if not isinstance(pixels, np.ndarray):
        raise RunError("the env draws no picture. Let it take render_mode='rgb_array'.")
    image = Image.fromarray(pixels if pixels.dtype == np.uint8 else (pixels * 255).astype(np.uint8))
    side = max(image.size)
    scale = LONGEST_SIDE / side if side > LONGEST_SIDE else -(-SHORTEST_SIDE // side)
    width, height = (
        max(2, round(length * scale / 2) * 2) for length in image.size
    )  # MP4 needs even.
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
