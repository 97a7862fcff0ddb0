"""The settings that say when a run explores and learns."""

import math
from collections import Counter

import numpy as np
import pytest
from settings.probes import GREEDY, set_values, tiny_run

from relive.agents import DQN


def updates_by_step(learns):
    """A burst may be one call of `learn` or several."""
    updates = Counter()
    for call in learns:
        updates[call.step] += call.updates
    return updates


@pytest.mark.setting("learning_starts")
def test_the_first_update_follows_learning_starts(spy):
    learns = spy.on(DQN, "learn")
    tiny_run(learning_starts=33, update_every=1)
    assert updates_by_step(learns) == dict.fromkeys(range(34, 41), 1)


@pytest.mark.setting("update_every", "updates_per_burst", "batch_size")
@pytest.mark.parametrize("prioritized", [False, True])
def test_bursts_have_their_period_their_updates_and_their_batch_size(spy, prioritized):
    learns = spy.on(DQN, "learn")
    result = tiny_run(update_every=9, updates_per_burst=3, batch_size=5, prioritized=prioritized)
    assert updates_by_step(learns) == {18: 3, 27: 3, 36: 3}
    assert {len(call.batch) / call.updates for call in learns} == {5}
    assert result.summary["updates"] == 9


@pytest.mark.setting("update_every", "target_every")
def test_periods_count_the_steps_of_all_envs(spy):
    learns = spy.on(DQN, "learn")
    copies = spy.on(DQN, "update_target")
    tiny_run(num_envs=8, learning_starts=16, update_every=2, target_every=16)
    assert updates_by_step(learns) == {24: 4, 32: 4, 40: 4}
    assert [call.step for call in copies] == [16, 32]


@pytest.mark.setting("target_every")
def test_the_target_network_is_updated_at_its_period(spy):
    copies = spy.on(DQN, "update_target")
    result = tiny_run(target_every=13)
    assert [call.step for call in copies] == [13, 26, 39]
    assert result.summary["target_updates"] == 3


@pytest.mark.setting("random_warmup")
@pytest.mark.parametrize(("warmup", "before_learning"), [(True, 1), (False, 0.25)])
def test_the_warmup_is_random_whatever_epsilon_is(spy, warmup, before_learning):
    tiny_run(random_warmup=warmup, learning_starts=15, epsilon_start=0.25, epsilon_end=0.25)
    assert [act.epsilon for act in spy.acts] == [before_learning] * 15 + [0.25] * 25


@pytest.mark.setting(
    "epsilon_start", "epsilon_end", "epsilon_steps", "epsilon_delay", "epsilon_decay"
)
@pytest.mark.parametrize(
    ("decay", "expected"),
    [
        ("linear", [0.8, 0.8, 0.5, 0.2, 0.2]),
        ("exponential", [0.8, 0.8, *(0.2 + 0.6 / math.exp(x) for x in (0.5, 1, 1.5))]),
    ],
)
def test_epsilon_waits_and_then_falls_from_its_start_to_its_end(spy, decay, expected):
    tiny_run(
        random_warmup=False,
        epsilon_start=0.8,
        epsilon_end=0.2,
        epsilon_delay=8,
        epsilon_steps=16,
        epsilon_decay=decay,
    )
    assert [act.epsilon for act in spy.acts[::8]] == pytest.approx(expected)


@pytest.mark.setting("epsilon_end")
@pytest.mark.parametrize("epsilon", [0, 0.5])
def test_epsilon_is_the_share_of_actions_that_are_drawn_at_random(spy, epsilon):
    spy.on(DQN, "learn", then=lambda call: set_values(call.self.online, [1, 0]))
    settings = GREEDY | {"epsilon_end": epsilon, "epsilon_steps": 1}
    result = tiny_run(steps=1000, num_envs=20, update_every=20, **settings)
    actions = result.memory.transitions().action[100:]
    # Half of the random actions are the greedy one.
    assert np.mean(actions) == pytest.approx(epsilon / 2, rel=0.2)
