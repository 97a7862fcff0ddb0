"""Augmentation, annealing and resets: each against its formula, and each in a run."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from envs import Count, Drift
from gymnasium import spaces
from helpers import QUICK, assert_same_run, in_legs, weights, with_dropout
from pieces import At

from relive.agents import DQN
from relive.agents.resets import shrink_and_perturb
from relive.configs import AgentConfig, Config, ConfigError
from relive.training import schedules, train
from relive.training.errors import RunError
from relive.training.evaluation import evaluator_for
from relive.wrappers.atari_pipeline import ServingAtariEnv, atari

PLAIN = QUICK | {"validate_every": 0, "score": "last", "eval_episodes": 0, "n_step": 1}
SMALL_CNN = {"convolutions": [[16, 8, 8]], "steps": 100}
pytestmark = pytest.mark.filterwarnings("ignore:.*(ignores its seed|no update|No episode ended)")


def picture(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def moved(image, axes, down, across):
    """Padded by repeating the edges, and then cropped."""
    pads = [(2, 2) if axis in axes else (0, 0) for axis in range(image.ndim)]
    window = [slice(None)] * image.ndim
    for axis, move in zip(axes, (down, across), strict=True):
        window[axis] = slice(2 + move, 2 + move + image.shape[axis])
    return np.pad(image, pads, "edge")[tuple(window)]


@pytest.mark.setting("augment_shift")
@pytest.mark.parametrize(
    ("shape", "axes"), [((2, 36, 38), (1, 2)), ((36, 40, 3), (0, 1)), ((2, 36, 36, 3), (1, 2))]
)
def test_each_picture_is_a_padded_crop_of_the_stored_one(shape, axes, batches):
    space = spaces.Dict(image=picture(*shape), other=spaces.Box(0, 1, (2,)))
    result = train(partial(Drift, space, 9), **PLAIN | SMALL_CNN, augment_shift=2)
    stored = result.memory.transitions()
    moves = [(down, across) for down in range(-2, 3) for across in range(-2, 3)]

    def move_of(seen, real):
        (move,) = [move for move in moves if np.array_equal(seen, moved(real, axes, *move))]
        return move

    found = []
    for batch in batches:
        real = stored[batch.key]
        assert np.array_equal(batch.obs["other"], real.obs["other"])
        now = map(move_of, batch.obs["image"], real.obs["image"])
        found += zip(
            now, map(move_of, batch.next_obs["image"], real.next_obs["image"]), strict=True
        )
    assert {move for pair in found for move in pair} >= {(-2, -2), (2, 2), (-2, 2), (0, 0)}
    assert np.mean([now == then for now, then in found]) < 0.2


@pytest.mark.setting("augment_intensity")
def test_each_picture_is_scaled_by_a_clipped_normal(batches):
    settings = PLAIN | SMALL_CNN | {"batch_size": 64, "augment_intensity": 0.1}
    stored = train(partial(Drift, picture(2, 36, 36), 9), **settings).memory.transitions().obs
    gains = []
    for batch in batches:
        for seen, real in zip(batch.obs, stored[batch.key].astype(float), strict=True):
            gains.append(seen[real < 200].sum() / real[real < 200].sum())
            assert abs(seen - np.minimum(real * gains[-1], 255)).max() <= 1.1
    assert (min(gains), max(gains)) == pytest.approx((0.8, 1.2), abs=0.002)
    assert np.std(gains) == pytest.approx(0.096, abs=0.01)


@pytest.mark.setting("anneal_steps", "n_step_start", "gamma_start")
def test_the_horizon_anneals_as_bbfs_and_starts_again_after_a_reset(batches):
    settings = PLAIN | {"n_step": 3, "gamma": 0.997, "n_step_start": 12, "gamma_start": 0.9}
    settings |= {"anneal_steps": 100, "reset_every": 200, "batch_size": 64, "update_every": 10}
    train(partial(Count, 10_000, pay=1), **settings)
    for step, batch in zip(range(60, 401, 10), batches, strict=True):
        share = min((step - (200 if step > 200 else 50)) / 100, 1)
        n = round(12 * (3 / 12) ** share)
        gamma = 1 - 0.1 * (0.003 / 0.1) ** share
        assert batch.discount.min() == pytest.approx(gamma**n)
        assert batch.reward.max() == pytest.approx(sum(gamma**i for i in range(n)))


@pytest.mark.setting("reset_every", "reset_until")
def test_resets_come_when_they_are_due(monkeypatch):
    steps = []
    config = Config(reset_every=40, reset_until=130, learning_starts=50)
    assert {schedules.last_reset(config, step) for step in range(400)} == {0, 80, 120}
    runs = []
    monkeypatch.setattr(
        "relive.training.callbacks.control.shrink_and_perturb",
        lambda *_: steps.append(runs[0].step),
    )
    settings = PLAIN | {"num_envs": 3, "reset_every": 40, "reset_until": 130}
    train(**settings, callbacks=[At(3, runs.append)])
    assert steps == [84, 123]


def test_the_last_agent_of_a_run_is_never_one_that_was_just_reset():
    whole = train(**PLAIN | {"steps": 200})
    assert torch.equal(
        weights(train(**PLAIN | {"steps": 200}, reset_every=200).agent), weights(whole.agent)
    )


@pytest.mark.parametrize("network", [None, with_dropout])
def test_a_reset_mixes_the_encoder_with_a_new_draw_and_replaces_the_heads(network):
    config = AgentConfig(hidden=(8, 8), dueling=True)
    agent = DQN(spaces.Box(0, 1, (4,)), spaces.Discrete(2), config, seed=0, network=network)
    agent.online.trunk[0].bias.requires_grad_(False)
    mixed, fresh = copy.deepcopy(agent), copy.deepcopy(agent)
    shrink_and_perturb(mixed, 0.8, seed=1)
    shrink_and_perturb(fresh, 0.0, seed=1)
    for side in ("online", "target"):
        old, new, drawn = (getattr(each, side).state_dict() for each in (agent, mixed, fresh))
        for name in old:
            keep = 0 if name.startswith(("advantage", "value")) else 0.8
            assert torch.equal(old[name], drawn[name]) == (name == "trunk.0.bias")
            torch.testing.assert_close(new[name], keep * old[name] + (1 - keep) * drawn[name])
    assert not torch.equal(mixed.online.value[0].weight, mixed.target.value[0].weight)


@pytest.mark.setting("reset_keep")
@pytest.mark.parametrize("keep", [0.0, 1.0])
def test_a_run_keeps_that_share_and_its_optimizer_starts_again_for_the_heads(keep):
    seen = []

    def look(run):
        state = run.agent.optimizer.state_dict()
        steps = [
            state[f"online.{part}.0.weight"]["steps"].item() for part in ("trunk", "advantage")
        ]
        seen.append((run.agent.online.trunk[0].weight.clone(), steps))

    settings = PLAIN | {"hidden": [8, 8], "reset_every": 200, "reset_keep": keep, "update_every": 8}
    train(**settings, callbacks=[At(202, look), At(204, look)])
    (before, earlier_steps), (after, steps) = seen
    assert (torch.equal(before, after), earlier_steps, steps) == (keep == 1, [19, 19], [19, 0])


def test_evaluation_steps_no_game_that_is_over(monkeypatch):
    steps, send = [], ServingAtariEnv.send
    monkeypatch.setattr(
        ServingAtariEnv, "send", lambda env, a: steps.append(len(a)) or send(env, a)
    )
    env = atari("Breakout")
    small = AgentConfig(convolutions=((1, 8, 8),), hidden=())
    agent = DQN(env.single_observation_space, env.single_action_space, small, seed=0)
    evaluator = evaluator_for(agent, "ALE/Breakout-v5", {"eval_epsilon": 1.0, "threads": 2})
    games = evaluator.score(agent, [1, 2, 3])
    assert len({game.length for game in games}) > 1 and games[0].info["lives"] == 0
    assert sum(steps) == sum(game.length for game in games)


@pytest.mark.parametrize("overlap", [False, True])
def test_all_the_later_parts_combine_and_resume_exactly(overlap):
    settings = QUICK | {"steps": 140, "overlap": overlap, "prioritized": True, "n_step": 2}
    settings |= {"augment_shift": 2, "augment_intensity": 0.05, "anneal_steps": 20}
    settings |= {"reset_every": 40, "weight_decay": 0.1, "munchausen": 0.9, "noisy": True}
    settings |= {"distribution": "implicit", "atoms": 3, "dueling": True, "batch_size": 2}
    settings |= {"impala_width": 1, "impala_pool": 2, "spectral_norm": True, "threads": 1}
    settings |= {"muon": True, "frame_differences": 4}
    env = partial(Drift, picture(2, 36, 36), 9)
    in_legs(env, settings, [80, 106, 140])
    assert_same_run("legs", train(env, **settings).folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"augment_shift": 4}, "need a picture.*The observation is Box"),
        ({"anneal_steps": 9, "gamma": 1}, "both gammas below 1"),
        ({"spectral_norm": True}, "set impala_width"),
        ({"impala_width": 1}, "impala_width needs an image"),
        ({"cloning": True, "munchausen": 0.9}, "set munchausen to 0"),
    ],
)
def test_what_makes_no_sense_is_refused_by_name(settings, message):
    with pytest.raises((ConfigError, RunError, ValueError), match=message):
        train(**QUICK | settings)


@pytest.mark.setting("skip_newest")
@pytest.mark.parametrize("prioritized", [False, True])
def test_the_newest_rows_are_never_sampled_and_keep_their_priority(prioritized, batches):
    settings = PLAIN | {"steps": 80, "batch_size": 999, "capacity": 70, "prioritized": prioritized}
    memory = train(**settings, skip_newest=5, update_every=8).memory
    assert [batch.key.max() for batch in batches] == [step - 6 for step in (56, 64, 72, 80)]
    assert memory.probabilities()[-5:].tolist() == [memory.probabilities().max()] * 5
    assert set(memory.sample(9, skip_newest=100).key) == {10}
