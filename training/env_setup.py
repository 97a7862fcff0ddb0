"""What an agent remembers of how its env was prepared, and preparing another env in that way."""

from pathlib import Path
from typing import Any

import numpy as np

from ..agents import DQN, model_file
from ..configs import Config
from ..configs.files import anchored, as_written, upgraded
from ..configs.privacy import DIGEST, HARMLESS_WRAPPERS, NAMELESS, redacted
from ..memory.datasets import texts_in
from ..memory.nest import leaves
from . import files, user_code
from .envs.factory import ATARI_SETTINGS, EnvFactory
from .errors import EnvError, RunError
from .loop import Loop
from .migrations import lacks_model

SETTINGS = ("wrappers", "max_episode_steps", "eval_max_steps", "sides")


# They change nothing that the agent sees, and they write files or open windows.
ONLY_WATCHING = [
    f"gymnasium.wrappers:{name}" for name in ("RecordVideo", "HumanRendering", "RenderCollection")
]


class OwnSetup(dict):
    """A setup that a run in this process recorded. One from a file is a plain dict."""


def record(loop: Loop) -> None:
    """Bring the agent's `env_setup` up to date."""
    if not (loop.config.env or loop.config.wrappers) and (earlier := of_earlier_run(loop.config)):
        loop.agent.env_setup = earlier  # With no env of its own, it suits the env of its data.
        return
    written = as_written(loop.config)
    names = (*SETTINGS, *ATARI_SETTINGS) if loop.player.is_atari else SETTINGS
    loop.agent.env_setup = OwnSetup(
        settings={name: written[name] for name in names},
        statistics=loop.player.statistics.current(),
        has_masks=bool(loop.player.env.state_keys),
        longest_episode=loop.counters.longest_episode,
    )
    if kwargs := written["env_kwargs"]:
        loop.agent.env_setup |= {"env": redacted("env", written["env"]), "env_kwargs": kwargs}
    if loop.player.game:
        loop.agent.env_setup["players"] = list(map(str, loop.player.game.players))
    if not loop.player.is_atari:
        env = loop.player.env
        loop.agent.env_setup |= {
            "epsilons": env.unwrapped.call("call_normalizers", "epsilons")[0],
            "mask_size": sum(map(np.size, leaves(env.unwrapped.get_attr("all_legal")[0]))),
            "frame_stack": loop.config.frame_stack,
            "frame_space": model_file.space_to_json(env.env.single_observation_space),
        }


def of_earlier_run(config: Config) -> dict[str, Any]:
    """Return the setup of the preloaded run, or else of the model that this one started from."""
    has_model = config.init_from and not lacks_model(Path(config.init_from))
    return of_preloaded_run(config) or (
        model_file.read(config.init_from).env_setup if has_model else {}
    )


def of_preloaded_run(config: Config) -> dict[str, Any]:
    """Return the setup in which the preloaded data was collected.

    Only a run's folder records it.
    """
    has_model = config.preload and Path(config.preload, files.MODEL).is_file()
    return model_file.read(config.preload).env_setup if has_model else {}


def match_preloaded_data(loop: Loop) -> None:
    """Have the env normalise its observations as the preloaded ones were."""
    config = loop.config
    if not (config.env or config.wrappers):
        return
    setup = of_preloaded_run(config)
    if "statistics" in setup:
        try:
            loop.player.statistics.adopt(setup["statistics"])
        except EnvError:
            raise RunError(
                f"this env and that of {config.preload} do not have the same NormalizeObservation "
                "wrappers, so the data does not look like the env. Give both the same wrappers."
            ) from None
    elif any(table["of"] == "obs_rms" for table in loop.player.statistics.current()):
        raise RunError(
            f"{config.preload} has no statistics for this env's NormalizeObservation, so its "
            "observations are not scaled like the env's. Remove that wrapper, or preload the "
            "folder of a run that had it."
        )


def settings_of(agent: DQN) -> dict[str, Any]:
    """Return the settings with which an env suits the agent."""
    recorded = upgraded(agent.env_setup.get("settings", {}))
    settings = {name: recorded[name] for name in (*SETTINGS, *ATARI_SETTINGS) if name in recorded}
    shape = agent.observation_space.shape or ()
    # An Atari game stacks its own frames. Any other env's stack follows from the shapes.
    depth = shape[0] if shape[1:] == (84, 84) else 1
    return {"frame_stack": depth, "mask_key": agent.config.mask_key} | settings


def env_kwargs_for(agent: DQN, env: Any) -> dict[str, Any]:
    """Return the keyword arguments that the agent trained with, if this is its own env."""
    name = anchored({"env": env}, Path())["env"] if isinstance(env, str) else user_code.name_of(env)
    kwargs = agent.env_setup.get("env_kwargs", {})
    if redacted("env", name) != agent.env_setup.get("env") or not kwargs:
        return {}
    if name == NAMELESS or any(map(DIGEST.fullmatch, texts_in(kwargs))):
        raise RunError(
            f"the agent was trained with env_kwargs {kwargs}, which cannot be taken for granted "
            "here. Give env_kwargs yourself, or env_kwargs={} for none."
        )
    return kwargs


def factory_for(agent: DQN, config: Config, given: Any) -> EnvFactory:
    """Return an env with those of the agent's wrappers that it does not have already."""
    is_trusted = isinstance(agent.env_setup, OwnSetup)

    def wants_wrapper(name: str, layers: list[Any]) -> bool:
        kind = name.rpartition(":")[2].partition("#")[0]
        if kind in [type(layer).__name__ for layer in layers] or name in ONLY_WATCHING:
            return False
        if not (is_trusted or name in HARMLESS_WRAPPERS):
            raise RunError(
                f"the agent was trained behind the wrapper {name}, and a model file never runs "
                "code. Wrap the env in it yourself, or name it in wrappers=[...]."
            )
        return True

    return EnvFactory(config, given, wants_wrapper=wants_wrapper)
