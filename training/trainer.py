"""`train`: a run from its settings to its score."""

import dataclasses
import os
import shlex
import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium as gym

from ..agents import DQN, Explorer, Policy, Rule
from ..agents.dqn import Encoder
from ..agents.networks.encoders import has_picture
from ..configs import Config
from ..configs.privacy import NAMELESS
from ..memory import ReplayMemory
from . import automatic, checkpoint, files, pieces, settings, summary, user_code
from . import trust as trusting
from .apex import ApeX
from .callbacks import Callback
from .callbacks.lineup import Callbacks
from .diagnostics import diagnose
from .envs.factory import EnvFunction
from .errors import Aborted, FolderLost, RunError, Stopped, describe
from .evaluation import Evaluator, evaluators_for_run
from .loop import Loop, Offline
from .matches import Matches
from .overlap import Overlap
from .pieces import UserObjects
from .run import Run
from .system import StopRequests, torch_settings, usable_cores

if TYPE_CHECKING:
    from matplotlib.figure import Figure

EnvLike = str | EnvFunction | gym.Env | None
MOST_THREADS = 8  # A batch of 32 images has no work for more.


@dataclasses.dataclass(frozen=True)
class Result:
    """A finished run.

    Attributes:
        agent: The agent that was scored.
        memory: The replay memory, as the run left it.
        summary: The content of summary.json, such as `score`, `steps` and `diagnoses`.
        folder: Where the model, the metrics and the checkpoint are.

    Examples:
        >>> from relive.training import train
        >>> result = train("CartPole-v1", steps=2_000, quiet=True)
        >>> result.summary["steps"]
        2000
        >>> result.plot().savefig("curves.svg")
    """

    agent: DQN
    memory: ReplayMemory
    summary: dict[str, Any]
    folder: Path

    def __repr__(self) -> str:
        score = self.summary.get("score")
        return (
            f"Result(env={self.summary.get('env')!r}, steps={self.summary.get('steps')}, "
            f"score={score if score is None else format(score, '.6g')}"
            f"{files.CUT * files.is_cut(self.summary)}, "
            f"folder={str(self.folder)!r})"
        )

    @property
    def policy(self) -> Policy:
        """The agent as a `Policy`, which takes what the env returns."""
        return vars(self).setdefault("_policy", Policy(self.agent))

    def plot(self) -> "Figure":
        """Return the run's curves, as a Matplotlib figure. A notebook shows it."""
        from . import plots

        return plots.draw_runs([self.folder])


def train(
    env: EnvLike = None,
    preset: str | os.PathLike[str] | None = None,
    *,
    network: Encoder | str = None,
    rule: Rule | str | dict[str, Any] | None = None,
    explorer: Explorer | str | dict[str, Any] | None = None,
    callbacks: Sequence[Callback | str | dict[str, Any]] | None = None,
    eval_env: EnvLike = None,
    test_env: EnvLike = None,
    baselines: Mapping[str, Callable[..., Any] | str] | None = None,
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
        explorer: Your own way to choose the training actions.
        callbacks: They watch or steer the run, in this order.
        eval_env: The env to validate on, if it is not `env`.
        test_env: The env of the final score, if it is not that one. It picks nothing.
        baselines: Names, each with a function of the observation to score beside the agent.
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
    began = time.monotonic()
    user_code.refuse_while_importing()
    arguments: dict[str, Any] = {"env": env, "eval_env": eval_env, "test_env": test_env}
    arguments |= {"baselines": baselines, "network": network, "rule": rule, "explorer": explorer}
    objects, names = pieces.objects_and_names(arguments, callbacks)
    overrides |= names

    # Settle the config: the run's own, or a preset with the user's settings on top.
    if resume and not overrides.get("out"):
        raise RunError("resume=True needs out, the folder of the run")
    resume = resume and Path(overrides["out"], files.CONFIG).exists()
    typed = {} if resume else settings.typed_by_user(preset, overrides)
    if resume:
        config = settings.for_resumed_run(Path(overrides["out"]), preset, overrides, trust)
    else:
        if isinstance(env, gym.Env) and overrides.get("num_envs", 1) == 1:
            overrides = {"num_envs": 1, "eval_envs": 1} | overrides
        config = settings.for_new_run(preset, overrides)
        settings.require_effect(typed, [config])
    files.require_free_names(config.log_info, "log_info")

    with ExitStack() as stack:
        lock = stack.enter_context(files.locked(Path(config.out))) if resume else None
        saved = checkpoint.to_resume(Path(config.out), config) if resume else None
        if saved:
            now = dataclasses.asdict(config)
            settings.require_same(now, saved.settings, str(saved.path), config.automatic)
            config = automatic.as_saved(config, saved.settings)
        elif config.out and not resume:
            files.require_unused(Path(config.out), config.memory_directory)

        # Build the pieces. Whatever is wrong with them is found before a folder is made.
        stops = StopRequests()
        memory, loop = _memory_and_loop(config, objects, saved, resume, stack, stops)
        pieces.require_convolutions(loop.agent, typed)
        factory = pieces.training_factory(config, objects)
        evaluators = evaluators_for_run(loop, factory, objects.eval_env, objects.test_env)
        rivals = pieces.users_baselines(config, objects)
        users = pieces.users_callbacks(config, objects)
        has_opponents = loop.player.game and not loop.player.game.is_team
        matches = Matches(evaluators[0].factory, rivals) if has_opponents else None
        watchers = Callbacks(loop, evaluators, users, matches, stops, quiet)
        if not saved:
            pieces.start(loop)

        folder = Path(config.out) if config.out else files.new_folder(config)
        if lock is None:
            lock = stack.enter_context(files.locked(folder))
            files.require_unused(folder, config.memory_directory)
        run = Run(loop, watchers.hooks, watchers.saved, folder, lock, began)
        if saved:
            checkpoint.restore(run, saved)
        if resume:
            planned_steps = saved.settings["steps"] if saved else config.steps
            files.keep_earlier_model(run.own_folder(), config, run.step, planned_steps)
        trusting.remember(run.config)
        files.write_config(run.own_folder(), run.config)

        with stops, closing(watchers):
            _train_and_score(run, watchers, partial(_score, evaluators[1], rivals), resume)

    assert run.summary
    if not quiet:
        print(files.summary_in_words(run.summary))
        print(f"The model, metrics and curves are in {folder}")
    return Result(run.agent, memory, run.summary, folder)


def _memory_and_loop(
    config: Config,
    objects: UserObjects,
    saved: checkpoint.Checkpoint | None,
    resume: bool,
    stack: ExitStack,
    stops: StopRequests,
) -> tuple[ReplayMemory, Loop]:
    """Build both, and do so again if the env calls for another memory."""
    with ExitStack() as built:
        memory = pieces.open_memory(config, saved, resume, built)
        loop = new_loop(config, objects, memory, built, stops, is_new=not saved)
        fitting = automatic.for_the_observations(config, loop.agent.observation_space)
        fitting = automatic.choose(fitting, prioritized=loop.config.prioritized)
        if saved or fitting == config:
            stack.enter_context(built.pop_all())
            return memory, loop
    fitting = dataclasses.replace(fitting, sides=loop.config.sides)
    return _memory_and_loop(fitting, objects, saved, resume, stack, stops)


def new_loop(
    config: Config,
    objects: UserObjects,
    memory: ReplayMemory,
    stack: ExitStack,
    stops: StopRequests | None = None,
    is_new: bool = True,
) -> Loop:
    """Build the envs, the agent, the sampler and the loop. `stack` closes them and resets torch."""
    sides = 2 if config.overlap else 1  # Acting and learning each get half of the threads.
    threads = config.threads or min(sides * MOST_THREADS, usable_cores())
    of_envs = dataclasses.replace(config, threads=max(1, threads // sides))
    player, goals = pieces.new_player(of_envs, objects, memory, stack)
    config = automatic.for_the_env(config, player) if is_new else config
    agent = pieces.new_agent(config, objects, player.env)
    player.train_with(agent, config)
    if not (config.threads or has_picture(agent.observation_space)):
        threads = min(threads, sides)
    config = pieces.with_networks_name(dataclasses.replace(config, threads=threads), agent)
    stack.enter_context(torch_settings(max(1, threads // sides), config.seed))

    sampler = pieces.new_sampler(config, memory, agent, goals)
    parts = config, agent, player, sampler, pieces.new_explorer(config, objects)
    loop: Loop
    if config.actors:
        layout = goals.info_layout if goals else None
        loop = ApeX(
            *parts,
            objects=dataclasses.replace(objects, info_layout=layout),
            stops=stops or StopRequests(),
        )
    else:
        loop = (Offline if config.offline else Overlap if config.overlap else Loop)(*parts)
    return stack.enter_context(closing(loop))


def _train_and_score(run: Run, watchers: Callbacks, score: Callable, resumed: bool) -> None:
    """Take the run to its end. After a stop or an error, say what was kept and how to go on."""
    checkpoints = watchers.checkpoints
    checkpoints.saved_step = first_step = run.step
    try:
        try:
            run.train()
        except BaseException as error:
            if type(error) is Stopped or run.loop.has_failed_cleanly:
                checkpoints.save(run)
            raise
        checkpoints.save(run)
        if run.callback_error is None:
            run.summary = score(run, watchers)
            run.summary |= {"resumed_from_step": first_step} if resumed else {}
            _write_results(run)
            run.notify("on_end")
    except (Aborted, FolderLost):
        raise
    except Stopped as stop:
        saved = f"Stopped and saved at step {checkpoints.saved_step:,}."
        raise Stopped(stop.signal_number, f"{saved} {_how_to_resume(run)}") from None
    except Exception as error:
        kept = f"The checkpoint of step {checkpoints.saved_step:,} is kept"
        message = (
            f"the run stopped at step {run.step:,}: {describe(error)}\n"
            f"{kept if checkpoints.saved_step else 'There is no checkpoint yet'}. "
            f"{_how_to_resume(run)}"
        )
        if run.callback_error is None:
            raise RunError(message) from error
        warnings.warn(message, stacklevel=1)
    if run.callback_error is not None:
        raise run.callback_error


def _score(
    evaluator: Evaluator, baselines: dict[str, Any], run: Run, watchers: Callbacks
) -> dict[str, Any]:
    """Save and score the final agent. A resume starts from before all this."""
    seconds = run.seconds
    watchers.validation.go_back_to_best(run)
    run.agent.save(run.own_folder() / files.MODEL)
    seeds = evaluator.test_seeds(run.config.eval_episodes)
    episodes = evaluator.score(run.agent, seeds)
    metrics = files.read_metrics(run.own_folder())
    table = summary.summarize(run, metrics, watchers.validation.best_step, episodes, seconds)
    table["eval_is_fixed"] = evaluator.is_fixed
    matches = watchers.matches and Matches(evaluator.factory, baselines)
    table["opponents"] = (
        matches.play(run.agent, run.config.test_seed, len(seeds)) if matches else {}
    )
    table |= summary.of_baselines(baselines, evaluator, seeds)
    table["random_returns"] = summary.random_returns(run, metrics, evaluator, episodes)
    table["diagnoses"] = diagnose(run, metrics, table, _how_to_resume(run, 2 * run.step))
    summary.warn_of_gaps(run, table, episodes)
    return table


def _write_results(run: Run) -> None:
    from . import plots  # Matplotlib is slow to import.

    assert run.summary
    files.write_json(run.own_folder() / files.SUMMARY, run.summary)
    plots.plot_runs([run.own_folder()], run.own_folder() / files.CURVES)


def _how_to_resume(run: Run, steps: int = 0) -> str:
    path = str(run.folder)
    if any(NAMELESS in str(getattr(run.config, key)) for key in trusting.CODE):
        more = f", steps={steps}" if steps else ""
        return f"To go on, call train again with out={path!r}{more} and resume=True."
    from_checkout = Path(sys.argv[0]).resolve() == Path(__file__).parents[1] / "train.py"
    command = ["python", sys.argv[0]] if from_checkout else ["relive", "train"]
    command += ["--resume", path, *(("--steps", str(steps)) if steps else ())]
    return f"To go on: {shlex.join(command)}"
