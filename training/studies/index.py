"""The list of a sweep's runs, for finding the best one or for a study of one's own in pandas."""

import json
from pathlib import Path
from typing import Any

from ...configs.privacy import redacted
from ...configs.schema import FIELDS
from ..runs import folder
from ..runs.summary import is_cut
from . import cells
from .plan import Job

NAME = "runs.csv"


def write(jobs: list[Job], root: Path) -> Path:
    """Write a line for each run, with the settings in which the runs differ, the best first."""
    varied = [
        name
        for name in FIELDS
        if any(getattr(job.config, name) != getattr(jobs[0].config, name) for job in jobs)
    ]
    summaries = {job.name: folder.read_summary(root / job.name) or {} for job in jobs}
    scores = {job.name: _score(job, summaries[job.name]) for job in jobs}
    cut = ["eval_cut_episodes"] if any(map(is_cut, summaries.values())) else []
    lines: list[list[Any]] = [["folder", *varied, *cut, "final_score"]]
    for name, config, _ in sorted(
        jobs, key=lambda job: (scores[job.name] is not None, scores[job.name] or 0), reverse=True
    ):
        settings = [_cell(redacted(key, getattr(config, key))) for key in varied]
        lines.append([name, *settings, *map(summaries[name].get, cut), scores[name]])
    path = folder.free_path(root / NAME, _may_replace)
    folder.write_text(path, cells.to_csv([*map(cells.as_text, line)] for line in lines))
    return path


def _may_replace(path: Path) -> bool:
    """Return whether the file is missing, or has none but our own columns."""
    if not path.is_file():
        return not path.exists()
    first, *middle = path.read_bytes().partition(b"\n")[0].decode(errors="replace").split(",")
    return first == "folder" and set(middle) <= {*FIELDS, "eval_cut_episodes", "final_score"}


def _cell(value: Any) -> Any:
    return value if isinstance(value, str | int | float) else json.dumps(value, ensure_ascii=False)


def _score(job: Job, summary: dict[str, Any]) -> Any:
    return summary.get("score") if summary and folder.is_finished(summary, job.config) else None
