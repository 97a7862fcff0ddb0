"""`relive plot`."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command's own arguments."""
    parser.add_argument("runs", metavar="DIR", nargs="+", type=Path)
    parser.add_argument(
        "--out", metavar="FILE", type=Path, default="comparison.png", help="png, svg or pdf"
    )


def run(arguments: argparse.Namespace) -> None:
    """Draw the learning curves of runs in one picture."""
    from ..runs.plots import plot_runs

    plot_runs(arguments.runs, arguments.out)
    print(f"Wrote {arguments.out}")
