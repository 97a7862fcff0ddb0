"""`relive presets`."""

import argparse

from ...configs.listing import in_full, overview


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command's own arguments."""
    parser.add_argument("name", nargs="?", help="show this one in full")


def run(arguments: argparse.Namespace) -> None:
    """List the presets, or show one in full."""
    print(in_full(arguments.name) if arguments.name else overview())
