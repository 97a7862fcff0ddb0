"""`relive train`."""

import argparse
from pathlib import Path

from ..errors import RunError
from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command's own arguments."""
    parser.usage = "relive train [PRESET or FILE.toml] [--resume DIR] [settings]"
    parser.add_argument(
        "preset", nargs="?", help="see `relive presets`; by default the env picks one"
    )
    parser.add_argument(
        "--resume", metavar="DIR", help="continue this run; --steps takes it further"
    )
    flags.add_trust(parser)
    flags.add_settings(parser)


def run(arguments: argparse.Namespace) -> None:
    """Train an agent. With no arguments, on CartPole."""
    from ..entry import train
    from ..runs.folder import read_config

    settings = flags.given_settings(arguments)
    if arguments.resume is not None:
        if "out" in settings:
            raise RunError("a run resumes in its own folder. Leave --out away, or copy the folder.")
        read_config(Path(arguments.resume))
        settings |= {"out": arguments.resume, "resume": True}
    train(preset=arguments.preset, trust=arguments.trust, **settings)
