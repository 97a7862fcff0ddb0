"""What learns from a memory: DQN, and the rule that it learns by."""

from .dqn import DQN
from .explorers import Explorer
from .policy import Policy
from .rules import Rule

__all__ = ["DQN", "Explorer", "Policy", "Rule"]
