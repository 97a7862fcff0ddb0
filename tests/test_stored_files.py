"""What users stored with release 1 (f6bcf7d) and 2 (75032a7) opens, and their runs resume."""

import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import FIXTURES, metrics, with_dropout

from relive.agents import DQN
from relive.configs import load
from relive.memory import ReplayMemory
from relive.training import train

RELEASE = FIXTURES / "release-1"
# That release could not replay the first of these, and broke the rules of the second.
CORRECTED = ["normalized", "masked-by-method"]
UNCHANGED = ["cartpole", "rainbow", "rmsprop", "own-network", "atari"]


def copy_of(name):
    shutil.copytree(RELEASE / name, "run")
    return json.loads(Path("run/expected.json").read_text())


def test_its_memory_opens():
    memory = ReplayMemory.load(RELEASE / "memory.relive")
    batch = memory.sample(50)
    assert len(memory) == 200 and memory.prioritized and batch.obs.shape == (50, 3, 1)
    assert batch.extras["action_mask"][range(50), batch.action].all()


@pytest.mark.parametrize("name", UNCHANGED + CORRECTED)
def test_its_configs_open(name):
    config = load(RELEASE / name / "config.toml")
    assert (config.batch_size, config.hidden) == (8, (8,))


@pytest.mark.parametrize("name", UNCHANGED)
def test_its_models_give_the_same_values_and_its_runs_go_on_as_they_would_have(name):
    expected = copy_of(name)
    agent = DQN.load("run", network=with_dropout if name == "own-network" else None)
    steps = load("run/config.toml").steps
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The env did not repeat")
        further = train(out="run", resume=True, trust=True, steps=steps + 40)
    states = further.memory.transitions(0, 3).obs
    np.testing.assert_allclose(agent.values(states), expected["values"], atol=1e-5)
    if name == "own-network" and not torch.__version__.startswith("2.13."):
        pytest.skip("the fixture's dropout was drawn by torch 2.13, and others draw differently")
    assert further.memory.transitions(-40).action.tolist() == expected["actions_40_steps_on"]
    values = further.agent.values(states)
    np.testing.assert_allclose(values, expected["values_40_steps_on"], atol=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CORRECTED)
def test_its_runs_go_on_where_their_envs_are_now_stepped_in_another_way(name):
    copy_of(name)
    before = metrics("run")
    assert len(train(out="run", resume=True, trust=True, steps=240).memory) == 240
    assert metrics("run")[: len(before)] == before


SECOND = FIXTURES / "release-2"


@pytest.mark.parametrize("name", sorted(p.parent.name for p in SECOND.glob("*/expected.json")))
def test_a_run_of_release_2_opens_and_goes_on_as_it_would_have(name):
    shutil.copytree(SECOND / name, "run")
    expected = json.loads(Path("run/expected.json").read_text())
    agent = DQN.load("run")
    moved = {"memory_directory": "run/frames"} if name == "directory" else {}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The env did not repeat")
        further = train(out="run", resume=True, trust=True, steps=expected["step"] + 40, **moved)
    states, start = further.memory.transitions(0, 3).obs, agent.new_state(3)
    np.testing.assert_allclose(agent.values(states, state=start), expected["values"], atol=1e-5)
    assert further.summary["resumed_from_step"] == expected["step"]
    assert len(metrics("run")) == expected["lines_40_steps_on"]
    if name == "own-rule" and not torch.__version__.startswith("2.13."):
        pytest.skip("the fixture's rule drew from torch 2.13, and others draw differently")
    assert further.memory.transitions(-40).action.tolist() == expected["actions_40_steps_on"]
    values = further.agent.values(states, state=start)
    np.testing.assert_allclose(values, expected["values_40_steps_on"], atol=1e-4)
