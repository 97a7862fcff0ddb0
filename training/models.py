"""Finding the agent in a run's folder, whether the run has finished or not."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..agents import DQN, model_file
from ..configs.privacy import NAMELESS
from ..memory import ReplayMemory
from . import checkpoint, files, trust, user_code
from .envs.factory import EnvFactory, make_captured
from .errors import RunError
from .migrations import lacks_model


def folder_of(source: Path) -> Path | None:
    """The run's folder that `source` is or lies in. None for a model file that lies elsewhere."""
    if not source.is_file():
        files.read_config(source)
        return source
    is_in_run = source.name.startswith("model") and (source.parent / files.CONFIG).is_file()
    return source.parent if is_in_run else None


def load_agent(source: Path, device: str, trusts: bool, also: Sequence[str] = ()) -> DQN:
    """Load the agent in a run's folder or a model file, with any network that its config names.

    `also` are the other settings whose code the caller is going to run.
    """
    path = folder_of(source)
    if path is None:
        return DQN.load(source, device=device)
    config = files.read_config(path)
    if config.network.startswith(NAMELESS):
        raise RunError(
            "this run's network came from Python and has no name to import. Load the agent there, "
            f"with DQN.load({str(source)!r}, network=...), and call evaluate or agent.export."
        )
    if not trusts:
        needed = ["network", *also, *(("env", "wrappers") if lacks_model(source) else ())]
        trust.require(config, dict.fromkeys(needed), path)
    network = user_code.find_network(config.network)
    if not lacks_model(source):
        return DQN.load(source, device=device, network=network)
    env = make_captured(EnvFactory(config), ReplayMemory(1), [0])
    env.close()
    spaces = env.single_observation_space, env.single_action_space
    agent = DQN(*spaces, dataclasses.replace(config, rule=""), device=device, network=network)
    model_file.give_weights(weights_in(source)[0], agent, str(source))
    return agent


def weights_in(source: str | Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The weights and the `env_setup` of a model file or a run's folder."""
    if lacks_model(Path(source)):
        return checkpoint.read(Path(source, files.CHECKPOINT)).state["agent"]["online"], {}
    model = model_file.read(source)
    return model.weights, model.env_setup
