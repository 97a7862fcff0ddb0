"""What follows from the seed and the step alone, so that a resumed run continues it."""

import math

import numpy as np

from ..configs.schema import Config, ScheduleConfig


def linear(start: float, end: float, steps: int, step: int) -> float:
    """Return the value on a line from `start` at step 0 to `end` at `steps`, where it stays."""
    return start + (end - start) * min(max(step / steps, 0.0), 1.0)


def exponential(start: float, end: float, steps: int, step: int) -> float:
    """Return a value whose distance to `end` shrinks by a factor of e every `steps`."""
    return end + (start - end) * math.exp(-max(step, 0) / steps)


def epsilon(config: ScheduleConfig, step: int) -> float:
    """Return the chance of a random action."""
    if config.random_warmup and step < config.learning_starts:
        return 1.0
    decay = linear if config.epsilon_decay == "linear" else exponential
    since = step - config.epsilon_delay
    return decay(config.epsilon_start, config.epsilon_end, config.epsilon_steps, since)


def actor_epsilon(config: Config, actor: int, step: int) -> float:
    """Return Ape-X's epsilon: 0.4 for the first actor, and 0.4 ** 8 for the last."""
    if config.random_warmup and step < config.learning_starts:
        return 1.0
    return config.actor_epsilon ** (1 + 7 * actor / max(1, config.actors - 1))


def beta(config: Config, step: int) -> float:
    """Return the exponent of the importance weights."""
    if not config.beta_steps:
        return config.beta
    start = config.learning_starts
    return linear(config.beta, 1.0, max(1, config.beta_steps - start), step - start)


def learning_rate(config: Config, step: int) -> float:
    """Return the optimizer's step size, in a run that has a schedule for it."""
    return linear(config.learning_rate, config.learning_rate_end, config.learning_rate_steps, step)


def last_reset(config: Config, step: int) -> int:
    """Return the step at which the latest reset of the network fell due, or 0.

    It is made one step later, so that a validation or the run's end still finds a trained agent.
    """
    if not config.reset_every:
        return 0
    due = (
        min(step - config.num_envs, config.reset_until or step)
        // config.reset_every
        * config.reset_every
    )
    return due if due > config.learning_starts else 0


def horizon(config: Config, step: int) -> tuple[int, float]:
    """Return BBF's annealed n_step and gamma (Schwarzer et al. 2023). Each reset starts them again.

    Both n_step and 1 - gamma change by a constant factor a step.
    """
    # A reset follows the updates of its step.
    began = max(config.learning_starts, last_reset(config, step - config.num_envs))
    share = linear(0.0, 1.0, config.anneal_steps, step - began)
    n_step = config.n_step_start ** (1 - share) * config.n_step**share
    gamma = 1 - (1 - config.gamma_start) ** (1 - share) * (1 - config.gamma) ** share
    return round(n_step), gamma


def updates_due(config: ScheduleConfig, before: int, after: int) -> int:
    """Return the updates that fall due between two step counts."""
    bursts = times_due(config.update_every, max(before, config.learning_starts), after)
    return bursts * config.updates_per_burst


def times_due(period: int, before: int, after: int) -> int:
    """Return how many multiples of `period` were passed, however many envs stepped at once."""
    return after // period - before // period if period and after > before else 0


ENVS, MEMORY, AGENT, VALIDATION, EVALUATION, CALLBACKS, ACTING, DEMONSTRATIONS = range(8)
AUGMENTATION, RESETS, ACTORS, BASELINE, PLAY_OFF = range(8, 13)


def generator(config: Config, *stream: int) -> np.random.Generator:
    """Return a new generator, at the start of a stream."""
    return np.random.default_rng(np.random.SeedSequence(config.seed, spawn_key=stream))


def seed_of(config: Config, *stream: int) -> int:
    """Return a seed for a part that makes its own generator."""
    return int(generator(config, *stream).integers(2**63))
