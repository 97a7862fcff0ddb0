"""`relive reproduce`."""

import argparse
from pathlib import Path

from . import flags
from .sweep import add_where, where


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command's own arguments."""
    parser.add_argument("name", help="classic, minatar, der or dopamine")
    parser.add_argument("--table", type=Path, help="add scores to this CSV, and skip its runs")
    parser.add_argument("--repeat", action="store_true", help="run those in the table too")
    add_where(parser)


def run(arguments: argparse.Namespace) -> int:
    """Run a study of published baselines, and report on it."""
    from ..studies.reproduce import reproduce

    folder = arguments.folder or Path("runs", arguments.name)
    settings = flags.given_settings(arguments)
    return reproduce(
        arguments.name, settings, folder, arguments.table, arguments.repeat, where(arguments)
    )
