"""Making a run's env and agent, from its config and from the objects that `train` was given."""

import dataclasses
from typing import Any

import gymnasium as gym
import torch

from ..agents import DQN, Rule
from ..configs import Config
from ..memory.goals import InfoLayout
from . import importing, logged_env
from .envs import sharing
from .envs.recipe import Recipe
from .errors import RunError
from .randomness import AGENT, seed_of


@dataclasses.dataclass(frozen=True)
class Given:
    """The objects from Python that stand in for the names in a config."""

    env: Any = None
    eval_env: Any = None
    network: Any = None
    rule: Rule | None = None
    callbacks: list[Any] | None = None
    info_layout: InfoLayout | None = None  # The learner's, for its actors.


def training_recipe(config: Config, given: Given) -> Recipe:
    """How to make each copy of the env that trains."""
    if config.offline and not config.env:
        return Recipe(config, logged_env.stand_in(config))
    needs_copies = config.num_envs > 1 or config.async_envs
    if isinstance(given.env, gym.Env) and needs_copies:
        return Recipe(config, sharing.copier(given.env))
    return Recipe(config, given.env)


def new_agent(config: Config, given: Given, env: Any) -> DQN:
    """An untrained agent for a vector env."""
    return DQN(
        env.single_observation_space,
        env.single_action_space,
        config,
        seed=seed_of(config, AGENT),
        device=config.device,
        network=importing.find_network(config.network) if given.network is None else given.network,
        rule=_named_rule(config) if given.rule is None else given.rule,
    )


def _named_rule(config: Config) -> Rule | None:
    if not config.rule:
        return None
    with torch.random.fork_rng(devices=[]):  # The rule may draw weights of its own.
        torch.default_generator.manual_seed(config.seed)
        rule = importing.make(config.rule, "rule")
    if not isinstance(rule, Rule):
        raise RunError(f"{importing.name_in(config.rule)} must be a subclass of relive.agents.Rule")
    return rule
