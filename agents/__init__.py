"""What learns from a memory: DQN and its family."""

from .dqn import DQN

__all__ = ["DQN"]
