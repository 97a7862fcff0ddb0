"""Learning rules. Each answers one question: what is the loss of this batch?"""

from ...configs import AgentConfig
from .base import Rule
from .bootstrap import TDRule
from .distributional import Categorical, Quantile
from .mean import Ensemble, Mean
from .munchausen import Munchausen
from .offline import Cloning, Conservative

__all__ = ["Rule"]


def built_in_rule(config: AgentConfig) -> Rule:
    """Return the rule that the settings ask for."""
    if config.cloning:
        return Cloning()
    # A softmax policy has no best action for a second network to choose.
    rule = _rule_for_the_head(config, config.double and not config.munchausen)
    if config.munchausen:
        rule = Munchausen(rule, config.munchausen, config.temperature, config.online_bonus)
    return Conservative(rule, config.conservative) if config.conservative else rule


def _rule_for_the_head(config: AgentConfig, double: bool) -> TDRule:
    if config.distribution == "categorical":
        return Categorical(double)
    if config.distribution in ("quantile", "implicit"):
        return Quantile(double, config.huber_threshold, config.absolute_errors)
    if config.ensemble:
        return Ensemble(double)
    return Mean(double, config.loss, config.huber_threshold)
