"""The settings of the replay memory, as a run uses them."""

import numpy as np
import pytest
from settings.probes import tiny_run

from relive.agents import DQN
from relive.memory import ReplayMemory


@pytest.mark.setting("capacity")
def test_the_memory_holds_the_latest_transitions_up_to_its_capacity(spy):
    memory = tiny_run(capacity=12).memory
    actions = [act.result[0] for act in spy.acts]
    assert memory.transitions().action.tolist() == actions[-12:]


@pytest.mark.setting("gamma", "n_step")
def test_the_agent_learns_from_discounted_windows(spy):
    learns = spy.on(DQN, "learn")
    tiny_run(gamma=0.5, n_step=3, batch_size=32, steps=20, learning_starts=19)
    [batch] = [call.batch for call in learns]
    windows = zip(batch.obs[:, 0], batch.next_obs[:, 0], batch.reward, batch.discount, strict=True)
    # An episode has five steps that each pay 1.
    assert set(windows) == {
        (0, 3, 1.75, 0.125),
        (1, 4, 1.75, 0.125),
        (2, 5, 1.75, 0),
        (3, 5, 1.5, 0),
        (4, 5, 1, 0),
    }


@pytest.mark.setting("prioritized")
def test_without_priorities_all_transitions_are_alike(spy):
    learns = spy.on(DQN, "learn")
    memory = tiny_run(prioritized=False).memory
    assert memory.probabilities() == pytest.approx(np.full(40, 1 / 40))
    assert {weight for call in learns for weight in call.batch.weight} == {1}


@pytest.mark.setting("prioritized", "alpha")
@pytest.mark.parametrize("alpha", [0.3, 1.0])
def test_a_transition_is_drawn_by_its_latest_error_to_the_power_of_alpha(spy, alpha):
    latest_error = {}

    def note_errors(call):
        latest_error.update(zip(call.batch.key.tolist(), call.result.tolist(), strict=True))

    spy.on(DQN, "learn", then=note_errors)
    memory = tiny_run(prioritized=True, alpha=alpha).memory
    chance_of = dict(zip(memory.transitions().key.tolist(), memory.probabilities(), strict=True))
    chances = np.array([chance_of[key] for key in latest_error])
    priorities = np.abs(list(latest_error.values())) ** alpha
    assert len(latest_error) > 10
    assert chances / chances.sum() == pytest.approx(priorities / priorities.sum(), rel=1e-3)


@pytest.mark.setting("beta", "beta_steps")
@pytest.mark.parametrize(
    ("beta_steps", "expected"),
    [(0, [0.2] * 6), (30, [0.4, 0.6, 0.8, 1, 1, 1])],
)
def test_importance_weights_follow_beta_as_it_rises_to_one(spy, beta_steps, expected):
    chances = []
    weights = []

    def note_chances(call):
        keys = call.self.transitions().key
        chances.append(call.self.probabilities()[np.searchsorted(keys, call.result.key)])

    spy.on(ReplayMemory, "sample", then=note_chances)
    spy.on(DQN, "learn", then=lambda call: weights.append(call.batch.weight))
    settings = {"learning_starts": 10, "update_every": 5, "batch_size": 16}
    tiny_run(prioritized=True, beta=0.2, beta_steps=beta_steps, **settings)
    for beta, chance, weight in zip(expected, chances, weights, strict=True):
        assert weight / weight.max() == pytest.approx((chance.min() / chance) ** beta, rel=1e-4)
    assert weights[-1].min() < 0.99


@pytest.mark.setting("preload")
def test_a_preloaded_memory_comes_before_the_runs_own_transitions():
    shown = tiny_run(steps=10, env_kwargs={"pay": 7}).memory
    shown.save("shown.relive")
    rows = tiny_run(steps=5, preload="shown.relive").memory.transitions()
    assert rows.reward.tolist() == [7] * 10 + [1] * 5
    assert np.array_equal(rows.obs[:10], shown.transitions().obs)
