"""Finding the agent in a run's folder, whether the run has finished or not."""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..agents import DQN, model_file
from ..agents.networks.encoders import leaf_spaces
from ..agents.networks.images import holds_pixels
from ..configs.privacy import NAMELESS
from ..memory import ReplayMemory
from ..memory.nest import leaves
from . import checkpoint, files, trust, user_code
from .envs.factory import EnvFactory, make_captured
from .errors import RunError
from .migrations import lacks_model


def folder_of(source: Path) -> Path | None:
    """Return the run's folder that `source` is or lies in.

    None for a model file that lies elsewhere.
    """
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


# The settings that decide what a network's weights mean.
NETWORK = """scaling action_bins max_joint_actions ensemble dueling distribution atoms value_min
    value_max noisy recurrent recurrent_units layer_norm hidden convolutions impala_width
    impala_pool spectral_norm same_padding pixel_offset pixel_scale frame_differences
    shared_bias board_head""".split()  # noqa: SIM905


def network_settings(source: str) -> dict[str, Any]:
    """Return the settings with which a run can start from a model, if it can be read."""
    with suppress(ValueError, OSError, RunError):  # Starting from it will name the fault.
        if lacks_model(Path(source)):
            return {key: getattr(files.read_config(Path(source)), key) for key in NETWORK}
        model = model_file.read(source)
        depth = model.env_setup.get("frame_stack")
        stack = {"frame_stack": depth} if depth else {}
        return {key: getattr(model.config, key) for key in NETWORK} | stack
    return {}


def require_same_meaning(source: str, agent: DQN) -> None:
    """Refuse weights that fit the agent's shapes, but would give it other values or actions."""
    if lacks_model(Path(source)):
        return
    model = model_file.read(source)
    model_file.require_fit(model.weights, agent.online.state_dict(), source)
    keys = ["distribution", "pixel_offset", "pixel_scale", "frame_differences", "same_padding"]
    for key in keys + ["value_min", "value_max"] * (agent.config.distribution == "categorical"):
        if (theirs := getattr(model.config, key)) != getattr(agent.config, key):
            raise ValueError(f"{source} was trained with {key} {theirs!r}. Leave {key} out.")
    spaces = model.observation_space, agent.observation_space
    pixels = [list(map(holds_pixels, leaves(leaf_spaces(space)))) for space in spaces]
    if model.action_space != agent.action_space or pixels[0] != pixels[1]:
        raise ValueError(
            f"{source} was trained on {spaces[0]} and {model.action_space}, whose bounds give its "
            "weights another meaning. Give the env those spaces."
        )


def weights_in(source: str | Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the weights and the `env_setup` of a model file or a run's folder."""
    if lacks_model(Path(source)):
        return checkpoint.read(Path(source, files.CHECKPOINT)).state["agent"]["online"], {}
    model = model_file.read(source)
    return model.weights, model.env_setup
