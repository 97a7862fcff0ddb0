import gc

import numpy as np
import pytest
import torch
from team_here import TeamHere

from relive.agents import DQN
from relive.training import apex, plots
from relive.training.studies import sweep, sweep_folder, worker

torch.set_num_threads(1)  # The networks here are tiny, and other work may hold the second core.
gc.set_threshold(50_000)  # A full collection walks all of torch.


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.setenv("XDG_STATE_HOME", f"{tmp_path}-state")
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")


@pytest.fixture(autouse=True)
def without_curves(request, monkeypatch):
    """Drawing them takes most of a short run's time."""
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr(plots, "plot_runs", lambda runs, out: None)


@pytest.fixture
def batches(monkeypatch):
    """Each update's batch."""
    learn = DQN.learn
    seen = []

    def noting(agent, batch, updates=1):
        seen.extend(batch[rows] for rows in np.split(np.arange(len(batch)), updates))
        return learn(agent, batch, updates)

    monkeypatch.setattr(DQN, "learn", noting)
    return seen


@pytest.fixture
def teams(monkeypatch):
    """Runs with actors need no Ray. This is the team of each."""
    made = []

    def new_team(apex, stack):
        made.append(TeamHere(apex.config, apex._objects))
        return made[-1]

    monkeypatch.setattr(apex.ApeX, "_new_team", new_team)
    return made


@pytest.fixture
def workers_in_this_process(monkeypatch):
    """Saves the seconds that each new process takes to import torch."""

    def one_by_one(jobs, root, at_once, cards):
        for job in jobs:
            worker.attempt(root, job.name)
            yield job, sweep_folder.cause_of_failure(root, job.name, job.config, "no cause")

    monkeypatch.setattr(sweep, "in_processes", one_by_one)
