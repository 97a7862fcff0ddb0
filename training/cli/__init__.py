"""The `relive` command. Each subcommand is a file, which imports torch only once it runs."""

import io
import os
import re
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from ..errors import RunError, Stopped, describe
from . import check, eval, export, plot, presets, report, reproduce, sweep, train
from .parser import Parser

COMMANDS = (train, presets, check, eval, export, plot, sweep, reproduce, report)
EXPECTED = (RunError, ValueError, TypeError, OSError, MemoryError)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code.

    Args:
        argv: The words after `relive`. By default, those of this process.

    Examples:
        >>> main(["presets"])
        atari ...
        0
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows would write a file in its code page.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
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
    parser.add_argument("--version", action="version", version=f"relive {version('relive-rl')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in COMMANDS:
        name = module.__name__.rpartition(".")[2]
        about = module.run.__doc__
        own = commands.add_parser(name, help=about, description=about, prog=f"relive {name}")
        own.set_defaults(command=module.run)
        module.add_arguments(own)
    return parser
