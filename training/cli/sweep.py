"""`relive sweep`."""

import argparse
from pathlib import Path
from typing import Any

from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command's own arguments."""
    parser.usage = "relive sweep [FILE.toml] [--presets ...] [--envs ...] [settings]"
    parser.add_argument(
        "file", nargs="?", type=Path, help="presets, envs, seeds, [vary], [settings]"
    )
    parser.add_argument("--presets", nargs="+", help="by default each env picks one")
    parser.add_argument("--envs", nargs="+", help="ids, or classic, minatar, atari-100k, atari-57")
    parser.add_argument("--seeds", nargs="+", type=int, help="by default 0 1 2")
    parser.add_argument("--vary", action="append", metavar="KEY=LIST", help="as n_step=[1,3]")
    add_where(parser)
    flags.add_settings(parser, without=("env", "seed", "out", "threads", "device"))


def run(arguments: argparse.Namespace) -> int:
    """Train every combination of presets, envs, seeds and settings, and skip finished runs."""
    from ..studies import plan, sweep

    spec = plan.read_file(arguments.file) if arguments.file else {}
    for key in ("presets", "envs", "seeds"):
        if given := getattr(arguments, key):
            spec[key] = given
    spec["settings"] = spec.get("settings", {}) | flags.given_settings(arguments)
    spec["vary"] = spec.get("vary", {}) | dict(map(flags.parse_list, arguments.vary or ()))
    return sweep.run(plan.jobs(**spec), arguments.folder or Path("runs/sweep"), where(arguments))


def add_where(parser: argparse.ArgumentParser) -> None:
    """The arguments that say where the runs of a study go."""
    parser.add_argument("--out", dest="folder", type=Path, help="by default under runs/")
    parser.add_argument("--jobs", type=int, help="runs at a time; by default as the cores allow")
    parser.add_argument("--ray", metavar="ADDRESS", help="run on this Ray cluster")
    parser.add_argument("--gpus", type=float, default=0, help="on Ray, each run's share of a GPU")
    parser.add_argument(
        "--dry-run", action="store_true", help="only estimate time, memory and disk"
    )
    flags.add_setting(parser, "threads", "CPU threads for each run; by default 1")
    flags.add_setting(parser, "device")


def where(arguments: argparse.Namespace) -> Any:
    """What those arguments say."""
    from ..studies.sweep import Where

    return Where(arguments.jobs, arguments.ray, arguments.gpus, arguments.dry_run)
