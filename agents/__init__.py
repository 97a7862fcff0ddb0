"""What learns from a memory: DQN, and the rule that it learns by."""

from .dqn import DQN
from .explorers import Explorer
from .rules import Rule

__all__ = ["DQN", "Explorer", "Rule"]
