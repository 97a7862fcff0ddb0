"""A user's explorer chooses the training actions, in every loop."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from envs import MaskedByMethod
from helpers import QUICK, assert_same_run, in_legs

from relive.agents import Explorer
from relive.training import train
from relive.training.errors import RunError

SETTINGS = {key: value for key, value in QUICK.items() if key != "epsilon_steps"}


class Alternating(Explorer):
    """Takes action 0 at an episode's start, and then switches at every step."""

    def __init__(self):
        self.steps = None

    def reset(self, ended):
        self.steps = np.zeros(len(ended), int) if self.steps is None else self.steps * ~ended

    def choose(self, values, legal, step, rng):
        self.steps = self.steps + 1
        return 1 - self.steps % 2

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class Constant(Explorer):
    def __init__(self, action):
        self.action = action

    def choose(self, values, legal, step, rng):
        return np.full(len(values), self.action)


@pytest.mark.setting("explorer")
@pytest.mark.parametrize("loop", [{}, {"overlap": True}, {"actors": 1}, {"noisy": True}])
def test_every_loop_takes_its_actions_and_tells_it_of_each_end(loop, teams):
    rows = train(explorer=Alternating(), **SETTINGS | loop).memory.transitions(n_step=1)
    for env in (rows[0::2], rows[1::2]):
        expected = 0
        for action, ended in zip(env.action, env.terminated | env.truncated, strict=True):
            assert action == expected
            expected = 0 if ended else 1 - expected
    assert rows.terminated.sum() > 5


def test_its_state_is_resumed():
    in_legs(None, SETTINGS | {"explorer": Alternating()}, [202, 400])
    assert_same_run("legs", train(explorer=Alternating(), **SETTINGS).folder)


def test_a_config_names_it_with_its_arguments():
    entry = {"name": f"{__file__}:Constant", "action": 1}
    assert set(train(explorer=entry, **SETTINGS).memory.transitions().action) == {1}


def test_an_impossible_choice_is_refused():
    with pytest.raises(RunError, match="whole numbers below 2"):
        train(explorer=Constant(2), **SETTINGS)
    with pytest.raises(RunError, match="returned an illegal action"):
        train(MaskedByMethod, explorer=Constant(0), **SETTINGS)


def test_a_checkpoint_that_lacks_a_piece_is_refused():
    path = train(**QUICK, out="run").folder / "checkpoint.zip"
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    head = json.loads(members["state.json"])
    del head["state"]["metrics"]
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in (members | {"state.json": json.dumps(head)}).items():
            archive.writestr(name, data)
    lines = Path("run/metrics.jsonl").read_text()
    with pytest.raises(RunError, match="lacks the state of the metrics"):
        train(out="run", resume=True, steps=600)
    assert Path("run/metrics.jsonl").read_text() == lines
