"""Relive: exact replay memory for any Gymnasium env, with a reference DQN.

Its parts are `relive.memory`, `relive.wrappers`, `relive.agents`, `relive.training` and
`relive.configs`. This file installs as `relive` itself.
"""

from importlib.metadata import version

__version__ = version("relive-rl")
