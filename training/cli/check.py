"""`relive check`."""

import argparse

from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command's own arguments."""
    parser.usage = "relive check ENV [--preset NAME] [settings]"
    parser.add_argument("env", metavar="ENV")
    parser.add_argument("--preset", help="a preset or a TOML file; by default the env picks one")
    flags.add_settings(parser, without=("env",))


def run(arguments: argparse.Namespace) -> int:
    """Play an env through the real pipeline, and name its faults."""
    from ..envs.checking import check
    from ..runs.settings import for_new_run

    is_sound = check(for_new_run(arguments.preset, flags.given_settings(arguments)))
    return 0 if is_sound else 1
