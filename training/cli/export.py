"""`relive export`."""

import argparse
from pathlib import Path

from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command's own arguments."""
    parser.add_argument("run", metavar="DIR", type=Path, help="a run's folder, or a model file")
    parser.add_argument("--out", metavar="FILE", type=Path, required=True, help=".onnx or .pt2")
    flags.add_trust(parser)


def run(arguments: argparse.Namespace) -> None:
    """Write an agent as a file that gives its Q-values without Relive."""
    from ...agents.export import SETUP
    from ..runs import models

    agent = models.load_agent(arguments.run, "cpu", arguments.trust)
    agent.export(arguments.out)
    print(f"Wrote {arguments.out}. It takes a batch of observations and gives their Q-values.")
    if agent.config.recurrent:
        print(
            f"It also takes a state of {agent.config.recurrent_units} floats for each, which is "
            "zeros at an episode's start, and gives the next state."
        )
    if agent.env_setup.get("settings", {}).get("wrappers") or agent.env_setup.get("statistics"):
        print(f"Give it observations as the run's wrappers did. Its metadata has them, as {SETUP}.")
