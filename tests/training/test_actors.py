"""Ape-X. Most tests put the actors in this process, behind the interface of Ray's team."""

import io
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from envs import Bandit, Count, Drift, Masked, Provable, assert_provable
from gymnasium import spaces
from helpers import QUICK, TESTS, metrics, needs_sealed_ray
from team_here import TeamHere

from relive.configs import ConfigError
from relive.memory import ReplayMemory
from relive.training import system, train
from relive.training.errors import RunError
from relive.training.settings import for_new_run

SHORT = QUICK | {"actors": 3, "piece_steps": 5, "learning_rate": 1e-12, "update_every": 4}
del SHORT["epsilon_steps"]
pytestmark = pytest.mark.filterwarnings("ignore:.*(ignores its seed|no update|No episode ended)")


@pytest.mark.setting("actors", "piece_steps")
def test_episodes_stay_linked_across_pieces_and_updates_keep_their_ratio(teams):
    result = train(Provable, **SHORT, log_info=["sent"])
    assert len(assert_provable(result.memory)) == 400
    assert result.summary["updates"] == train(Provable, **SHORT | {"actors": 0}).summary["updates"]
    [team] = teams
    assert (len(team.taken), team.most_ahead) == (400 // (2 * 5), 2 * 3)
    ended = [line for line in metrics(result.folder) if "episode_return" in line]
    assert len(ended) == result.memory.transitions(n_step=1).terminated.sum()
    assert {line["sent"] for line in ended} == {1}


def test_no_window_jumps_over_a_restart_even_where_the_observations_would_allow_it(
    teams, monkeypatch
):
    monkeypatch.setattr(TeamHere, "restarts", [2])
    monkeypatch.setattr(Count, "observe", lambda env: np.int64(0))
    settings = SHORT | {"actors": 1, "num_envs": 1, "steps": 20, "n_step": 20, "gamma": 1}
    rewards = train(partial(Count, 99, pay=1), **settings).memory.transitions().reward
    assert rewards.tolist() == [*range(10, 0, -1)] * 2


@pytest.mark.setting("actor_epsilon")
def test_each_actor_has_its_own_epsilon_and_acts_on_what_the_learner_has_learned(teams):
    settings = SHORT | {"actor_epsilon": 0.6, "learning_rate": 0.05, "steps": 900, "n_step": 1}
    result = train(partial(Bandit, spaces.Discrete(5), 3), **settings)
    taken = teams[0].taken
    epsilons = [(i, teams[0].actors[i]._explorer.epsilon(step)) for i, _, step, _ in taken]
    assert epsilons[:3] == [(0, 1), (1, 1), (2, 1)]
    last = dict(epsilons)
    assert last == pytest.approx({0: 0.6, 1: 0.6**4.5, 2: 0.6**8})
    logged = [line["epsilon"] for line in metrics(result.folder) if "epsilon" in line]
    assert logged[-1] == pytest.approx(np.mean([*last.values()]))
    rewards = result.memory.transitions(-450).reward.reshape(-1, 3, 10).mean(axis=(0, 2))
    assert rewards[0] < 0.7 and rewards[2] > 0.9


def test_rows_arrive_with_their_own_errors_as_priorities_and_each_frame_once(teams):
    space = spaces.Box(0, 255, (40, 40), np.uint8)
    settings = SHORT | {"steps": 20, "prioritized": True, "alpha": 1, "frame_stack": 4, "n_step": 1}
    result = train(partial(Drift, space, 30), **settings | {"eval_episodes": 0})
    errors = abs(result.agent.losses_on(result.memory.transitions())[1].numpy())
    np.testing.assert_allclose(result.memory.probabilities(), errors / errors.sum(), rtol=1e-2)
    sent = teams[0].taken[0][-1].rows
    assert len(ReplayMemory.load(io.BytesIO(sent))) == 10 and len(sent) < 10 * 1_600


def test_a_recurrent_agent_with_masks_resumes_and_says_that_it_is_not_exact(teams):
    settings = SHORT | {"recurrent": True, "recurrent_units": 4, "out": "run", "resume": True}
    train(Masked, **settings | {"steps": 100, "update_every": 20})
    with pytest.warns(match="not bit for bit"):
        result = train(Masked, **settings | {"steps": 200, "update_every": 20})
    rows = result.memory.transitions()
    assert (result.summary["resumed_from_step"], len(rows)) == (100, 200)
    assert rows.extras["recurrent_state"].any() and len(np.unique(rows.obs)) == 200


@pytest.mark.setting("ray_address")
@pytest.mark.parametrize(("address", "wanted"), [("", "local"), ("head:6379", "head:6379")])
def test_it_starts_a_local_ray_unless_it_has_an_address(address, wanted, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)

    def connected(address, local_cpus):
        raise RunError(f"{address} with {local_cpus}")

    monkeypatch.setattr(system, "ray_connection", connected)
    with pytest.raises(RunError, match=f"{wanted} with 3"):
        train(**SHORT, ray_address=address)


def test_what_makes_no_sense_with_actors_is_refused_by_name():
    assert not for_new_run("pong-fast", {"actors": 2}).overlap
    with pytest.raises(ConfigError, match="turn overlap off"):
        train(**SHORT, overlap=True)
    with pytest.raises(RunError, match="not by NormalizeObservation"):
        train(**SHORT, wrappers=["gymnasium.wrappers:NormalizeObservation"])


@needs_sealed_ray
def test_a_run_outlives_an_actor_and_then_a_node_and_every_row_is_true():
    command = ["unshare", "-rn", sys.executable, TESTS / "actors_on_two_nodes.py"]
    subprocess.run(command, check=True, timeout=240)
    assert any(line.get("loss") for line in metrics("run"))
