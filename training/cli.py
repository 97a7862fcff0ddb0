"""The `relive` command. Each subcommand imports what it needs only when it runs."""

import argparse
import os
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from ..configs.values import nearest
from . import flags
from .errors import RunError, Stopped, describe

EXPECTED = (RunError, ValueError, TypeError, OSError, MemoryError)


class Parser(argparse.ArgumentParser):
    """Says what is wrong in one line, without the page of usage."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        arguments, unknown = super().parse_known_args(args, namespace)
        if unknown and unknown[0].startswith("--"):
            flag = unknown[0].partition("=")[0]
            self.error(
                f"{flag} is no flag. Did you mean {nearest(flag, self._option_string_actions)}?"
            )
        return arguments, unknown

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\nSee `{self.prog} --help`.\n")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _warn_once(set())
            return arguments.command(arguments) or 0
    except KeyboardInterrupt as stop:
        print(str(stop) or "Interrupted.", file=sys.stderr)
        return 128 + (stop.signal_number if isinstance(stop, Stopped) else 2)
    except BrokenPipeError:
        return 1
    except Exception as error:
        if os.environ.get("RELIVE_DEBUG"):
            raise
        hint = "" if isinstance(error, EXPECTED) else "\nSet RELIVE_DEBUG=1 for the traceback."
        print(f"error: {describe(error)}{hint}", file=sys.stderr)
        return 1


def _warn_once(seen: set[str]) -> Any:
    def show(message: Warning | str, *where: Any) -> None:
        if str(message) not in seen:
            seen.add(str(message))
            plain = re.sub(r"\x1b\[\d+m(WARN: )?", "", str(message))  # Gymnasium colours its own.
            print(f"warning: {plain}", file=sys.stderr)

    return show


def _parser() -> Parser:
    parser = Parser(prog="relive", description="Train, score and compare DQN agents.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: Any, usage: str | None = None) -> argparse.ArgumentParser:
        about = command.__doc__
        sub = commands.add_parser(
            name, help=about, description=about, usage=usage, prog=f"relive {name}"
        )
        sub.set_defaults(command=command)
        return sub

    sub = add("train", _train, "relive train [PRESET or FILE.toml] [--resume DIR] [settings]")
    sub.add_argument("preset", nargs="?", help="see `relive presets`; by default the env picks one")
    sub.add_argument("--resume", metavar="DIR", help="continue this run; --steps takes it further")
    flags.add_settings(sub)

    sub = add("presets", _presets)
    sub.add_argument("name", nargs="?", help="show this one in full")

    sub = add("check", _check, "relive check ENV [--preset NAME] [settings]")
    sub.add_argument("env", metavar="ENV")
    sub.add_argument("--preset", help="a preset or a TOML file; by default the env picks one")
    flags.add_settings(sub, without=("env",))

    sub = add("eval", _eval)
    sub.add_argument("run", metavar="DIR", type=Path)
    sub.add_argument("--episodes", metavar="N", help="by default as in the run's own evaluation")
    sub.add_argument("--epsilon", metavar="X", help="by default as in the run's own evaluation")
    sub.add_argument("--seed", metavar="N", help="by default the run's own")
    sub.add_argument("--device", default="auto")
    sub.add_argument("--video", metavar="FILE", type=Path, help="record an episode as .gif or .mp4")

    sub = add("plot", _plot)
    sub.add_argument("runs", metavar="DIR", nargs="+", type=Path)
    sub.add_argument(
        "--out", metavar="FILE", type=Path, default="comparison.png", help="png, svg or pdf"
    )
    _add_studies(add)
    return parser


def _add_studies(add: Any) -> None:
    sweep = add("sweep", _sweep, "relive sweep [FILE.toml] [--presets ...] [--envs ...] [settings]")
    sweep.add_argument(
        "file", nargs="?", type=Path, help="presets, envs, seeds, [vary], [settings]"
    )
    sweep.add_argument("--presets", nargs="+", help="by default each env picks one")
    sweep.add_argument("--envs", nargs="+", help="ids, or classic, minatar, atari-100k, atari-57")
    sweep.add_argument("--seeds", nargs="+", type=int, help="by default 0 1 2")
    sweep.add_argument("--vary", action="append", metavar="KEY=LIST", help="as n_step=[1,3]")
    reproduce = add("reproduce", _reproduce)
    reproduce.add_argument("name", help="classic, minatar, der or dopamine")
    reproduce.add_argument("--table", type=Path, help="add scores to this CSV, and skip its runs")
    reproduce.add_argument("--repeat", action="store_true", help="run those in the table too")
    for sub in (sweep, reproduce):
        sub.add_argument("--out", dest="folder", type=Path, help="by default under runs/")
        sub.add_argument("--jobs", type=int, help="runs at a time; by default as the cores allow")
        sub.add_argument("--ray", metavar="ADDRESS", help="run on this Ray cluster")
        sub.add_argument("--gpus", type=float, default=0, help="on Ray, each run's share of a GPU")
        sub.add_argument(
            "--dry-run", action="store_true", help="only estimate time, memory and disk"
        )
        flags.add_setting(sub, "threads", "CPU threads for each run; by default 1")
        flags.add_setting(sub, "device")
    flags.add_settings(sweep, without=("env", "seed", "out", "threads", "device"))

    report = add("report", _report)
    report.add_argument("source", metavar="DIR", type=Path, help="of runs; or a table of scores")
    report.add_argument("--out", metavar="DIR", type=Path, help="by default the same folder")


def _train(arguments: argparse.Namespace) -> None:
    """Train an agent. With no arguments, on CartPole."""
    from .folder import read_config
    from .run import train

    settings = flags.given_settings(arguments)
    if arguments.resume is not None:
        if "out" in settings:
            raise RunError("a run resumes in its own folder. Leave --out away, or copy the folder.")
        read_config(Path(arguments.resume))
        settings |= {"out": arguments.resume, "resume": True}
    train(preset=arguments.preset, **settings)


def _presets(arguments: argparse.Namespace) -> None:
    """List the presets, or show one in full."""
    from ..configs.listing import in_full, overview

    print(in_full(arguments.name) if arguments.name else overview())


def _check(arguments: argparse.Namespace) -> int:
    """Play an env through the real pipeline, and name its faults."""
    from .check import check
    from .settings import for_new_run

    return int(not check(for_new_run(arguments.preset, flags.given_settings(arguments))))


def _eval(arguments: argparse.Namespace) -> None:
    """Score a saved agent, and record it playing."""
    from .scoring import score_run

    given = {"eval_episodes": arguments.episodes, "eval_epsilon": arguments.epsilon}
    given |= {"seed": arguments.seed, "device": arguments.device}
    settings = {key: flags.parse(key, text) for key, text in given.items() if text is not None}
    score_run(arguments.run, settings, arguments.video)


def _plot(arguments: argparse.Namespace) -> None:
    """Draw the learning curves of runs in one picture."""
    from .plots import plot_runs

    plot_runs(arguments.runs, arguments.out)
    print(f"Wrote {arguments.out}")


def _sweep(arguments: argparse.Namespace) -> int:
    """Run presets x envs x seeds. Run again, it does only what is left."""
    from .studies import plan, sweep

    spec = plan.read_file(arguments.file) if arguments.file else {}
    spec |= {
        key: given for key in ("presets", "envs", "seeds") if (given := getattr(arguments, key))
    }
    spec["settings"] = spec.get("settings", {}) | flags.given_settings(arguments)
    spec["vary"] = spec.get("vary", {}) | dict(map(flags.parse_list, arguments.vary or ()))
    return sweep.run(plan.jobs(**spec), arguments.folder or Path("runs/sweep"), _where(arguments))


def _reproduce(arguments: argparse.Namespace) -> int:
    """Run a study of published baselines, and report on it."""
    from .studies.reproduce import reproduce

    folder = arguments.folder or Path("runs", arguments.name)
    where, settings = _where(arguments), flags.given_settings(arguments)
    return reproduce(arguments.name, settings, folder, arguments.table, arguments.repeat, where)


def _where(arguments: argparse.Namespace) -> Any:
    from .studies.sweep import Where

    return Where(arguments.jobs, arguments.ray, arguments.gpus, arguments.dry_run)


def _report(arguments: argparse.Namespace) -> None:
    """Write one page that sets the scores of runs beside the published ones."""
    from .studies import report, scores

    source = arguments.source
    rows = scores.read_table(source) if source.is_file() else scores.collect(source)
    report.write(rows, arguments.out or (source.parent if source.is_file() else source))


if __name__ == "__main__":
    sys.exit(main())
