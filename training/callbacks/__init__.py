"""All that happens beside the loop. The built-in callbacks use the same hooks as a user's."""

from .base import Callback

__all__ = ["Callback"]
