"""Hindsight and demonstrations in a run."""

import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from envs import Count
from helpers import EVERYTHING, QUICK, ROOT, assert_same_run, filled, in_legs
from pieces import At

from relive.agents import DQN
from relive.configs import ConfigError
from relive.training import train
from relive.training.errors import RunError

BITS = {"env_kwargs": {"bits": 4}, "hindsight": True}
BIT_FLIPPING = f"{ROOT}/examples/bit_flipping.py:BitFlipping"


@pytest.mark.setting("hindsight")
def test_hindsight_learns_what_plain_dqn_does_not():
    example = runpy.run_path(str(ROOT / "examples/bit_flipping.py"))
    settings = example["SETTINGS"] | {"steps": 10_000, "epsilon_steps": 3_000, "target_every": 200}
    run = partial(train, example["BitFlipping"], env_kwargs={"bits": 10})
    assert run(**settings).summary["eval_info"]["is_success"] > 0.7
    assert run(**settings | {"hindsight": False}).summary["eval_info"]["is_success"] < 0.3


@pytest.mark.setting("hindsight_share")
@pytest.mark.parametrize("share", [0.0, 0.9])
def test_that_share_of_rows_is_relabelled(share, batches):
    settings = QUICK | BITS | {"env_kwargs": {"bits": 30}, "hindsight_share": share}
    stored = train(BIT_FLIPPING, **settings).memory.transitions().obs["desired_goal"]
    changed = [(b.obs["desired_goal"] != stored[b.key]).any(axis=1) for b in batches]
    assert np.mean(changed) == pytest.approx(share, abs=0.05)


@pytest.mark.parametrize("more", [{"async_envs": True, "eval_envs": 1}, {"overlap": True}])
def test_hindsight_with_demonstrations_resumes_exactly_with_everything(more):
    shown = train(BIT_FLIPPING, **QUICK | BITS | {"steps": 60}).folder
    settings = QUICK | EVERYTHING | BITS | {"frame_stack": 1, "n_step": 3, "steps": 160}
    settings |= {"preload": str(shown), "demonstration_share": 0.25, "eval_episodes": 0}
    settings |= {"validate_every": 0, "score": "last"}
    whole = train(BIT_FLIPPING, **settings | more | {"async_envs": False})
    in_legs(BIT_FLIPPING, settings | more, [160] if "async_envs" in more else [100, 160])
    assert_same_run("legs", whole.folder)


def test_hindsight_is_refused_where_it_makes_no_sense():
    with pytest.raises(RunError, match="Dict with 'achieved_goal'.*observation is Box"):
        train(**QUICK, hindsight=True)
    with pytest.raises(ConfigError, match="frame_stack"):
        train(BIT_FLIPPING, **QUICK | BITS, frame_stack=2)
    scaled = [{"name": "gymnasium.wrappers:ClipReward", "min_reward": -0.5, "max_reward": 0}]
    with pytest.raises(RunError, match="do not clip, scale or wrap"):
        train(BIT_FLIPPING, **QUICK | BITS, wrappers=scaled)


@pytest.mark.setting("demonstration_share")
def test_demonstrations_keep_their_share_of_every_batch_for_good(batches):
    filled(Count(5, pay=7), 10).save("shown.relive")
    settings = QUICK | {"preload": "shown.relive", "demonstration_share": 0.25, "n_step": 1}
    settings |= {"capacity": 20, "updates_per_burst": 3, "out": "run", "resume": True}
    with pytest.warns(match="did not repeat|ignores its seed"):
        train(partial(Count, 5, pay=1), **settings | {"steps": 200})
        Path("shown.relive").unlink()  # The checkpoint has them.
        result = train(partial(Count, 5, pay=1), **settings)
    assert len(batches) == result.summary["updates"] > 100
    assert all(sorted(batch.reward) == [1] * 6 + [7] * 2 for batch in batches)
    assert set(result.memory.transitions().reward) == {1}


def test_each_memory_gets_the_priorities_of_its_own_rows(monkeypatch):
    filled(Count(5, pay=7), 10).save("shown.relive")
    monkeypatch.setattr(DQN, "learn", lambda agent, batch, updates: batch.reward)
    settings = QUICK | {"preload": "shown.relive", "demonstration_share": 0.5, "n_step": 1}
    sources = []
    with pytest.warns(match="ignores its seed"):
        result = train(
            partial(Count, 5, pay=1), **settings, prioritized=True, alpha=1,
            callbacks=[At(400, lambda run: sources.append(run.loop.sampler))],
        )  # fmt: skip
    for memory, priority in ((result.memory, 1), (sources[0].memories[1], 7)):
        np.testing.assert_allclose(memory.shares(), priority, rtol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"demonstration_share": 0.5}, "needs preload"),
        ({"demonstration_share": 0.01, "preload": "x"}, "rows of both kinds"),
        ({"demonstration_share": 1, "preload": "x"}, "rows of both kinds"),
    ],
)
def test_a_share_that_cannot_be_kept_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        train(**QUICK | settings)
