"""`train`: from settings to a finished run."""

import dataclasses
import importlib.util
import os
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..agents import DQN
from ..agents.dqn import Encoder
from ..agents.encoders import has_image
from ..configs import Config
from ..memory import ReplayMemory
from . import folder, importing, settings
from .checkpoint import Checkpoint
from .envs import ATARI_SETTINGS, Factory, is_atari
from .errors import RunError
from .preloading import preload
from .process import torch_settings, usable_cores
from .session import Session
from .summary import in_words
from .trainer import Trainer, new_memory

MOST_THREADS = 8  # A batch of 32 images has no work for more.


@dataclasses.dataclass(frozen=True)
class Result:
    agent: DQN
    memory: ReplayMemory
    summary: dict[str, Any]
    folder: Path


def train(
    env: str | Factory = None,
    preset: str | os.PathLike[str] | None = None,
    *,
    network: Encoder | str = None,
    resume: bool = False,
    quiet: bool = False,
    **overrides: Any,
) -> Result:
    """Train a DQN, and leave the run in the folder `out`.

    Args:
        env: An id, or a function that makes one Gymnasium env.
        preset: The name of a preset, or a TOML file. By default the env picks one.
        network: Your own encoder, as for `DQN`.
        resume: If `out` already holds this run, continue it.
        quiet: Print nothing.
        overrides: Any setting of `Config`, such as `steps=50_000` or `prioritized=True`.
    """
    importing.refuse_while_importing()
    if not (env is None or isinstance(env, str) or callable(env)):
        raise TypeError("give an id or a function that makes the env, such as lambda: MyEnv()")
    for key, given in (("env", env), ("network", network)):
        if given is not None:
            overrides[key] = given if isinstance(given, str) else importing.name_of(given)
    if resume and not overrides.get("out"):
        raise RunError("resume=True needs out, the folder of the run")
    resume = resume and Path(overrides["out"], folder.CONFIG).exists()
    if resume:
        config = settings.for_resumed_run(Path(overrides["out"]), preset, overrides)
    else:
        config = settings.for_new_run(preset, overrides)
    if network is None or isinstance(network, str):
        encoder = importing.find_network(config.network)
    else:
        encoder = network
    return _run(config, env if callable(env) else None, encoder, resume, quiet)


def _run(config: Config, factory: Factory, network: Encoder, resume: bool, quiet: bool) -> Result:
    started, path, saved = time.monotonic(), Path(config.out), None
    if config.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise RunError("tensorboard needs a package: pip install 'relive-rl[tensorboard]'")
    with ExitStack() as stack:
        if resume:
            stack.enter_context(folder.locked(path))
            saved = _read_checkpoint(path, config)
        elif config.out:
            folder.require_unused(path)
        trainer = _build(config, factory, network, saved, stack)
        config = trainer.config
        if not resume:  # Only now, so that bad input leaves no folder behind.
            path = path if config.out else folder.new_folder(config)
            stack.enter_context(folder.locked(path))
            folder.require_unused(path)
        if resume and not folder.is_finished(folder.read_summary(path), config):
            folder.keep_finished_model(path, config.steps)
        folder.write_config(path, config)
        if not quiet:
            print(_introduction(trainer, path), flush=True)
        session = Session(trainer, path, started, quiet)
        summary = session.run(saved.state["metrics_bytes"] if saved else 0, resume)
    if not quiet:
        print(f"{in_words(summary)}\nThe model, metrics and curves are in {path}")
    return Result(trainer.agent, trainer.memory, summary, path)


def _read_checkpoint(path: Path, config: Config) -> Checkpoint | None:
    if not (path / folder.CHECKPOINT).exists():
        if any((path / name).exists() for name in (folder.SUMMARY, folder.MODEL)):
            raise RunError(
                f"{path} is finished and has no {folder.CHECKPOINT} to go on from. "
                f"To train it anew, run its {folder.CONFIG}."
            )
        if not folder.holds_our_config(path):
            raise RunError(
                f"{path} is not a run's folder. To train from its config, give that file."
            )
        return None
    saved = Checkpoint.read(path / folder.CHECKPOINT)
    settings.require_same(dataclasses.asdict(config), saved.state["config"], str(saved.path))
    step = saved.state["counters"]["step"]
    if config.steps <= step - config.num_envs:
        raise RunError(f"{path} is already at step {step:,}. Give --steps the new total.")
    return saved


def _build(
    config: Config, factory: Factory, network: Encoder, saved: Checkpoint | None, stack: ExitStack
) -> Trainer:
    most = min(MOST_THREADS, usable_cores())
    memory = saved.memory if saved else new_memory(config)
    trainer = Trainer(
        dataclasses.replace(config, threads=config.threads or most), factory, network, memory
    )
    stack.callback(trainer.env.close)
    if not (config.threads or has_image(trainer.agent.observation_space)):
        trainer.config = dataclasses.replace(config, threads=1)
    stack.enter_context(torch_settings(trainer.config.threads, config.seed))
    if saved:
        saved.restore(trainer)
    else:
        trainer.player.start()
        if config.preload:
            preload(trainer)
    return trainer


def _introduction(trainer: Trainer, path: Path) -> str:
    config, step = trainer.config, trainer.counters.step
    weights = sum(p.numel() for p in trainer.agent.online.parameters())
    start = f"Resuming at step {step:,}" if step else "Training"
    lines = [
        f"{start} in {path}: {config.env}, seed {config.seed}, {weights:,} weights, "
        f"device {trainer.agent.device}, threads {config.threads}"
    ]
    if trainer.factory is None and is_atari(config.env):
        named = (f"{name} {getattr(config, name)}".lower() for name in ATARI_SETTINGS)
        lines.append(f"Atari: {', '.join(named)}")
    return "\n".join(lines)
