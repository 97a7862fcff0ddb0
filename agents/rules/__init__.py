"""Learning rules. Each answers one question: what is the loss of this batch?"""

from ...configs import AgentConfig
from .base import Rule
from .categorical import Categorical
from .mean import Mean
from .quantile import Quantile

__all__ = ["Rule"]


def built_in_rule(config: AgentConfig) -> Rule:
    """The rule that the settings ask for."""
    if config.distribution == "categorical":
        return Categorical(config.double)
    if config.distribution == "quantile":
        return Quantile(config.double, config.huber_threshold)
    return Mean(config.double, config.loss, config.huber_threshold)
