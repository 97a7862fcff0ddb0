"""The argument parser of every command."""

import argparse
from typing import Any, NoReturn

from ...configs import synonyms
from ...configs.values import nearest


def flag_of(setting: str) -> str:
    """Such as `--learning-rate` for `learning_rate`."""
    return "--" + setting.replace("_", "-")


class Parser(argparse.ArgumentParser):
    """Says what is wrong in one line, without the page of usage."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        arguments, unknown = super().parse_known_args(args, namespace)
        if unknown and unknown[0].startswith("--"):
            flag = unknown[0].partition("=")[0]
            self.error(f"{flag} is no flag. {self._hint_for(flag)}")
        return arguments, unknown

    def _hint_for(self, flag: str) -> str:
        ours, note = synonyms.find(flag)
        if ours and flag_of(ours) in self._option_string_actions:
            return f"Did you mean {flag_of(ours)!r}? {note}".strip()
        if note and not ours:
            return note
        return f"Did you mean {nearest(flag, self._option_string_actions)}?"

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\nSee `{self.prog} --help`.\n")
