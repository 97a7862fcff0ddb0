"""The `relive` command. Each subcommand imports torch only once it runs."""

import argparse
import io
import os
import re
import statistics
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ..configs.listing import in_full, overview
from . import flags
from .errors import RunError, Stopped, describe
from .flags import Parser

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
    for name, (command, add_arguments) in COMMANDS.items():
        about = command.__doc__
        own = commands.add_parser(name, help=about, description=about, prog=f"relive {name}")
        own.set_defaults(command=command)
        add_arguments(own)
    return parser


def _train_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "relive train [PRESET or FILE.toml] [--resume DIR] [settings]"
    parser.add_argument(
        "preset", nargs="?", help="see `relive presets`; by default the env picks one"
    )
    parser.add_argument(
        "--resume", metavar="DIR", help="continue this run; --steps takes it further"
    )
    flags.add_trust(parser)
    flags.add_settings(parser)


def _train(arguments: argparse.Namespace) -> None:
    """Train an agent. With no arguments, on CartPole."""
    from .files import read_config
    from .trainer import train

    settings = flags.given_settings(arguments)
    if arguments.resume is not None:
        if "out" in settings:
            raise RunError("a run resumes in its own folder. Leave --out away, or copy the folder.")
        read_config(Path(arguments.resume))
        settings |= {"out": arguments.resume, "resume": True}
    train(preset=arguments.preset, trust=arguments.trust, **settings)


def _presets_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", help="show this one in full")


def _presets(arguments: argparse.Namespace) -> None:
    """List the presets, or show one in full."""
    print(in_full(arguments.name) if arguments.name else overview())


def _check_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "relive check ENV [--preset NAME] [settings]"
    parser.add_argument("env", metavar="ENV")
    parser.add_argument("--preset", help="a preset or a TOML file; by default the env picks one")
    flags.add_settings(parser, without=("env",))


def _check(arguments: argparse.Namespace) -> int:
    """Play an env through the real pipeline, and name its faults."""
    from .envs.checking import check
    from .settings import for_new_run

    is_sound = check(for_new_run(arguments.preset, flags.given_settings(arguments)))
    return 0 if is_sound else 1


ENVS = ("env", "eval_env", "test_env")
# The setting behind each flag.
SETTINGS = {
    "env": "test_env",
    "env_kwargs": "test_env_kwargs",
    "episodes": "eval_episodes",
    "epsilon": "eval_epsilon",
    "max_steps": "eval_max_steps",
    "log_info": "log_info",
    "seed": "test_seed",
    "device": "device",
}


def _eval_arguments(parser: argparse.ArgumentParser) -> None:
    as_in_run = "by default as in the run's own evaluation"
    parser.add_argument("run", metavar="DIR", type=Path, help="a run's folder, or a model file")
    parser.add_argument("--env", metavar="ENV", help="score on this env, with the run's wrappers")
    parser.add_argument("--env-kwargs", metavar="TABLE", help="its keyword arguments")
    parser.add_argument("--episodes", metavar="N", help=as_in_run)
    parser.add_argument("--epsilon", metavar="X", help=as_in_run)
    parser.add_argument("--max-steps", metavar="N", help="cut episodes at this length")
    parser.add_argument("--log-info", metavar="LIST", help="keys of info to report")
    parser.add_argument(
        "--seed", metavar="N", help="chooses the episodes; by default the run's test_seed"
    )
    parser.add_argument("--device", default="auto")
    flags.add_trust(parser)
    parser.add_argument(
        "--video", metavar="FILE", type=Path, help="record an episode as .gif or .mp4"
    )


def _eval(arguments: argparse.Namespace) -> None:
    """Score a saved agent, and record it playing."""
    from . import files, models, video
    from .evaluation import count_cuts, info_means
    from .system import torch_settings

    given = {key: getattr(arguments, flag) for flag, key in SETTINGS.items()}
    settings = {key: flags.parse(key, text) for key, text in given.items() if text is not None}
    code = ["wrappers", *(() if "test_env" in settings else ENVS)]
    agent = models.load_agent(arguments.run, settings["device"], arguments.trust, code)
    evaluator = _evaluator(arguments.run, agent, settings)
    config = evaluator.factory.config
    if not (config.eval_episodes or arguments.video):
        raise RunError("there are no episodes to play. Give --episodes a number above 0.")
    with torch_settings(config.threads or 1, config.seed):
        if arguments.video:
            total = video.record_video(agent, evaluator.factory, arguments.video)
            print(f"Wrote {arguments.video}, an episode with return {total:.6g}")
        episodes = evaluator.score(agent, evaluator.test_seeds(config.eval_episodes))
    if returns := [episode.total_reward for episode in episodes]:
        print(
            f"{config.env}{f' with {config.env_kwargs}' * bool(config.env_kwargs)}: "
            f"mean {statistics.fmean(returns):.6g} over {len(returns)} "
            f"{'identical ' * evaluator.is_fixed}episodes, "
            f"from {min(returns):.6g} to {max(returns):.6g} (epsilon {config.eval_epsilon:g})"
        )
        for line in files.score_details(
            info_means(episodes, config.log_info), count_cuts(episodes)
        ):
            print(line)


def _evaluator(source: Path, agent: Any, settings: dict[str, Any], render: bool = False) -> Any:
    """Return an evaluator with the run's settings, or with those that a lone model holds."""
    from ..configs.privacy import NAMELESS
    from . import files, models
    from .envs.factory import EnvFactory
    from .evaluation import Evaluator, evaluator_for

    path = models.folder_of(source)
    if path is None:
        if "test_env" not in settings:
            raise RunError(
                f"{source} is not one of the model*.safetensors files in a run's folder, so its "
                "env is unknown. Name the env to play with --env."
            )
        names = {"test_env_kwargs": "env_kwargs"}
        env = settings.pop("test_env")
        return evaluator_for(agent, env, {names.get(k, k): v for k, v in settings.items()})
    own = files.read_config(path).for_test()
    kwargs = {} if "test_env" in settings else files.read_config(path).test_env_kwargs
    settings["test_env_kwargs"] = kwargs | settings.get("test_env_kwargs", {})
    config = files.read_config(path, **settings).for_test()
    if not config.env:
        raise RunError("this run learned offline, without an env. Name one with --env.")
    if config.env == NAMELESS:
        raise RunError("this run's env came from Python. Name it with --env file.py:callable.")
    if own.env_kwargs and not config.env_kwargs:
        print(
            f"The run's env had {own.env_kwargs}. This one has none, unless you give --env-kwargs."
        )
    return Evaluator(EnvFactory(config, render=render))


def _explain_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="DIR", type=Path, help="a run's folder")
    parser.add_argument("--env", metavar="ENV", help="the run's env, if it came from Python")
    parser.add_argument("--log-info", metavar="LIST", help="keys of info to show for each step")
    flags.add_trust(parser)


def _explain(arguments: argparse.Namespace) -> None:
    """Write a page that shows the worst, a typical and the best test episode, step by step."""
    from . import explaining, files, models
    from .system import torch_settings

    files.read_config(arguments.run)
    code = ["wrappers", *(() if arguments.env else ENVS)]
    agent = models.load_agent(arguments.run, "cpu", arguments.trust, code)
    given = {"test_env": arguments.env, "log_info": arguments.log_info}
    settings = {key: flags.parse(key, text) for key, text in given.items() if text is not None}
    if arguments.env:
        settings["test_env_kwargs"] = files.read_config(arguments.run).for_test().env_kwargs
    evaluator = _evaluator(arguments.run, agent, settings | {"async_envs": False}, render=True)
    with torch_settings(1, 0):
        page, steps = explaining.explain(agent, evaluator, arguments.run, evaluator.config.log_info)
    print(f"Wrote {page}, and its steps as {steps}")


def _play_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="DIR", type=Path, help="a run's folder")
    parser.add_argument("--seat", metavar="N", type=int, default=0, help="yours; 0 moves first")
    parser.add_argument("--env", metavar="ENV", help="the run's game, if it came from Python")
    flags.add_trust(parser)


def _play(arguments: argparse.Namespace) -> None:
    """Play a turn-based game against an agent."""
    from . import matches, models

    agent = models.load_agent(arguments.run, "cpu", arguments.trust, () if arguments.env else ENVS)
    if "players" not in agent.env_setup:
        raise RunError(f"{arguments.run} is no run of a game. `relive explain` shows it playing.")
    settings = {"test_env": arguments.env} if arguments.env else {}
    with _evaluator(arguments.run, agent, settings).factory.make() as env:
        matches.play_in_the_terminal(env.unwrapped, agent, arguments.seat)


def _compare_arguments(parser: argparse.ArgumentParser) -> None:
    about = "a run, or a folder of runs, whose seeds are grouped by their settings"
    parser.add_argument("runs", metavar="DIR", nargs="+", type=Path, help=about)


def _compare(arguments: argparse.Namespace) -> None:
    """Say whether runs, settings or baselines really differ, on their common test episodes."""
    from .studies.comparing import compare

    print(compare(arguments.runs))


def _export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="DIR", type=Path, help="a run's folder, or a model file")
    parser.add_argument("--out", metavar="FILE", type=Path, required=True, help=".onnx or .pt2")
    flags.add_trust(parser)


def _export(arguments: argparse.Namespace) -> None:
    """Write an agent as a file that acts without Relive."""
    from ..agents.export import describe_onnx
    from . import models

    agent = models.load_agent(arguments.run, "cpu", arguments.trust)
    agent.export(arguments.out)
    print(f"Wrote {arguments.out}, and checked it against the agent.")
    is_onnx = arguments.out.suffix.lower() == ".onnx"
    units = agent.config.recurrent_units
    state = f" and a state of {units} floats" * agent.config.recurrent
    print(
        describe_onnx(agent)
        if is_onnx
        else f"It takes observations{state}, and gives Q-values{state}."
    )


def _plot_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="DIR", nargs="+", type=Path)
    parser.add_argument(
        "--out", metavar="FILE", type=Path, help="png, svg or pdf; by default comparison.png"
    )


def _plot(arguments: argparse.Namespace) -> None:
    """Draw the learning curves of runs in one picture."""
    from . import files, plots

    out = arguments.out or files.free_path(Path("comparison.png"), plots.is_ours)
    plots.plot_runs(arguments.runs, out)
    print(f"Wrote {out}")


def _sweep_arguments(parser: argparse.ArgumentParser) -> None:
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


def _sweep(arguments: argparse.Namespace) -> int:
    """Train every combination of presets, envs, seeds and settings, and skip finished runs."""
    from .studies import plan, sweep

    spec = plan.read_file(arguments.file) if arguments.file else {}
    for key in ("presets", "envs", "seeds"):
        if given := getattr(arguments, key):
            spec[key] = given
    spec["settings"] = spec.get("settings", {}) | flags.given_settings(arguments)
    spec["vary"] = spec.get("vary", {}) | dict(map(flags.parse_list, arguments.vary or ()))
    return sweep.run(plan.jobs(**spec), arguments.folder or Path("runs/sweep"), where(arguments))


def add_where(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that say where the runs of a study go."""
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
    """Return what those arguments say."""
    from .studies.sweep import Where

    return Where(arguments.jobs, arguments.ray, arguments.gpus, arguments.dry_run)


def _reproduce_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="classic, minatar, der or dopamine")
    parser.add_argument("--table", type=Path, help="add scores to this CSV, and skip its runs")
    parser.add_argument("--repeat", action="store_true", help="run those in the table too")
    add_where(parser)


def _reproduce(arguments: argparse.Namespace) -> int:
    """Run a study of published baselines, and report on it."""
    from .studies.reproduce import reproduce

    folder = arguments.folder or Path("runs", arguments.name)
    settings = flags.given_settings(arguments)
    return reproduce(
        arguments.name, settings, folder, arguments.table, arguments.repeat, where(arguments)
    )


def _report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="DIR", type=Path, help="a folder of runs, or a CSV of scores"
    )
    parser.add_argument("--out", type=Path, help="a folder or an HTML file; by default beside it")


def _report(arguments: argparse.Namespace) -> None:
    """Write one page that compares runs with each other and with published scores."""
    from .studies import report, scores

    source = arguments.source
    rows = scores.read_table(source) if source.is_file() else scores.collect(source)
    report.write(rows, arguments.out or (source.parent if source.is_file() else source))


COMMANDS = {
    "train": (_train, _train_arguments),
    "presets": (_presets, _presets_arguments),
    "check": (_check, _check_arguments),
    "eval": (_eval, _eval_arguments),
    "compare": (_compare, _compare_arguments),
    "explain": (_explain, _explain_arguments),
    "play": (_play, _play_arguments),
    "export": (_export, _export_arguments),
    "plot": (_plot, _plot_arguments),
    "sweep": (_sweep, _sweep_arguments),
    "reproduce": (_reproduce, _reproduce_arguments),
    "report": (_report, _report_arguments),
}

if __name__ == "__main__":
    sys.exit(main())
