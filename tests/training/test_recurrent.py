"""A recurrent agent: what it learns from, and how its state is carried."""

import runpy
from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
from envs import Count, Drift, Masked
from gymnasium import spaces
from helpers import EVERYTHING, QUICK, ROOT, assert_same_run, filled, in_legs, metrics, relive
from pieces import Cautious

from relive.agents import DQN, Rule
from relive.configs import AgentConfig, ConfigError
from relive.memory import ReplayMemory, Sequences
from relive.memory.datasets import episodes
from relive.training import evaluate, train
from relive.training.settings import for_new_run

EXAMPLE = runpy.run_path(str(ROOT / "examples/hidden_state.py"))
RECALL = f"{ROOT}/examples/hidden_state.py:Recall"
SHORT = QUICK | {"recurrent": True, "recurrent_units": 6, "sequence_length": 4, "burn_in": 2}
SHORT |= {"steps": 200, "update_every": 16}
VECTOR = spaces.Box(-1, 1, (3,))
PARTS = spaces.Dict(state=VECTOR, place=spaces.Discrete(4))
pytestmark = pytest.mark.filterwarnings("ignore:.*(ignores its seed|no update|No episode ended)")


def new_agent(space=VECTOR, seed=0, rule=None, **settings):
    config = AgentConfig(recurrent=True, recurrent_units=6, hidden=(8, 8), **settings)
    return DQN(space, spaces.Discrete(3), config, seed=seed, rule=rule)


@pytest.mark.setting("recurrent")
def test_it_recalls_a_cue_wherever_it_is_played_and_plain_dqn_cannot(capsys):
    settings = {"env_kwargs": {"delay": 3}, "steps": 6_000, "learning_starts": 500}
    settings |= {"target_every": 200, "learning_rate": 5e-3, "hidden": [16], "recurrent_units": 16}
    settings |= {"update_every": 16, "epsilon_steps": 3_000, "batch_size": 32}
    result = train(RECALL, **settings, recurrent=True)
    assert result.summary["score"] == 1
    assert train(RECALL, "recurrent", **settings, recurrent=False).summary["score"] < 0.5
    agent, env = DQN.load(result.folder), EXAMPLE["Recall"](3)
    assert evaluate(agent, env, episodes=20) == [1] * 20
    assert [EXAMPLE["play"](agent, env, seed) for seed in range(20)] == [1] * 20
    assert "mean 1 over 100" in relive(capsys, "eval", result.folder)[1]
    assert "a state of 16 floats" in relive(capsys, "export", result.folder, "--out=a.pt2")[1]


@pytest.mark.setting("recurrent_units")
@pytest.mark.parametrize("overlap", [False, True])
def test_each_row_holds_the_state_of_its_own_episode_from_before_its_observation(overlap):
    settings = SHORT | {"num_envs": 3, "learning_starts": 1_000, "overlap": overlap}
    result = train(partial(Drift, VECTOR, 9), **settings)
    for (steps,) in episodes(result.memory, len(result.memory)):
        state = np.zeros(6, np.float32)
        for obs, stored in zip(steps.obs, steps.extras["recurrent_state"], strict=True):
            np.testing.assert_allclose(stored, state, atol=1e-6)
            result.agent.act(obs, state=state)
        assert state.any()


@pytest.mark.parametrize(("n_step", "double"), [(1, False), (3, True)])
def test_an_update_is_that_of_a_loop_over_the_steps(n_step, double):
    agent = new_agent(loss="squared", double=double)
    agent.target.load_state_dict(new_agent(seed=1).online.state_dict())
    rows = filled(Drift(VECTOR, 14), 60).transitions()
    rng = np.random.default_rng(0)
    states = rng.random((60, 6), np.float32)
    memory = ReplayMemory(60, n_step=n_step, gamma=0.9, seed=0, prioritized=True)
    memory.add_batch(
        rows.obs, rng.integers(3, size=60), rows.reward, rows.next_obs, rows.terminated,
        rows.truncated, rows="consecutive", extras={"recurrent_state": states},
        priority=rng.random(60),
    )  # fmt: skip
    batch = Sequences(memory, length=4, burn_in=3).sample(20)

    def values_after(network, first, start, seen):
        state = torch.tensor(states[[first]])
        for step, obs in enumerate(seen, first):
            state = state.detach() if step == start else state  # The burn-in has no gradient.
            values, state = network.step(torch.tensor(obs[None]), state)
        return values[0]

    errors = torch.zeros(batch.key.shape)
    for i, column in zip(*np.nonzero(batch.key >= 0), strict=True):
        key = batch.key[i, column]
        first, start = key - column, batch.key[i][batch.key[i] >= 0][0]
        last = key
        while last < min(key + n_step - 1, 59) and not rows.terminated[last] | rows.truncated[last]:
            last += 1
        seen = [*rows.obs[first : last + 1], rows.next_obs[last]]
        following = values_after(agent.target, first, start, seen)
        judge = values_after(agent.online, first, start, seen) if double else following
        reward = sum(0.9**k * r for k, r in enumerate(rows.reward[key : last + 1].tolist()))
        discount = 0 if rows.terminated[last] else 0.9 ** int(last + 1 - key)
        now = values_after(agent.online, first, start, rows.obs[first : key + 1])
        errors[i, column] = (
            reward + discount * following[judge.argmax()] - now[batch.action[i, column]]
        )
    loss = (errors**2 * torch.tensor(batch.weight)).sum() / (batch.key >= 0).sum()
    gradients = torch.autograd.grad(loss, list(agent.online.parameters()))
    torch.testing.assert_close(agent.learn(batch), errors.detach())
    torch.testing.assert_close([p.grad for p in agent.online.parameters()], list(gradients))


@pytest.mark.setting("sequence_length", "burn_in")
def test_a_run_draws_such_sequences_and_gives_each_one_priority(monkeypatch):
    seen = []

    def learn(agent, batch, updates):
        seen.append(batch[:1])
        return torch.tensor(batch.reward)

    monkeypatch.setattr(DQN, "learn", learn)
    settings = SHORT | {"n_step": 1, "batch_size": 1, "alpha": 1, "steps": 400}
    memory = train(partial(Count, 500), **settings).memory
    assert max((batch.key >= 0).sum() for batch in seen) == 4
    assert max((batch.key >= 0).argmax() for batch in seen) == 2
    last = seen[-1][seen[-1].key >= 0]
    priority = 0.9 * last.reward.max() + 0.1 * last.reward.mean()
    np.testing.assert_allclose(memory.shares()[last.key], priority, rtol=1e-5)


@pytest.mark.parametrize(
    ("env", "more"),
    [
        (
            partial(Drift, PARTS, 9),
            EVERYTHING | {"frame_stack": 1, "double": False, "rule": Cautious()},
        ),
        (Masked, {"overlap": True, "distribution": "implicit", "atoms": 3, "munchausen": 0.9}),
        (Masked, {"preload": "shown", "demonstration_share": 0.25, "num_envs": 1, "eval_envs": 1}),
    ],
)
def test_it_resumes_exactly_in_the_middle_of_an_episode(env, more):
    if "preload" in more:
        train(env, **QUICK | {"steps": 40}, out="shown")
    settings = SHORT | {"validate_every": 60} | more
    in_legs(env, settings, [70, 130, 200])
    assert_same_run("legs", train(env, **settings).folder)


def test_it_learns_offline_from_the_rows_of_an_agent_that_had_no_state():
    filled(Count(3), 36).save("log.relive")
    settings = {"offline": True, "preload": "log.relive", "recurrent": True, "hidden": [8]}
    result = train(**settings, steps=20, log_every=10)
    losses = [line["held_out_loss"] for line in metrics(result.folder) if "held_out_loss" in line]
    assert losses[1] < losses[0]


def test_both_exported_files_take_the_state_and_give_the_next():
    agent = new_agent(PARTS, dueling=True, distribution="categorical")
    agent.export("policy.onnx")
    agent.export("policy.pt2")
    session = onnxruntime.InferenceSession("policy.onnx")
    program = torch.export.load("policy.pt2").module()
    rows = filled(Drift(PARTS, 9), 9).transitions()
    state = agent.new_state(3)
    for part in (rows[:3], rows[3:6], rows[6:]):
        by_onnx = session.run(["q_values", "next_state"], part.obs | {"recurrent_state": state})
        by_torch = program(part.to("cpu").obs, torch.tensor(state))
        values = agent.values(part.obs, state=state)
        agent.act(part.obs, epsilon=1, state=state)  # A random action moves the state on too.
        for found in (by_onnx, by_torch):
            np.testing.assert_allclose(found[0], values, atol=1e-5)
            np.testing.assert_allclose(found[1], state, atol=1e-5)


def test_misuse_is_named():
    class Doubling(Rule):
        def loss(self, online, target, batch):
            return online(batch.obs * 2)

    agent, memory = new_agent(), filled(Drift(VECTOR, 9), 9)
    obs = memory.sample(2).obs
    for message, call in {
        "needs its state.*new_state": lambda: agent.act(obs),
        "needs its state. Start": lambda: agent.values(obs),
        r"new_state\(2\)": lambda: agent.act(obs, state=agent.new_state()),
        "must be an array": lambda: agent.act(obs[0], state=[0] * 6),
        "Draw them with.*Sequences": lambda: agent.learn(memory.sample(2)),
        "only for those of batch.obs": lambda: new_agent(rule=Doubling()).learn(
            memory.sample_sequences(2, 3)
        ),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    with pytest.raises(ConfigError, match="hindsight and recurrent"):
        train(recurrent=True, hindsight=True)


def test_a_game_keeps_the_atari_presets_schedules_and_plays_to_its_end():
    plain, ours = (
        for_new_run(None, {"env": "ALE/Pong-v5", "recurrent": on}) for on in (False, True)
    )
    for name in ("steps", "learning_rate", "hidden", "eval_max_steps"):
        assert getattr(ours, name) == getattr(plain, name)
    assert ours.recurrent and ours.batch_size == 16
