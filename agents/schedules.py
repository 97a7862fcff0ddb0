"""Values that follow the step count, and nothing else, so that a resumed run continues them."""

import math

from ..configs.schema import Config, ScheduleConfig


def linear(start: float, end: float, steps: int, step: int) -> float:
    return start + (end - start) * min(max(step / steps, 0.0), 1.0)


def exponential(start: float, end: float, steps: int, step: int) -> float:
    """The distance to `end` shrinks by a factor of e every `steps`."""
    return end + (start - end) * math.exp(-max(step, 0) / steps)


def epsilon(config: ScheduleConfig, step: int) -> float:
    if config.random_warmup and step < config.learning_starts:
        return 1.0
    decay = linear if config.epsilon_decay == "linear" else exponential
    since = step - config.epsilon_delay
    return decay(config.epsilon_start, config.epsilon_end, config.epsilon_steps, since)


def beta(config: Config, step: int) -> float:
    if not config.beta_steps:
        return config.beta
    start = config.learning_starts
    return linear(config.beta, 1.0, max(1, config.beta_steps - start), step - start)


def times_due(period: int, before: int, after: int) -> int:
    """How many multiples of `period` were passed, however many envs stepped at once."""
    return max(0, after // period - before // period) if period else 0
