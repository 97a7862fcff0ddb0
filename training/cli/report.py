"""`relive report`."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command's own arguments."""
    parser.add_argument(
        "source", metavar="DIR", type=Path, help="a folder of runs, or a CSV of scores"
    )
    parser.add_argument("--out", type=Path, help="a folder or an HTML file; by default beside it")


def run(arguments: argparse.Namespace) -> None:
    """Write one page that compares runs with each other and with published scores."""
    from ..studies import report, scores

    source = arguments.source
    rows = scores.read_table(source) if source.is_file() else scores.collect(source)
    report.write(rows, arguments.out or (source.parent if source.is_file() else source))
