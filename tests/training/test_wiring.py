"""Where two features meet, a run is held to values that are worked out apart from it."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
from envs import Count, Provable
from helpers import QUICK, filled, weights
from pieces import At

from relive.agents import DQN
from relive.memory import ReplayMemory
from relive.training import Callback, train

pytestmark = pytest.mark.filterwarnings("ignore")


def test_an_actors_first_priorities_come_from_the_learners_weights_in_both_networks(teams):
    settings = {key: value for key, value in QUICK.items() if key != "epsilon_steps"}
    settings |= {"actors": 1, "piece_steps": 4, "steps": 8, "n_step": 1, "gamma": 0.5}
    settings["dueling"] = False

    start = train(Provable, **settings | {"steps": 2}).agent
    with torch.no_grad():
        start.online.advantage[-1].weight.zero_()
        start.online.advantage[-1].bias.fill_(7)
    start.save("seven.safetensors")
    rows = train(Provable, **settings, prioritized=True, init_from="seven.safetensors").memory
    rows = rows.transitions()
    np.testing.assert_allclose(teams[-1].taken[0][-1].errors, rows.reward + rows.discount * 7 - 7)


def test_demonstrations_are_annealed_too(batches):
    filled(Count(10**6, pay=5), 100).save("shown")
    horizon = {"anneal_steps": 10**9, "n_step_start": 3, "gamma_start": 0.5, "n_step": 1}
    train(lambda: Count(9, pay=1), **QUICK | horizon, preload="shown", demonstration_share=0.5)
    assert max(batch.reward.max() for batch in batches) == pytest.approx(5 * (1 + 0.5 + 0.25))


def test_the_best_weights_are_saved_with_the_statistics_of_their_own_step():
    seen = {}

    class Watch(Callback):
        def on_validation(self, run, score):
            seen.setdefault("weights", weights(run.agent).clone())

    class Fading(Count):
        """Shows ever larger numbers, and pays less for every action but 1."""

        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, float(action), *rest

    def prefer(action):
        return lambda run: run.agent.online.advantage[-1].bias.data[action].add_(1e3 * (2 - action))

    wrappers = ["gymnasium.wrappers:NormalizeObservation"]
    callbacks = [At(2, prefer(1)), Watch(), At(300, prefer(0))]
    result = train(lambda: Fading(5, shape=(1,)), **QUICK, wrappers=wrappers, callbacks=callbacks)
    agent = DQN.load(result.folder)
    assert result.summary["model_step"] == 200 and torch.equal(weights(agent), seen["weights"])
    # By then there were 200 steps and 40 later resets, beside the first ones.
    assert agent.env_setup["statistics"][0]["count"] == pytest.approx(243, abs=2)


def test_each_reset_draws_other_weights():
    heads = []
    keep = lambda run: heads.append(run.agent.online.advantage[-1].weight.clone())  # noqa: E731
    settings = QUICK | {"reset_every": 100, "learning_rate": 1e-12}
    train(**settings, callbacks=[At(step, keep) for step in (110, 210, 310)])
    assert all((one - other).abs().mean() > 0.05 for one, other in itertools.combinations(heads, 2))


@pytest.mark.parametrize("recurrent", [False, True])
def test_with_overlap_errors_reach_the_demonstrations_and_the_sequences(recurrent, monkeypatch):
    def learn(agent, batch, updates=1):
        """An error of 8 at each sequence's first learned step, and of 4 elsewhere."""
        if not recurrent:
            return torch.full(batch.key.shape, 8.0)
        is_learned = torch.as_tensor(batch.key != -1)
        return is_learned * (4.0 + 4 * (is_learned.cumsum(1) == 1))

    reported = {}
    update = ReplayMemory.update_priorities

    def noting(memory, keys, errors):
        kept = np.asarray(errors)[np.asarray(keys) >= 0]
        reported.setdefault(len(memory) == 30, set()).update(kept.round(3).tolist())
        update(memory, keys, errors)

    monkeypatch.setattr(DQN, "learn", learn)
    monkeypatch.setattr(ReplayMemory, "update_priorities", noting)
    filled(gym.make("CartPole-v1"), 30).save("shown")
    sequences = {"recurrent": True, "sequence_length": 2, "burn_in": 0} if recurrent else {}
    settings = QUICK | sequences | {"overlap": True, "prioritized": True}
    train(**settings, preload="shown", demonstration_share=0.5)
    # A sequence's priority is 0.9 of its largest error and 0.1 of its mean.
    wanted = {8.0, 0.9 * 8 + 0.1 * 6} if recurrent else {8.0}
    assert [sorted(reported[is_shown]) for is_shown in (True, False)] == [
        pytest.approx(sorted(wanted))
    ] * 2
