"""The Q-network and its parts: encoders for each kind of observation, and dense layers."""

from .q_network import QNetwork

__all__ = ["QNetwork"]
