"""`train`: from settings to a finished run in a folder."""

import dataclasses
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import gymnasium as gym

from ..agents import Rule
from ..agents.dqn import Encoder
from ..configs import Config
from ..memory import inside
from . import assembling, importing, naming, state
from . import trust as trusting
from .callbacks import Callback
from .envs.recipe import Factory, require_one_env
from .errors import RunError
from .parts import Given
from .result import Result
from .runs import checkpoint, folder, settings
from .runs.metrics import require_free_names
from .runs.summary import in_words
from .session import Session

EnvLike = str | Factory | gym.Env | None


def train(
    env: EnvLike = None,
    preset: str | os.PathLike[str] | None = None,
    *,
    network: Encoder | str = None,
    rule: Rule | str | dict[str, Any] | None = None,
    callbacks: Sequence[Callback | str | dict[str, Any]] | None = None,
    eval_env: EnvLike = None,
    resume: bool = False,
    trust: bool = False,
    quiet: bool = False,
    **overrides: Any,
) -> Result:
    """Train a DQN, and leave the run in the folder `out`.

    Args:
        env: An id, a function that makes one Gymnasium env, or an env. An env is played as it is
            and left open, unless `num_envs` asks for copies of it.
        preset: The name of a preset, or a TOML file. By default the env picks one.
        network: Your own encoder, as for `DQN`. The run trains a copy of it.
        rule: Your own learning rule. The run has a copy of it, as `agent.rule`.
        callbacks: They watch or steer the run, in this order.
        eval_env: The env to validate and score on, if it is not `env`.
        resume: If `out` already holds this run, continue it.
        trust: Let a resume run the code that the run's config names, even if it is not your run.
        quiet: Print nothing but warnings.
        **overrides: Any setting of `Config`, such as `steps=50_000` or `prioritized=True`.

    Returns:
        A `Result` with the agent, the memory, the run's figures and its folder.

    Examples:
        >>> train("CartPole-v1", steps=2_000, out="runs/short", quiet=True)
        Result(env='CartPole-v1', steps=2000, score=..., folder='runs/short')
    """
    importing.refuse_while_importing()
    given, names = _objects_and_names(env, eval_env, network, rule, callbacks)
    overrides |= names
    if resume and not overrides.get("out"):
        raise RunError("resume=True needs out, the folder of the run")
    resume = resume and Path(overrides["out"], folder.CONFIG).exists()
    typed = {}
    if resume:
        config = settings.for_resumed_run(Path(overrides["out"]), preset, overrides, trust)
    else:
        typed = settings.typed_by_user(preset, overrides)
        if isinstance(env, gym.Env) and overrides.get("num_envs", 1) == 1:
            overrides = {"num_envs": 1, "eval_envs": 1} | overrides
        config = settings.for_new_run(preset, overrides)
        settings.require_effect(typed, [config])
    require_free_names(config.log_info, "log_info")
    result = _run(config, given, resume, quiet, typed)
    if not quiet:
        print(f"{in_words(result.summary)}\nThe model, metrics and curves are in {result.folder}")
    return result


def _objects_and_names(
    env: Any, eval_env: Any, network: Any, rule: Any, callbacks: Any
) -> tuple[Given, dict[str, Any]]:
    """The arguments that are Python objects, and what a config says of each argument."""
    objects: dict[str, Any] = {}
    names: dict[str, Any] = {}
    for key, value in {"env": env, "eval_env": eval_env, "network": network, "rule": rule}.items():
        if isinstance(value, str | dict):
            names[key] = value
        elif value is not None:
            objects[key] = value
            names[key] = _name_of(key, value)
    if callbacks is not None:
        is_single = isinstance(callbacks, Callback | str | dict | type)
        objects["callbacks"] = [callbacks] if is_single else list(callbacks)
        names["callbacks"] = list(map(_name_of_callback, objects["callbacks"]))
    return Given(**objects), names


def _name_of(key: str, value: Any) -> Any:
    if key == "rule":
        if not isinstance(value, Rule):
            raise TypeError(f"rule must be an instance of a Rule, such as MyRule(), not {value!r}")
        return naming.name_of_rule(value)
    if key != "network" and not callable(value):
        require_one_env(value, f"{key} is")
    return naming.name_of(value)


def _name_of_callback(callback: Any) -> Any:
    if isinstance(callback, str | dict):
        return callback
    if not isinstance(callback, Callback):
        raise TypeError(
            f"each callback must be an instance of a subclass of relive.training.Callback, such as "
            f"MyCallback(), not {callback!r}"
        )
    return naming.name_of_callback(callback)


def _run(config: Config, given: Given, resume: bool, quiet: bool, typed: dict[str, Any]) -> Result:
    began = time.monotonic()
    saved = None
    with ExitStack() as stack:
        if resume:
            lock = stack.enter_context(folder.locked(Path(config.out)))
            saved = _read_checkpoint(Path(config.out), config)
        elif config.out:
            folder.require_unused(Path(config.out), config.memory_directory)
        if saved:
            memory = checkpoint.read_memory(saved.path, config.memory_directory)
        else:
            if resume and config.memory_directory:
                inside.discard_unsaved_frames(Path(config.memory_directory))
            memory = assembling.new_memory(config)
        stack.callback(inside.release_directory, memory)
        run = assembling.new_run(config, given, memory, stack)
        run.clock_zero = began
        assembling.require_convolutions(run, {key: typed[key] for key in typed if typed[key]})
        examiner = assembling.new_examiner(run, given)
        session = Session(run, examiner, assembling.users_callbacks(config, given), quiet)
        if saved:
            state.restore(run, saved)
        else:
            assembling.start(run)
        if resume:
            planned_steps = saved.settings["steps"] if saved else config.steps
            folder.reopen(folder.still_owned(lock), run.config, run.step, planned_steps)
        else:  # Only now, so that bad input leaves no folder behind.
            run.folder = run.folder if config.out else folder.new_folder(config)
            lock = stack.enter_context(folder.locked(run.folder))
            folder.require_unused(run.folder, config.memory_directory)
        run.lock = lock
        trusting.remember(run.config)
        folder.write_config(run.own_folder(), run.config)
        summary = session.finish(resume)
    return Result(run.agent, run.memory, summary, run.folder)


def _read_checkpoint(path: Path, config: Config) -> checkpoint.Checkpoint | None:
    """None if the run was killed before it saved one."""
    if not (path / folder.CHECKPOINT).exists():
        if any((path / name).exists() for name in (folder.SUMMARY, folder.MODEL)):
            raise RunError(
                f"{path} has no {folder.CHECKPOINT} to go on from. To train it anew, run its "
                f"{folder.CONFIG}. To start from its weights, give it as init_from."
            )
        if not folder.holds_our_config(path):
            raise RunError(
                f"{path} is not a run's folder. To train from its config, give that file."
            )
        return None
    saved = checkpoint.read(path / folder.CHECKPOINT)
    settings.require_same(dataclasses.asdict(config), saved.settings, str(saved.path))
    step = saved.state["counters"]["step"]
    if config.steps <= step - config.num_envs:
        raise RunError(f"{path} is already at step {step:,}. Give --steps the new total.")
    return saved
