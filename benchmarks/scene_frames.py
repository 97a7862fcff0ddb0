"""Colour frames of a 3D scene from random play in ViZDoom, recorded once and cached."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from atari_frames import CACHE, Step

SHAPE = (120, 160, 3)


def record(steps: int) -> np.ndarray:
    import vizdoom

    game = vizdoom.DoomGame()
    game.load_config(str(Path(vizdoom.scenarios_path, "health_gathering.cfg")))
    game.set_doom_config_path(str(CACHE / "vizdoom.ini"))
    game.set_window_visible(False)
    game.set_screen_resolution(vizdoom.ScreenResolution.RES_160X120)
    game.set_screen_format(vizdoom.ScreenFormat.RGB24)
    game.set_seed(0)
    game.init()
    buttons = np.eye(game.get_available_buttons_size())
    frames = []
    for action in np.random.default_rng(0).integers(len(buttons), size=steps + 1):
        if game.is_episode_finished():
            game.new_episode()
        frames.append(game.get_state().screen_buffer.copy())
        game.make_action(buttons[action], 4)
    game.close()
    return np.array(frames)


def transitions(steps: int) -> Iterator[Step]:
    """Single frames, as one long episode."""
    path = CACHE / f"vizdoom-{steps}.npy"
    if not path.exists():
        CACHE.mkdir(exist_ok=True)
        with contextlib.chdir(CACHE):  # ViZDoom leaves a folder where it runs.
            np.save(path, record(steps))
    frames = np.load(path)
    return ((obs, 0, 0.0, next_obs, False) for obs, next_obs in itertools.pairwise(frames))
