"""Building each piece of a run, from its config and from the objects that `train` was given."""

import dataclasses
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from ..agents import DQN, Explorer, Rule, model_file
from ..agents.dqn import Encoder
from ..agents.explorers import EpsilonGreedy, Persistent, RandomOpenings
from ..configs import Config, ConfigError
from ..configs.privacy import NAMELESS
from ..configs.relevance import CONVOLUTIONS
from ..memory import Prioritized, ReplayMemory, saving
from ..memory.hindsight import InfoLayout
from ..wrappers.capturing import is_a_game
from ..wrappers.vector import VectorCapture
from . import checkpoint, env_setup, models, preloading, schedules, user_code
from .callbacks.base import Callback, require_known_hooks
from .envs import sharing
from .envs.factory import EnvFactory, EnvFunction, make_captured, require_one_env
from .envs.goals import GoalFunctions, goal_functions
from .envs.masks import require_masks_read
from .envs.player import Player, first_seeds
from .errors import RunError
from .loop import Loop
from .sampling import Sampler
from .schedules import AGENT, DEMONSTRATIONS, ENVS, MEMORY, generator, seed_of

SEAMS: dict[str, type] = {"rule": Rule, "explorer": Explorer}


@dataclasses.dataclass(frozen=True)
class UserObjects:
    """The objects from Python that stand in for the names in a config."""

    env: EnvFunction | gym.Env | None = None
    eval_env: EnvFunction | gym.Env | None = None
    test_env: EnvFunction | gym.Env | None = None
    baselines: dict[str, Any] | None = None
    network: Encoder = None
    rule: Rule | None = None
    explorer: Explorer | None = None
    callbacks: list[Any] | None = None
    info_layout: InfoLayout | None = None  # The learner's, for its actors.


def objects_and_names(
    arguments: dict[str, Any], callbacks: Any
) -> tuple[UserObjects, dict[str, Any]]:
    """Split `train`'s arguments into its Python objects, and what a config says of each."""
    objects: dict[str, Any] = {}
    names: dict[str, Any] = {}
    for key, value in arguments.items():
        if key == "baselines" and value is not None:
            if not isinstance(value, Mapping):
                raise TypeError(f'baselines must be a dict, as {{"mine": rule}}, not {value!r:.80}')
            objects[key] = dict(value)
            names[key] = {k: user_code.name_of(f) if callable(f) else f for k, f in value.items()}
        elif isinstance(value, str | dict):
            names[key] = value
        elif value is not None:
            objects[key] = value
            names[key] = _name_of(key, value)
    if callbacks is not None:
        is_single = isinstance(callbacks, Callback | str | dict | type)
        objects["callbacks"] = [callbacks] if is_single else list(callbacks)
        names["callbacks"] = list(map(_name_of_callback, objects["callbacks"]))
    return UserObjects(**objects), names


def _name_of(key: str, value: Any) -> str | dict[str, Any]:
    if kind := SEAMS.get(key):
        if not isinstance(value, kind):
            raise TypeError(
                f"{key} must be an instance of a subclass of {kind.__name__}, such as "
                f"My{kind.__name__}(), not {value!r}"
            )
        return user_code.name_of_instance(value)
    if key != "network" and not callable(value):
        require_one_env(value, f"{key} is")
    return user_code.name_of(value)


def _name_of_callback(callback: Any) -> str | dict[str, Any]:
    if isinstance(callback, str | dict):
        return callback
    if not isinstance(callback, Callback):
        raise TypeError(
            f"each callback must be an instance of a subclass of relive.training.Callback, such as "
            f"MyCallback(), not {callback!r}"
        )
    return user_code.name_of_callback(callback)


def _users(key: str, config: Config, objects: UserObjects) -> Any:
    """Return the user's rule or explorer: the object, or one made from its name, or None."""
    given, entry = getattr(objects, key), getattr(config, key)
    if given is not None or not entry:
        return given
    with torch.random.fork_rng(devices=[]):  # It may draw weights of its own.
        torch.default_generator.manual_seed(config.seed)
        made = user_code.make(entry, key)
    if not isinstance(made, SEAMS[key]):
        kind = f"relive.agents.{SEAMS[key].__name__}"
        raise RunError(f"{user_code.name_in(entry)} must be a subclass of {kind}")
    return made


# The memory


def open_memory(
    config: Config, saved: checkpoint.Checkpoint | None, resume: bool, stack: ExitStack
) -> ReplayMemory:
    """Return the checkpoint's memory, or an empty one. `stack` lets go of its directory."""
    if saved:
        memory = checkpoint.read_memory(saved.path, config.memory_directory)
    else:
        if resume and config.memory_directory:  # The run was killed before its first checkpoint.
            saving.discard_frames(Path(config.memory_directory))
        memory = new_memory(config)
    if memory.disk:
        stack.callback(memory.disk.unlock)
    return memory


def new_memory(config: Config, stream: int = MEMORY) -> ReplayMemory:
    """Return an empty memory."""
    directory = config.memory_directory if stream == MEMORY else ""
    try:
        return ReplayMemory(
            config.capacity,
            n_step=config.n_step,
            gamma=config.gamma,
            prioritized=config.prioritized and Prioritized(config.alpha, config.beta),
            seed=seed_of(config, stream),
            compact=config.compact,
            directory=directory or None,
        )
    except FileExistsError:
        raise RunError(
            f"{directory} already holds a memory. Give --memory-directory another folder."
        ) from None


def new_sampler(
    config: Config, memory: ReplayMemory, agent: DQN, goals: GoalFunctions | None
) -> Sampler:
    """Return the sampler of `memory`, and of a second memory if there are demonstrations."""
    shown = [new_memory(config, DEMONSTRATIONS)] if config.demonstration_share else []
    return Sampler(config, [memory, *shown], agent.observation_space, goals)


# The envs


def training_factory(config: Config, objects: UserObjects) -> EnvFactory:
    """Return what makes each copy of the env that trains."""
    if config.offline and not config.env:
        return EnvFactory(config, preloading.stand_in(config))
    needs_copies = config.num_envs > 1 or config.async_envs
    env: Any = objects.env
    if (isinstance(env, gym.Env) and needs_copies) or is_a_game(env):
        return EnvFactory(config, sharing.copier(env))
    return EnvFactory(config, objects.env)


def new_player(
    config: Config, objects: UserObjects, memory: ReplayMemory, stack: ExitStack
) -> tuple[Player, GoalFunctions | None]:
    """Return a player whose envs fill `memory`, and for hindsight their goal functions."""
    rng = generator(config, ENVS)
    factory = training_factory(config, objects)
    goals = None

    def find_goals(copies: Any) -> None:
        nonlocal goals
        if config.hindsight:
            goals = goal_functions(copies, factory, memory, stack)
            copies.set_attr("info_layout", goals.info_layout)

    env = make_captured(factory, memory, first_seeds(rng, config.num_envs), find_goals)
    stack.callback(env.close)
    if config.hindsight and not goals:
        raise RunError("hindsight needs an env with goals, and an Atari game has none")
    return Player(env, rng, config.mask_key), goals


# The agent


def new_agent(config: Config, objects: UserObjects, env: VectorCapture) -> DQN:
    """Return an untrained agent for a vector env."""
    network = objects.network
    return DQN(
        env.single_observation_space,
        env.single_action_space,
        config,
        seed=seed_of(config, AGENT),
        device=config.device,
        network=user_code.find_network(config.network) if network is None else network,
        rule=_users("rule", config, objects),
    )


def with_networks_name(config: Config, agent: DQN) -> Config:
    """Name a network from Python by its layers, so that reports can tell it from others."""
    if config.network != NAMELESS:
        return config
    encoder: Any = agent.online.encoder
    return dataclasses.replace(config, network=user_code.name_of_network(encoder.module))


def require_convolutions(agent: DQN, typed: dict[str, Any]) -> None:
    """Refuse a setting of the convolutions in a network that has none."""
    if not any(weight.ndim > 2 for weight in agent.online.parameters()):
        for key in filter(typed.get, CONVOLUTIONS.split()):
            raise ConfigError(f"{key} does nothing, as the observation has no image. Leave it out.")


def new_explorer(config: Config, objects: UserObjects, actor: int | None = None) -> Explorer:
    """Return the user's explorer, or else the built-in one for the run or for one of its actors."""
    if (own := _users("explorer", config, objects)) is not None:
        return own
    epsilon = partial(schedules.epsilon, config)
    if actor is not None:
        epsilon = partial(schedules.actor_epsilon, config, actor)
    if config.random_opening and not config.ensemble:
        return RandomOpenings(epsilon, config.random_opening)
    if config.epsilon_hold > 1 or config.ensemble:
        return Persistent(epsilon, config.epsilon_hold, config.ensemble)
    return EpsilonGreedy(epsilon, uses_noise=True)


def users_baselines(config: Config, objects: UserObjects) -> dict[str, Any]:
    """Return the function of each baseline."""
    given = {k: f for k, f in (objects.baselines or {}).items() if callable(f)}
    names = config.baselines.items()
    return {k: given[k] if k in given else user_code.find(name, "baselines") for k, name in names}


def users_callbacks(config: Config, objects: UserObjects) -> list[Callback]:
    """Return those from Python, and make those that the config names."""
    callbacks = []
    for number, entry in enumerate(config.callbacks):
        name = user_code.name_in(entry)
        if not name.startswith(NAMELESS):
            callback = user_code.make(entry, "callback")
        elif objects.callbacks:
            callback = objects.callbacks[number]
        else:
            raise RunError(
                f"the callback {name.removeprefix(NAMELESS).strip()} came from Python. Pass it "
                "again, as train(callbacks=[...]). To go on without it, give callbacks=[]."
            )
        if not isinstance(callback, Callback):
            raise RunError(f"{name} must be a subclass of relive.training.Callback")
        require_known_hooks(callback)
        _require_no_originals(callback, objects)
        callbacks.append(callback)
    return callbacks


def _require_no_originals(callback: Callback, objects: UserObjects) -> None:
    """Refuse a callback that holds the user's rule or network, of which the run has a copy."""
    places = {"run.agent.rule": objects.rule, "run.agent.online.encoder.module": objects.network}
    for place, original in places.items():
        layers = {id(layer) for layer in getattr(original, "modules", tuple)()}
        if any(id(value) in layers for value in vars(callback).values()):
            raise RunError(
                f"{type(callback).__name__} holds a module that the run trains a copy of, so it "
                f"would change and see nothing. In its hooks, use {place} instead."
            )


def start(loop: Loop) -> None:
    """Give a new run its first weights, episodes and transitions."""
    config, player = loop.config, loop.player
    require_masks_read(player.env)
    if config.init_from:
        try:
            weights, setup = models.weights_in(config.init_from)
            models.require_same_meaning(config.init_from, loop.agent)
            model_file.give_weights(weights, loop.agent, config.init_from)
        except (ValueError, FileNotFoundError) as error:
            raise RunError(f"cannot start from init_from: {error}") from None
        if "statistics" in setup and config.has_an_env:
            player.statistics.adopt(setup["statistics"])
    elif config.preload:
        env_setup.match_preloaded_data(loop)
    player.start()
    loop.explorer.reset(np.ones(player.count, bool))
    if config.preload:
        preloading.preload(loop.sampler.memories[-1], player.env, config)
