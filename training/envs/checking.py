"""`relive check`: random play through a run's own pipeline, so that both name the same faults."""

import dataclasses
import warnings
from contextlib import closing
from typing import Any

import numpy as np

from ...agents import DQN
from ...configs import Config
from ...memory import ReplayMemory, checks, inside
from .. import importing
from ..errors import EnvWarning, describe
from . import building
from .masks import require_masks_read
from .player import first_seeds
from .recipe import Recipe
from .values import short
from .watching import IGNORED_SEED
from .witness import Witness

STEPS = 600
REPEATED_STEPS = 300
LONGEST_EPISODE = 10_000


def check(config: Config) -> bool:
    """Print a report, and return whether the env is sound."""
    print(f"Checking {config.env}")
    recipe = Recipe(dataclasses.replace(config, async_envs=False, threads=1, rule=""))
    stop = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("ignore", module="gymnasium")  # We say the same, more plainly.
        warnings.simplefilter("always", EnvWarning)
        try:
            _check_pipeline(recipe)
            if not recipe.is_atari:
                _check_seeding(recipe)
        except Exception as error:
            stop.append(f"Training would stop: {describe(error)}")
    faults = [str(warning.message) for warning in caught if warning.category is EnvWarning]
    faults = list({fault.partition(" holds ")[0]: fault for fault in faults}.values()) + stop
    for warning in caught:
        if warning.category is not EnvWarning:
            warnings.warn(warning.message, stacklevel=1)
    for fault in faults:
        print(f"FAULT: {fault}")
    print(f"{len(faults)} fault{'s' * (len(faults) != 1)} found." if faults else "No faults found.")
    return not faults


def _open(recipe: Recipe, memory: ReplayMemory, count: int) -> Any:
    seeds = first_seeds(np.random.default_rng(recipe.config.seed), count)
    return closing(building.make_captured(recipe, memory, seeds))


def _new_agent(env: Any, config: Config) -> DQN:
    spaces = env.single_observation_space, env.single_action_space
    return DQN(*spaces, config, seed=0, network=importing.find_network(config.network))


def _random_play(env: Any, config: Config, steps: int) -> Witness:
    agent = _new_agent(env, config)
    witness = Witness(env, np.random.default_rng(config.seed), config.mask_key)
    witness.start()
    for _ in range(steps):
        witness.step(agent.act(witness.obs, 1.0, mask=witness.mask))
    return witness


def _check_pipeline(recipe: Recipe) -> None:
    config = recipe.config
    count = min(config.num_envs, 2)
    memory = ReplayMemory(STEPS, n_step=config.n_step, gamma=config.gamma, seed=0)
    with _open(recipe, memory, count) as env:
        print(f"Observations: {short(env.single_observation_space)}")
        print(f"Actions:      {short(env.single_action_space)}")
        require_masks_read(env)
        witness = _random_play(env, config, STEPS // count)
        if witness.mask is not None:
            print("Action masks: found, and obeyed")
        if wrong := witness.differences(memory, config):
            raise AssertionError(
                f"the memory differs from what was seen: {wrong}. Please report it."
            )
        if not (recipe.is_atari or any(step.ended for step in witness.seen)):
            _check_that_episodes_end(witness, config)
    size = inside.bytes_per_transition(memory) + inside.PRIORITY_BYTES * config.prioritized
    print(f"Samples:      all {len(memory)} transitions equal what the agent saw, byte for byte")
    print(
        f"Memory:       about {size:,.0f} bytes a transition, so "
        f"{checks.in_units(size * config.capacity)} "
        f"for {config.capacity:,} ({checks.in_units(checks.free_ram())} of RAM is free)"
    )


def _check_that_episodes_end(witness: Witness, config: Config) -> None:
    if witness.env.unwrapped.get_attr("has_time_limit")[0]:
        return
    agent = _new_agent(witness.env, config)
    witness.env.recording = False
    while witness.clock < LONGEST_EPISODE:
        witness.seen.clear()
        if witness.step(agent.act(witness.obs, 1.0, mask=witness.mask)):
            return
    warnings.warn(
        f"No episode ended in {LONGEST_EPISODE:,} steps, so there may be no returns to show. "
        "Set max_episode_steps.",
        EnvWarning,
        stacklevel=1,
    )


def _check_seeding(recipe: Recipe) -> None:
    """The same seeds and actions must give the same steps: again, in a new env, and beside one."""
    config = recipe.config
    plays = []
    for repeats in (2, 1):
        with _open(recipe, ReplayMemory(1), 1) as env:
            env.recording = False
            env.unwrapped.call("call_normalizers", "freeze")
            plays += [_random_play(env, config, REPEATED_STEPS) for _ in range(repeats)]
    if not all(plays[0].saw_the_same_as(other) for other in plays[1:]):
        warnings.warn(IGNORED_SEED, EnvWarning, stacklevel=1)
