"""Putting a run together from its config and from the objects that `train` was given."""

import dataclasses
import warnings
import weakref
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from ..agents import model_file
from ..agents.networks.encoders import Custom, has_picture
from ..configs import Config
from ..memory import Prioritized, ReplayMemory
from . import env_setup, importing, naming
from .actors.loop import ApeX
from .callbacks import Callback
from .envs import building, sharing
from .envs.goals import goal_functions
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
_trained = weakref.WeakValueDictionary[int, torch.Tensor]()  # Users' parameters, by their ids.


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
    env = building.make_captured(recipe, memory, first_seeds(rng, config.num_envs))
    stack.callback(env.close)
    agent = new_agent(config, given, env)
    if not (config.threads or has_picture(agent.observation_space)):
        threads = min(threads, sides)
    config = dataclasses.replace(config, threads=threads)
    stack.enter_context(torch_settings(max(1, threads // sides), config.seed))
    run = Run(config, agent, memory, ReplayablePlayer(env, rng, config.mask_key))
    run.source = _new_source(run, recipe, stack)
    run.loop = _new_loop(run, given)
    stack.callback(run.loop.close)
    return run


def _new_loop(run: Run, given: Given) -> Loop:
    if run.config.actors:
        return ApeX(run, given)
    if run.config.offline:
        return Offline(run)
    return Overlap(run) if run.config.overlap else Loop(run)


def _new_source(run: Run, recipe: Recipe, stack: ExitStack) -> Source:
    config = run.config
    memories = [run.memory]
    if config.demonstration_share:
        memories.append(new_memory(config, DEMONSTRATIONS))
    functions = goal_functions(run.player.env, recipe, stack) if config.hindsight else None
    return new_source(config, memories, run.agent.observation_space, functions)


def start(run: Run) -> None:
    """Give a new run its first weights, episodes and transitions."""
    config = run.config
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


def watch_for_reuse(run: Run, stack: ExitStack, is_new: bool) -> None:
    """A user's network and rule are trained in place, so a second run does not start afresh."""
    encoder = run.agent.online.encoder
    modules: dict[str, nn.Module] = {"rule": run.agent.rule}
    if isinstance(encoder, Custom):
        modules["network"] = encoder
    learning = {name: [p for p in m.parameters() if p.requires_grad] for name, m in modules.items()}
    for name, parameters in learning.items():
        if is_new and any(id(parameter) in _trained for parameter in parameters):
            warnings.warn(
                f"An earlier run has already trained this {name} in place. This run starts from "
                f"those weights, and changes the earlier run's agent too. For separate runs, give "
                f"each a new {name} or a copy.deepcopy of an untrained one.",
                stacklevel=1,
            )

    @stack.callback
    def remember() -> None:
        if run.counters.updates:
            _trained.update({id(p): p for parameters in learning.values() for p in parameters})


def users_callbacks(config: Config, given: Given) -> list[Callback]:
    """Those from Python, and those that the config names."""
    callbacks = []
    for number, entry in enumerate(config.callbacks):
        name = importing.name_in(entry)
        if not name.startswith(NAMELESS):
            callbacks.append(importing.make(entry, "callback"))
            if not isinstance(callbacks[-1], Callback):
                raise RunError(f"{name} must be a subclass of relive.training.Callback")
        elif given.callbacks:
            callbacks.append(given.callbacks[number])
        else:
            warnings.warn(
                f"The callback {name.removeprefix(NAMELESS).strip()} came from Python, so this run "
                "goes without it. To keep it, pass it again as train(callbacks=[...]).",
                stacklevel=1,
            )
    return callbacks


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
    if config.eval_env or config.eval_env_kwargs:
        env_setup.record(run)
        with Examiner(recipe).player(run.agent, generator(config, EVALUATION), 1):
            return Examiner(recipe)
    return Examiner(recipe, run.player if _is_the_only_copy(run, recipe) else None)


def _is_the_only_copy(run: Run, recipe: Recipe) -> bool:
    if run.config.num_envs > 1 or recipe.is_atari:
        return False
    if run.config.eval_envs == 1 or run.config.async_envs:
        return run.config.eval_envs == 1
    try:
        building.another_copy(recipe, run.player.env.unwrapped.envs[0]).close()
    except sharing.SharedEnv:
        return True
    return False
