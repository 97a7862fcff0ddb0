"""Envs as people write them give right rows and scores, or an error that names the cause."""

import os
import sys
import threading
import warnings
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from envs import Bandit, Faulty, MaskedByMethod
from gymnasium import spaces
from helpers import QUICK, assert_same_run, in_legs, metrics, relive, weights
from pieces import At

from relive.training import evaluate, train
from relive.training.errors import EnvWarning, RunError
from relive.training.studies import scores

ALONE = QUICK | {"num_envs": 1}


class Walk(gym.Env):
    """Shows its step's number, and pays 1 a step. `change(result, k)` alters what step returns."""

    action_space = spaces.Discrete(2)

    def __init__(self, change=None, space=None, length=5):
        self.change, self.length = change, length
        self.observation_space = space or spaces.Box(0, 10**5, (1,))

    def observe(self):
        return np.full(self.observation_space.shape, self.k, self.observation_space.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.k = 0
        return self.observe(), {}

    def step(self, action):
        self.k += 1
        result = [self.observe(), 1.0, self.k == self.length, False, {}]
        return tuple(self.change(result, self.k) if self.change else result)


def giving(position, value):
    """A change that puts `value(k)` at one place of what step returns."""
    return lambda result, k: [*result[:position], value(k), *result[position + 1 :]]


def assert_true_rows(result):
    rows = result.memory.transitions(n_step=1)
    np.testing.assert_array_equal(rows.next_obs, rows.obs + 1)
    np.testing.assert_array_equal(rows.terminated, rows.next_obs.ravel() == 5)
    assert result.summary["score"] == result.summary["train_return_mean"] == 5


class Holder(gym.Env):
    """An env around a simulator that it does not own."""

    def __init__(self, simulator):
        self.simulator = simulator
        self.observation_space, self.action_space = Walk().observation_space, Walk.action_space

    def reset(self, *, seed=None, options=None):
        return self.simulator.reset(seed=seed)

    def step(self, action):
        return self.simulator.step(action)


class Simulator:
    def __init__(self):
        self.reset, self.step = (walk := Walk()).reset, walk.step


SHARED = {
    "itself": lambda: partial(lambda env: env, Walk()),
    "wrapped": lambda: partial(gym.wrappers.TimeLimit, Walk(), 99),
    "held": lambda: partial(Holder, Walk()),
    "simulator": lambda: partial(Holder, Simulator()),
}


@pytest.mark.parametrize("kind", SHARED)
def test_one_env_behind_all_copies_is_refused_and_the_advice_works(kind):
    make = SHARED[kind]()
    with pytest.raises(RunError, match="share one env.*num_envs=1"):
        train(make, **QUICK)
    assert_true_rows(train(make, **ALONE | {"validate_every": 33}))


def test_copies_may_share_data():
    table = {"offset": 0}

    def make():
        env = Walk()
        env.table = table
        return env

    assert_true_rows(train(make, **QUICK))


def test_a_callback_cannot_evaluate_on_the_env_that_is_training():
    env = Walk()
    with pytest.raises(RunError, match="middle of training"):
        train(env, **ALONE, callbacks=[At(3, lambda run: evaluate(run.agent, env))])


class OnlyOne(Faulty):
    is_open = False

    def __init__(self):
        if OnlyOne.is_open:
            raise OSError("the port is taken")
        super().__init__()
        OnlyOne.is_open = True

    def close(self):
        OnlyOne.is_open = False


def test_a_simulator_that_can_exist_only_once_trains_resumes_and_is_checked(capsys):
    settings = ALONE | {"eval_envs": 1, "frame_stack": 2, "validate_every": 70}
    result = in_legs(OnlyOne, settings, [100, 400])
    assert result.summary["score"] == 30
    assert torch.equal(
        weights(result.agent), weights(train(Faulty, **settings | {"eval_envs": 2}).agent)
    )
    assert relive(capsys, "check", f"{__file__}:OnlyOne", "--num-envs=1", "--eval-envs=1")[0] == 0
    with pytest.raises(RunError, match="(?s)port is taken.*eval_envs=1"):
        train(OnlyOne, **ALONE, out="never")
    assert not OnlyOne.is_open and not Path("never").exists()


class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


def test_a_score_is_the_envs_own_return_and_the_agent_learns_from_the_wrappers(capsys):
    result = train(
        lambda: Doubled(Walk()), **QUICK, wrappers=["gymnasium.wrappers:NormalizeReward"]
    )
    assert_true_rows(result)
    assert "NormalizeReward, Doubled" in capsys.readouterr().out
    assert set(train(lambda: Doubled(Walk()), **QUICK).memory.transitions(n_step=1).reward) == {2}


def test_an_env_with_a_time_limit_is_played_to_its_end_and_any_cut_is_reported(capsys, monkeypatch):
    monkeypatch.setattr("relive.training.evaluation.ENDLESS", 20)
    settings = {key: value for key, value in QUICK.items() if key != "eval_max_steps"}
    late = partial(Walk, giving(1, lambda k: 100 * (k == 30)), length=30)
    limited = lambda: gym.wrappers.TimeLimit(late(), 30)  # noqa: E731
    whole = train(limited, **settings).summary
    assert (whole["score"], whole["eval_cut_episodes"]) == (100, 0)
    with pytest.warns(UserWarning, match="2 of 2 evaluation episodes were cut"):
        cut = train(partial(late, length=10**9), **settings)
    assert (cut.summary["score"], cut.summary["eval_cut_episodes"]) == (0, 2)
    assert any(line.get("validation_cut_episodes") == 2 for line in metrics(cut.folder))
    assert train(limited, **settings, eval_max_steps=20).summary["eval_cut_episodes"] == 2
    assert "2 of those episodes were cut" in capsys.readouterr().out


def test_masks_from_a_method_are_obeyed_and_stored():
    MaskedByMethod.illegal_actions = 0
    result = train(lambda: gym.wrappers.TimeLimit(MaskedByMethod(), 5), **QUICK)
    assert MaskedByMethod.illegal_actions == 0
    assert (result.memory.transitions().next_extras["action_mask"].sum(axis=1) == 3).all()


def test_a_run_with_no_update_says_why():
    with pytest.warns(UserWarning, match="no update.*learning_starts"):
        train(**QUICK | {"learning_starts": 400})


ODD_INFOS = [None, 1, "a", [1, 2], {"x": None}, np.zeros(3), np.zeros(2), threading.Lock()]


def odd_info(k):
    return {
        "winner": ODD_INFOS[(k + np.random.default_rng().integers(8)) % 8],
        "final_obs": 1,
        7: 7,
    }


ORDINARY = {
    "odd info": partial(Walk, giving(4, odd_info)),
    "bare number": partial(Walk, giving(0, float)),
    "list": partial(Walk, giving(0, lambda k: [k])),
    "tensor": partial(Walk, giving(0, lambda k: torch.tensor([k]))),
    "int64 in uint8": partial(
        Walk, giving(0, lambda k: np.array([k])), spaces.Box(0, 9, (1,), np.uint8)
    ),
    "array for Discrete": partial(Walk, giving(0, lambda k: np.array([k])), spaces.Discrete(6)),
    "array reward": partial(Walk, giving(1, lambda k: np.ones(1))),
    "numpy flag": partial(Walk, giving(2, lambda k: np.array([k == 5]))),
}


@pytest.mark.filterwarnings("ignore::relive.training.errors.EnvWarning")
@pytest.mark.parametrize("kind", ORDINARY)
def test_an_ordinary_env_trains(kind):
    assert_true_rows(train(ORDINARY[kind], **QUICK))


class NoOptions(Walk):
    def reset(self, seed=None):
        return super().reset(seed=seed)


@pytest.mark.filterwarnings("ignore")
def test_reset_needs_no_options_even_behind_gymnasiums_wrappers():
    gym.register("NoOptions-v0", NoOptions, max_episode_steps=9, disable_env_checker=True)
    assert_true_rows(train("NoOptions-v0", **QUICK))


class WantsTuple(Walk):
    def __init__(self, goal, other):
        assert (goal, other) == ((3, (4,)), [None, [1]])
        super().__init__()


def test_keyword_arguments_arrive_as_given_also_on_a_resume(capsys):
    train(WantsTuple, **QUICK, env_kwargs={"goal": (3, (4,)), "other": [None, [1]]}, out="run")
    assert train(WantsTuple, out="run", resume=True, steps=420).summary["score"] == 5
    Path("mine.toml").write_text(
        "wrappers = [{name = 'gymnasium.wrappers:ReshapeObservation', shape = [2, 2]}]"
    )
    assert train(preset="mine.toml", **QUICK).agent.observation_space.shape == (2, 2)


@pytest.mark.parametrize(
    ("space", "best"),
    [
        (spaces.MultiBinary(2), [1, 0]),
        (spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3, start=-1)]), (1, -1)),
    ],
)
def test_several_discrete_choices_are_learned_and_resume(space, best):
    make = partial(Bandit, space, best)
    settings = QUICK | {"learning_rate": 0.02}
    result = in_legs(make, settings, [100, 400])
    assert result.summary["score"] == 1 and result.agent.act(np.zeros(1)) in space
    assert_same_run("legs", train(make, **settings).folder)


@pytest.mark.filterwarnings("ignore")
def test_every_command_finds_an_id_without_its_version(capsys):
    train("gymnasium.envs:CartPole", **QUICK, out="run")
    assert relive(capsys, "eval", "run", "--video=play.gif")[0] == 0


def test_your_own_pong_is_not_reported_as_atari(monkeypatch):
    monkeypatch.setitem(gym.registry, "Pong-v0", gym.envs.registration.EnvSpec("Pong-v0", Walk))
    result = train("Pong-v0", **QUICK)
    assert_true_rows(result)
    assert scores.of_run(result.folder)[0].env == "Pong-v0 (your own)"


class OldReset(Walk):
    def reset(self):
        return super().reset()[0]


class WrongReset(Walk):
    resets = 0

    def reset(self, **options):
        self.resets += 1
        return np.zeros(1 + (self.resets > 4), np.float32), super().reset(**options)[1]


def wrapped(make):
    return lambda: gym.wrappers.TimeLimit(gym.wrappers.RecordEpisodeStatistics(make()), 99)


def four_values(result, k):
    return [*result[:3], {}]


BROKEN = {
    r"step.*obs holds 8.*Discrete\(8\)": partial(Walk, space=spaces.Discrete(8), length=9),
    r"step 3 .*obs has shape \(2,\).*Box": partial(
        Walk, giving(0, lambda k: np.ones(1 + (k == 3)))
    ),
    r"reset: obs has shape \(2,\)": WrongReset,
    "obs holds 300, which is no uint8": partial(
        Walk, giving(0, lambda k: np.array([300])), spaces.Box(0, 255, (1,), np.uint8)
    ),
    "obs is None": partial(Walk, giving(0, lambda k: None)),
    "obs holds NaN": partial(Walk, giving(0, lambda k: np.float32([np.inf]))),
    "reward is None": partial(Walk, giving(1, lambda k: None)),
    r"terminated is array": partial(Walk, giving(2, lambda k: np.zeros(2, bool))),
    "not five values.*old Gym API": partial(Walk, four_values),
    "step.*old Gym API": wrapped(partial(Walk, four_values)),
    "no info.*old Gym API": OldReset,
    "reset.*old Gym API": wrapped(OldReset),
    "step.*SystemExit.*must not exit": partial(Walk, lambda result, k: sys.exit()),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("message", BROKEN)
def test_train_and_check_both_name_a_fault(message, capsys, monkeypatch):
    monkeypatch.setitem(
        gym.registry,
        "Mine-v0",
        gym.envs.registration.EnvSpec("Mine-v0", BROKEN[message], disable_env_checker=True),
    )
    with pytest.raises(RunError, match=message) as raised:
        train("Mine-v0", **QUICK)
    code, said, _ = relive(capsys, "check", "Mine-v0")
    assert code == 1 and str(raised.value).splitlines()[0][-40:] in said


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("reuse", "reuses its observation array"),
        ("outside", "outside its space"),
        ("seed", "ignores its seed"),
        ("endless", "No episode ended"),
    ],
)
def test_train_warns_of_what_check_calls_a_fault(fault, message):
    with pytest.warns(EnvWarning, match=message):
        train(partial(Faulty, fault), **QUICK)


def test_a_sound_env_gets_no_warning():
    with warnings.catch_warnings(action="error"):
        assert train(Faulty, **QUICK).summary["score"] == 30


def test_workers_pass_on_any_info_and_a_dead_one_is_named():
    def change(result, k):
        if os.path.exists("die"):
            os._exit(3)
        return [*result[:4], {"lock": threading.Lock(), "k": k}]

    make = partial(gym.wrappers.TimeLimit, Faulty(), 5)

    def worker_env():
        env = make()
        step = env.step
        env.step = lambda action: tuple(change(step(action), 5))
        return env

    settings = ALONE | {"async_envs": True, "log_info": ["k"], "eval_envs": 1, "out": "run"}
    with pytest.raises(RunError, match="process of an env died in its step, with exit code 3"):
        train(worker_env, **settings, callbacks=[At(220, lambda run: Path("die").touch())])
    assert {"validation_k": 5}.items() <= next(
        m for m in metrics("run") if "validation_k" in m
    ).items()


def test_a_video_of_an_env_that_cannot_draw_and_a_network_that_cannot_fit_are_named(capsys):
    train(Faulty, **QUICK, out="run")
    assert "draws no picture" in relive(capsys, "eval", "run", "--video=play.gif")[2]
    huge = str([65536] * 40)
    assert "Make the hidden layers narrower" in relive(capsys, "train", "--hidden", huge)[2]
