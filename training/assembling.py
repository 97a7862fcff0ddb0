"""Putting a run together from its config and from the objects that `train` was given."""

import dataclasses
import warnings
from contextlib import ExitStack
from typing import Any

from ..agents import model_file
from ..agents.networks.encoders import has_picture
from ..configs import Config, ConfigError
from ..configs.relevance import CONVOLUTIONS
from ..memory import Prioritized, ReplayMemory
from . import env_setup, importing, naming
from .actors.loop import ApeX
from .callbacks.base import Callback, require_known_hooks
from .envs import building, sharing
from .envs.goals import goal_functions
from .envs.masks import require_masks_read
from .envs.player import first_seeds
from .envs.recipe import Recipe
from .envs.replaying import ReplayablePlayer
from .errors import RunError
from .evaluation import Examiner, scored_config
from .importing import NAMELESS
from .loop import Loop
from .offline import Offline
from .overlap import Overlap
from .parts import Given, new_agent, training_recipe
from .preloading import preload
from .process import torch_settings, usable_cores
from .randomness import DEMONSTRATIONS, ENVS, EVALUATION, MEMORY, generator, seed_of
from .run import Run
from .runs import models
from .sources import Source, new_source

MOST_THREADS = 8  # A batch of 32 images has no work for more.


def new_memory(config: Config, stream: int = MEMORY) -> ReplayMemory:
    """The empty memory of a run."""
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


def new_run(config: Config, given: Given, memory: ReplayMemory, stack: ExitStack) -> Run:
    """A run that is yet to be started or restored. `stack` closes its env and resets torch."""
    sides = 2 if config.overlap else 1  # Acting and learning each get half of the threads.
    threads = config.threads or min(sides * MOST_THREADS, usable_cores())
    rng = generator(config, ENVS)
    recipe = training_recipe(dataclasses.replace(config, threads=max(1, threads // sides)), given)
    goals = []

    def find_goals(copies: Any) -> None:
        if config.hindsight:
            goals.append(goal_functions(copies, recipe, memory, stack))
            copies.set_attr("info_layout", goals[0].info_layout)

    env = building.make_captured(recipe, memory, first_seeds(rng, config.num_envs), find_goals)
    stack.callback(env.close)
    agent = new_agent(config, given, env)
    if not (config.threads or has_picture(agent.observation_space)):
        threads = min(threads, sides)
    config = dataclasses.replace(config, threads=threads)
    stack.enter_context(torch_settings(max(1, threads // sides), config.seed))
    run = Run(config, agent, memory, ReplayablePlayer(env, rng, config.mask_key))
    if config.hindsight and not goals:
        raise RunError("hindsight needs an env with goals, and an Atari game has none")
    run.source = _new_source(run, (goals[0].reward, goals[0].terminated) if goals else None)
    layout = goals[0].info_layout if goals else None
    run.loop = _new_loop(run, dataclasses.replace(given, info_layout=layout))
    stack.callback(run.loop.close)
    return run


def _new_loop(run: Run, given: Given) -> Loop:
    if run.config.actors:
        return ApeX(run, given)
    if run.config.offline:
        return Offline(run)
    return Overlap(run) if run.config.overlap else Loop(run)


def _new_source(run: Run, functions: Any) -> Source:
    config = run.config
    memories = [run.memory]
    if config.demonstration_share:
        memories.append(new_memory(config, DEMONSTRATIONS))
    return new_source(config, memories, run.agent.observation_space, functions)


def start(run: Run) -> None:
    """Give a new run its first weights, episodes and transitions."""
    config = run.config
    require_masks_read(run.player.env)
    if config.network == NAMELESS:  # Only now is there a module to tell it from others by.
        encoder: Any = run.agent.online.encoder
        run.config = dataclasses.replace(config, network=naming.name_of_network(encoder.module))
    if config.init_from:
        _initialize_from(run, config.init_from)
    elif config.preload:
        env_setup.match_preloaded_data(run)
    run.player.start()
    if config.preload:
        preload(run.source.memories[-1], run.player.env, config)


def _initialize_from(run: Run, source: str) -> None:
    try:
        weights, setup = models.weights_in(source)
        model_file.give_weights(weights, run.agent, source)
    except (ValueError, FileNotFoundError) as error:
        raise RunError(f"cannot start from init_from: {error}") from None
    if "statistics" in setup:
        run.player.statistics.adopt(setup["statistics"])


def require_convolutions(run: Run, typed: dict[str, Any]) -> None:
    """Refuse a setting of the convolutions in a network that has none."""
    if not any(weight.ndim > 2 for weight in run.agent.online.parameters()):
        for key in typed.keys() & CONVOLUTIONS.split():
            raise ConfigError(f"{key} does nothing, as the observation has no image. Leave it out.")


def users_callbacks(config: Config, given: Given) -> list[Callback]:
    """Return those from Python, and make those that the config names."""
    callbacks = []
    for number, entry in enumerate(config.callbacks):
        name = importing.name_in(entry)
        if name.startswith(NAMELESS) and not given.callbacks:
            raise RunError(
                f"the callback {name.removeprefix(NAMELESS).strip()} came from Python. Pass it "
                "again, as train(callbacks=[...]). To go on without it, give callbacks=[]."
            )
        is_given = name.startswith(NAMELESS)
        callback = (
            given.callbacks[number]
            if is_given and given.callbacks
            else importing.make(entry, "callback")
        )
        if not isinstance(callback, Callback):
            raise RunError(f"{name} must be a subclass of relive.training.Callback")
        require_known_hooks(callback)
        _require_no_originals(callback, given)
        callbacks.append(callback)
    return callbacks


def _require_no_originals(callback: Callback, given: Given) -> None:
    """Refuse a callback that holds the user's rule or network, of which the run has a copy."""
    places = {"run.agent.rule": given.rule, "run.agent.online.encoder.module": given.network}
    for place, original in places.items():
        layers = {id(layer) for layer in getattr(original, "modules", tuple)()}
        if any(id(value) in layers for value in vars(callback).values()):
            raise RunError(
                f"{type(callback).__name__} holds a module that the run trains a copy of, so it "
                f"would change and see nothing. In its hooks, use {place} instead."
            )


def new_examiner(run: Run, given: Given) -> Examiner:
    """Whatever would keep the run from being scored is found here, before any training."""
    config = scored_config(run.config)
    if not config.has_an_env:
        return Examiner(Recipe(config))  # It will be asked for no episode.
    if config.eval_env:
        recipe = Recipe(config, given.eval_env)
    else:
        recipe = dataclasses.replace(training_recipe(run.config, given), config=config)
    if not (config.eval_episodes or config.validate_every):
        return Examiner(recipe)
    if recipe.is_atari and run.player.is_atari and not config.eval_env:
        return Examiner(recipe)
    is_alone = run.config.num_envs == 1 and not (run.config.async_envs or run.player.is_atari)
    own = run.player.env.unwrapped.envs[0] if is_alone else None
    if config.eval_env or config.eval_env_kwargs:
        env_setup.record(run)
        with Examiner(recipe).player(run.agent, generator(config, EVALUATION), 1):
            pass
        is_disturbed = own and not recipe.is_atari and building.is_disturbed(own, recipe)
        return Examiner(recipe, disturbed=run.player if is_disturbed else None)
    loggers = run.player.env.unwrapped.get_attr("wrappers_that_log")[0]
    if loggers and not (own and loggers == ["Monitor"]):
        warnings.warn(
            f"The env's {loggers[0]} writes to a file, and evaluation plays this env too, so that "
            "log is no true training curve. metrics.jsonl has one. Otherwise set num_envs=1 and "
            "give an eval_env without that wrapper.",
            stacklevel=1,
        )
    if run.config.num_envs > 1:
        return Examiner(recipe)
    # A second Monitor would empty the first one's file.
    must_borrow = config.eval_envs == 1 or (own and (loggers or building.is_disturbed(own, recipe)))
    return Examiner(recipe, run.player if must_borrow else None)
    if run.config.eval_envs == 1 or run.config.async_envs:
        return run.config.eval_envs == 1
    try:
        building.another_copy(recipe, run.player.env.unwrapped.envs[0]).close()
    except sharing.SharedEnv:
        return True
    return False
