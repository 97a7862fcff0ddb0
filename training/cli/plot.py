"""`relive plot`."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command's own arguments."""
    parser.add_argument("runs", metavar="DIR", nargs="+", type=Path)
    parser.add_argument(
        "--out", metavar="FILE", type=Path, help="png, svg or pdf; by default comparison.png"
    )


def run(arguments: argparse.Namespace) -> None:
    """Draw the learning curves of runs in one picture."""
    from ..runs import folder, plots

    out = arguments.out or folder.free_path(Path("comparison.png"), plots.is_ours)
    plots.plot_runs(arguments.runs, out)
    print(f"Wrote {out}")
