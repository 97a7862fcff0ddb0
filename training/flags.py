"""A flag for every setting. Its value is written as in a TOML file, and checked in the same way."""

import argparse
import tomllib
from typing import Any, Literal, NoReturn, get_args, get_origin

from ..configs import synonyms
from ..configs.listing import defaults_of, settings_by_group
from ..configs.schema import FIELDS
from ..configs.values import ConfigError, nearest

# The settings that `--help` shows.
MAIN = (
    "env", "steps", "seed", "out", "num_envs", "frame_stack", "capacity", "gamma", "n_step",
    "prioritized", "batch_size", "epsilon_steps", "target_every", "learning_rate", "hidden",
)  # fmt: skip
DEFAULTS = (
    "Unless you name a preset, the env picks one, and so the defaults: cartpole, atari, minatar or "
    "general. `relive presets NAME` shows all of its values."
)


def add_settings(parser: argparse.ArgumentParser, without: tuple[str, ...] = ()) -> None:
    """Add a flag for each setting. `--help` shows the main ones, and `--help-all` all."""

    class ShowAll(argparse.Action):
        def __call__(self, *arguments: Any, **options: Any) -> None:
            print(_all_settings(parser.prog, without))
            parser.exit()

    parser.add_argument("--help-all", action=ShowAll, nargs=0, help="list every setting")
    group = parser.add_argument_group("main settings", DEFAULTS)
    for name in dict.fromkeys([*MAIN, *FIELDS]):
        if name not in without:
            add_setting(group, name, "" if name in MAIN else argparse.SUPPRESS)


def _all_settings(command: str, without: tuple[str, ...]) -> str:
    parser = argparse.ArgumentParser(
        usage=f"{command} [settings]", description=DEFAULTS, add_help=False
    )
    for title, names in settings_by_group().items():
        group = parser.add_argument_group(title)
        for name in names:
            if name not in without:
                add_setting(group, name)
    return parser.format_help()


def add_setting(group: Any, name: str, about: str = "") -> None:
    """Add one setting's flag. `about` replaces its help line."""
    field = FIELDS[name]
    options: dict[str, Any] = {"default": argparse.SUPPRESS}
    if field.type is bool:
        options["action"] = argparse.BooleanOptionalAction
    elif get_origin(field.type) is Literal:
        options["metavar"] = "|".join(get_args(field.type))
    else:
        names: dict[Any, str] = {int: "N", float: "X", str: "TEXT", dict: "TABLE", Any: "NAME"}
        options["metavar"] = names.get(field.type, "LIST")
    if about is not argparse.SUPPRESS:
        about = about or f"{field.metadata['help']} (default: {defaults_of(name)})"
        about = about.replace("%", "%%")
    group.add_argument(flag_of(name), help=about, **options)


def add_trust(parser: argparse.ArgumentParser) -> None:
    """Add the flag that lets a stored run's code run."""
    about = "run the code that a stored run's config names, even if the run is not yours"
    parser.add_argument("--trust", action="store_true", help=about)


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the settings whose flags were given."""
    return {key: parse(key, value) for key, value in vars(arguments).items() if key in FIELDS}


def parse(key: str, text: Any) -> Any:
    """Return a flag's text as a value for its setting."""
    kind = FIELDS[key].type
    if not isinstance(text, str) or kind is str or get_origin(kind) is Literal:
        return text
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        pass
    is_bare = not text.startswith(("[", "{"))  # Names need no quotes.
    if is_bare and kind is Any:
        return text
    if is_bare and kind in (tuple[str, ...], tuple[Any, ...]):
        return [word.strip() for word in text.split(",") if word.strip()]
    try:
        return float(text)  # Such as .5, which TOML does not allow.
    except ValueError:
        example = (
            "a number" if kind in (int, float) else "TOML, such as '[64, 64]' or '{a = \"b\"}'"
        )
        raise ConfigError(f"{flag_of(key)} takes {example}, not {text!r}") from None


def parse_list(text: str) -> tuple[str, Any]:
    """Read `n_step=[1, 3]`, with or without the brackets."""
    key, _, values = text.partition("=")
    key = key.strip().replace("-", "_")
    values = values.strip()
    try:
        return key, tomllib.loads(f"v = {values if values[:1] == '[' else f'[{values}]'}")["v"]
    except tomllib.TOMLDecodeError:
        words = values.strip("[]").replace(" ", "").split(",")  # They need no quotes.
        return key, [parse(key, word) if key in FIELDS else word for word in words]


def flag_of(setting: str) -> str:
    """Return a setting's flag, such as `--learning-rate` for `learning_rate`."""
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
