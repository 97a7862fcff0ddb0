"""`evaluate`: the returns of an agent on any env that suits it."""

from pathlib import Path
from typing import Any

import gymnasium as gym

from ..agents import DQN
from ..configs import Config, ConfigError
from ..configs.files import anchored, users_settings
from ..memory import checks
from . import env_setup
from .envs.recipe import Factory, Recipe, require_one_env
from .evaluation import Examiner, warn_of_cuts
from .importing import NAMELESS
from .randomness import EVALUATION, generator


def evaluate(
    agent: DQN,
    env: str | Factory | gym.Env,
    episodes: int = 10,
    seed: int = 0,
    *,
    epsilon: float = 0.0,
    **settings: Any,
) -> list[float]:
    """Play fresh episodes, and return the env's own return for each. The agent does not change.

    The env is stacked, wrapped and normalised as the agent's was in training.

    Args:
        agent: A `DQN`, such as `result.agent` or `DQN.load(folder)`.
        env: An id, a function that makes one env, or an env, which is left open.
        episodes: How many to play.
        seed: Decides the episodes. With a run's own settings, they are its final evaluation's.
        epsilon: The chance of a random action.
        **settings: Any setting of the env or the score, such as `env_kwargs` or `eval_max_steps`.

    Examples:
        >>> env = gym.make("CartPole-v1")
        >>> untrained = DQN(env.observation_space, env.action_space, seed=0)
        >>> len(evaluate(untrained, env, episodes=3))
        3
    """
    if not isinstance(agent, DQN):
        raise TypeError(
            f"evaluate needs a DQN, such as result.agent or DQN.load(folder), not {agent!r:.80}"
        )
    if settings.get("log_info"):
        raise ConfigError("evaluate gives only the returns. Use `relive eval --log-info`.")
    examiner = examiner_for(agent, env, settings | {"seed": seed, "eval_epsilon": epsilon})
    config = examiner.recipe.config
    played = examiner.score(
        agent, generator(config, EVALUATION), checks.count("episodes", episodes)
    )
    warn_of_cuts(played)
    return [episode.total_reward for episode in played]


def examiner_for(agent: DQN, env: Any, settings: dict[str, Any]) -> Examiner:
    """One for an agent that comes without its run's config."""
    given = None if isinstance(env, str) else env
    if given is not None and not callable(given):
        require_one_env(given, "evaluate was given")
    if isinstance(given, gym.Env):
        settings = settings | {"eval_envs": 1, "async_envs": False}
    named = settings | {"env": env if given is None else NAMELESS}
    config = Config(**env_setup.settings_of(agent) | anchored(users_settings(named), Path()))
    if "wrappers" in settings:
        return Examiner(Recipe(config, given))
    return Examiner(env_setup.recipe_for(agent, config, given))
