"""The settings of validation, evaluation and the score."""

import numpy as np
import pytest
from settings.probes import GREEDY, Corridor, logged, logged_at, set_values, tiny_run

from relive.agents import DQN
from relive.memory import ReplayMemory


@pytest.fixture
def scripted_run(spy):
    """A run whose agent is perfect after the updates in `good`, and otherwise worthless.

    There is one update a step. An episode has two steps, and a perfect agent earns 2 in it.
    """

    def run(good, **settings):
        def overwrite_weights(call):
            set_values(call.self.online, [0, 1] if len(learns) in good else [1, 0])

        learns = spy.on(DQN, "learn", then=overwrite_weights)
        every_step = {"learning_starts": 0, "update_every": 1, "eval_episodes": 3}
        return tiny_run(lambda: Corridor(2, pay=0, bonus=1), **GREEDY | every_step | settings)

    return run


def evaluation_acts(spy):
    """The calls of `act` after the 40 steps of training, without those of the random baseline."""
    return [act for act in spy.acts[40:] if act.epsilon < 1]


@pytest.mark.setting("score")
@pytest.mark.parametrize(
    ("kind", "score", "model_step"),
    [("last", 0, 40), ("best", 2, 20), ("training", 1, 40)],
)
def test_the_score_is_of_the_last_agent_the_best_or_training(scripted_run, kind, score, model_step):
    # Of the last ten episodes, which start at step 20, the first five are perfect.
    result = scripted_run(range(20, 30), score=kind, validate_every=10, score_episodes=10)
    assert logged(result, "validation_return") == [0, 2, 0, 0]
    assert result.summary["score"] == score
    assert result.summary["score_kind"] == kind
    assert result.summary["model_step"] == model_step
    assert result.agent.act(np.float32([0, 0])) == (kind == "best")


@pytest.mark.setting("score_episodes", "score_steps")
@pytest.mark.parametrize(
    ("settings", "score"),
    [
        ({"score_episodes": 2}, 2),
        ({"score_episodes": 8}, 0.5),
        ({"score_steps": 8}, 1),
    ],
)
def test_a_training_score_covers_the_last_episodes_or_steps(scripted_run, settings, score):
    result = scripted_run(range(36, 41), score="training", **settings)
    assert logged(result, "episode_return")[-4:] == [0, 0, 2, 2]
    assert result.summary["score"] == score


@pytest.mark.setting("eval_episodes", "eval_envs")
def test_evaluation_plays_its_episodes_on_its_copies_and_stores_nothing(spy):
    result = tiny_run(eval_episodes=7, eval_envs=3)
    assert result.summary["eval_returns"] == [5] * 7
    assert max(len(act.result) for act in evaluation_acts(spy)) == 3
    assert len(result.memory) == 40


@pytest.mark.setting("eval_epsilon")
@pytest.mark.parametrize(("epsilon", "score"), [(0, 2), (0.5, 1.5)])
def test_evaluation_takes_random_actions_with_its_own_epsilon(scripted_run, epsilon, score):
    result = scripted_run(range(41), eval_epsilon=epsilon, eval_episodes=200)
    assert result.summary["score"] == pytest.approx(score, abs=0.15)


@pytest.mark.setting("eval_noise")
@pytest.mark.parametrize("eval_noise", [False, True])
def test_evaluation_is_noisy_only_on_request(spy, eval_noise):
    result = tiny_run(noisy=True, noise_sigma=20, eval_noise=eval_noise, eval_episodes=20)
    was_greedy = [
        np.array_equal(act.result, result.agent.values(act.obs).argmax(axis=1))
        for act in evaluation_acts(spy)
    ]
    assert was_greedy
    assert all(was_greedy) != eval_noise


@pytest.mark.setting("eval_max_steps")
def test_only_evaluation_episodes_are_cut_at_eval_max_steps(recwarn):
    result = tiny_run(eval_max_steps=3, eval_episodes=2)
    assert result.summary["eval_returns"] == [3, 3]
    assert set(logged(result, "episode_length")) == {5}


@pytest.mark.setting("validate_every", "validation_starts")
@pytest.mark.parametrize(
    ("every", "starts", "expected"),
    [(0, 0, []), (12, 0, [12, 24, 36]), (12, 13, [24, 36]), (12, 24, [24, 36])],
)
def test_validations_have_their_start_and_their_period(every, starts, expected):
    result = tiny_run(validate_every=every, validation_starts=starts, validation_episodes=1)
    assert logged_at(result, "validation_return") == expected


@pytest.mark.setting("validate_above")
def test_validation_waits_for_the_mean_of_ten_training_episodes(scripted_run):
    # The fifth perfect episode ends at step 34, and brings that mean to 1.
    result = scripted_run(range(24, 41), validate_every=10, validate_above=1)
    assert logged_at(result, "validation_return") == [34, 40]


@pytest.mark.setting("validation_episodes", "validation_steps")
@pytest.mark.parametrize(("steps", "episodes"), [(0, 7), (12, 3)])
def test_a_validation_plays_whole_episodes_by_count_or_by_steps(spy, steps, episodes):
    length = {"validation_steps": steps} if steps else {"validation_episodes": 7}
    tiny_run(validate_every=40, eval_envs=1, **length)
    assert len(evaluation_acts(spy)) == 5 * episodes


@pytest.mark.setting("stop_early", "stop_return")
@pytest.mark.parametrize(
    ("stop_early", "stop_return", "steps"),
    [(True, 2, 20), (True, 2.5, 40), (False, 2, 40)],
)
def test_a_run_stops_once_validation_reaches_the_goal(scripted_run, stop_early, stop_return, steps):
    goal = {"stop_early": stop_early, "stop_return": stop_return}
    result = scripted_run(range(15, 41), score="best", validate_every=10, **goal)
    assert result.summary["steps"] == steps
    assert result.summary["stopped_early"] == (steps < 40)


@pytest.mark.setting("held_out_states")
def test_mean_max_q_is_measured_on_that_many_fixed_states(spy):
    asked = spy.on(ReplayMemory, "held_out_states")
    result = tiny_run(held_out_states=7, log_every=20)
    states = asked[0].result
    assert len(states) == 7
    expected = result.agent.values(states).max(axis=1).mean()
    assert logged(result, "mean_max_q")[-1] == pytest.approx(expected)
    assert tiny_run(held_out_states=0).summary["mean_max_q"] is None
