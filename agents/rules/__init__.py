"""Learning rules. Each answers one question: what is the loss of this batch?"""

from ...configs import AgentConfig
from .base import Rule
from .categorical import Categorical
from .cloning import Cloning
from .conservative import Conservative
from .mean import Mean
from .quantile import Quantile

__all__ = ["Rule"]


def built_in_rule(config: AgentConfig) -> Rule:
    """The rule that the settings ask for."""
    if config.cloning:
        return Cloning()
    rule = _rule_for_the_head(config)
    return Conservative(rule, config.conservative) if config.conservative else rule


def _rule_for_the_head(config: AgentConfig) -> Rule:
    if config.distribution == "categorical":
        return Categorical(config.double)
    if config.distribution == "quantile":
        return Quantile(config.double, config.huber_threshold)
    return Mean(config.double, config.loss, config.huber_threshold)
