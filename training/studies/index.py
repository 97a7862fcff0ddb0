"""The list of a sweep's runs, for finding the best one or for a study of one's own in pandas."""

import json
from pathlib import Path
from typing import Any

from ...configs.schema import FIELDS
from ..runs import folder
from . import cells
from .plan import Job

NAME = "runs.csv"


def write(jobs: list[Job], root: Path) -> None:
    """A line for each run, with the settings in which the runs differ. The best comes first."""
    varied = [
        name
        for name in FIELDS
        if any(getattr(job.config, name) != getattr(jobs[0].config, name) for job in jobs)
    ]
    lines: list[list[Any]] = [
        [job.name, *(_cell(getattr(job.config, name)) for name in varied), _score(job, root)]
        for job in jobs
    ]
    lines.sort(key=lambda line: (line[-1] is not None, line[-1] or 0), reverse=True)
    lines.insert(0, ["folder", *varied, "final_score"])
    folder.write_text(root / NAME, cells.to_csv([*map(cells.as_text, line)] for line in lines))


def _cell(value: Any) -> Any:
    return value if isinstance(value, str | int | float) else json.dumps(value, ensure_ascii=False)


def _score(job: Job, root: Path) -> float | None:
    summary = folder.read_summary(root / job.name)
    return summary.get("score") if summary and folder.is_finished(summary, job.config) else None
