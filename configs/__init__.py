"""The typed settings of a run, and one TOML preset per published protocol."""

from .files import load
from .schema import AgentConfig, Config
from .values import ConfigError

__all__ = ["AgentConfig", "Config", "ConfigError", "load"]
