"""The named studies: a sweep of published protocols, and then a report."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...configs.values import nearest
from ..errors import RunError
from . import plan, report, scores, sweep, tables
from .rows import Row, RunKey

STUDIES: dict[str, dict[str, Any]] = {
    "classic": {
        "presets": [
            "sb3-cartpole",
            "sb3-acrobot",
            "sb3-mountaincar",
            "sb3-lunarlander",
            "cleanrl-cartpole",
        ],
        "seeds": range(5),
    },
    "minatar": {
        "presets": ["minatar"],
        "settings": {"steps": 500_000},
        # Each game's best rate in MinAtar's own sweep, which its published curves seem to use.
        "parts": [
            {"envs": ["MinAtar/Breakout-v0"], "vary": {"learning_rate": [2**-9]}},
            {"envs": ["MinAtar/Freeway-v0"], "vary": {"learning_rate": [2**-11]}},
        ],
    },
    "der": {
        "presets": ["der"],
        "envs": ["ALE/Freeway-v5", "ALE/MsPacman-v5", "ALE/KungFuMaster-v5"],
    },
    "dopamine": {
        "presets": ["dopamine"],
        "envs": ["ALE/Breakout-v5"],
        "seeds": [0],
        "settings": {"steps": 750_000},
    },
}


def reproduce(
    name: str,
    settings: dict[str, Any],
    root: Path,
    table: Path | None,
    repeat: bool,
    where: sweep.Where,
) -> int:
    """Run a study in `root`, add its scores to `table` and report. Returns the exit code.

    `settings` are those that leave the protocol alone, such as the threads.
    """
    if name not in STUDIES:
        raise RunError(f"{name!r} is no study. Did you mean {nearest(name, STUDIES)}?")
    path = table or root / "scores.csv"
    jobs = {scores.unstarted(job.config).run: job for job in jobs_of(name, settings)}
    held = _recorded(path, jobs)
    skipped = set() if repeat else jobs.keys() & {row.run for row in held}
    if skipped:
        print(f"Skipping {len(skipped)} runs that {path} holds. --repeat runs them too.")
    if repeat and any((root / job.name).exists() for job in jobs.values()):
        print(f"Runs that are finished in {root} are kept. For fresh ones, give another --out.")
    left = [job for run, job in jobs.items() if run not in skipped]
    if where.dry_run:
        return sweep.run(left, root, where)
    path.parent.mkdir(parents=True, exist_ok=True)
    code = sweep.run(
        left, root, where, lambda job: scores.add_to_table(scores.of_run(root / job.name), path)
    )
    rows = scores.collect(root) if left else []
    if not repeat:
        # A run that was given a label in the table must not appear again without it.
        labelled = {row.run for row in held if row.label}
        rows = [row for row in rows if row.label or row.run not in labelled] + held
    report.write(tables.distinct(rows), root)
    return code


def jobs_of(name: str, settings: dict[str, Any]) -> list[plan.Job]:
    """Return a study's jobs: those of one sweep, or of one for each of its `parts`."""
    study = STUDIES[name] | {"settings": STUDIES[name].get("settings", {}) | settings}
    parts = study.pop("parts", [{}])
    return [job for part in parts for job in plan.jobs(**study | part)]


def _recorded(table: Path, runs: Iterable[RunKey]) -> list[Row]:
    """Return the finished rows of these runs, at their full length and at earlier ones."""
    last_step = {(protocol, env, seed): steps for protocol, env, steps, seed in runs}
    rows = scores.read_table(table) if table.exists() else []
    return [
        row
        for row in rows
        if row.is_finished and row.steps <= last_step.get((row.protocol, row.env, row.seed), -1)
    ]
