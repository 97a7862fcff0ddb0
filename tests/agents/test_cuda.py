"""These skip without a GPU."""

import copy

import numpy as np
import pytest
import torch
from envs import Drift, Masked
from gymnasium import spaces
from helpers import EVERYTHING, QUICK, assert_same_run, filled, in_legs, with_dropout

from relive.agents import DQN
from relive.agents.fast import cuda
from relive.configs import AgentConfig
from relive.training import train
from relive.training.system import torch_settings

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
THREE, PIXELS = spaces.Discrete(3), spaces.Box(0, 255, (4, 84, 84), np.uint8)
NESTED = spaces.Dict(
    a=spaces.Box(-1, 1, (3,), np.float64), b=spaces.Discrete(4), c=spaces.Box(0, 1, (6, 6, 2), bool)
)
RAINBOW = {"double": True, "dueling": True, "noisy": True, "distribution": "categorical"}
PLAIN, PINNED, GRAPHED = ({"cuda_pinned": level > 0, "cuda_graph": level > 1} for level in range(3))
FAMILIES = [
    (PIXELS, {"same_padding": True}),
    (PIXELS, RAINBOW | {"encoder_grad_scale": 0.5}),
    (PIXELS, {"optimizer": "rmsprop", "max_grad_norm": 0.1, "loss": "clipped"}),
    (NESTED, {"distribution": "quantile", "layer_norm": True, "target_tau": 0.5}),
]


def lessons(space, settings, device):
    """The errors and values of an agent that learns in bursts of one and two, and its weights."""
    config = AgentConfig(learning_rate=1e-4, optimizer_eps=1e-3, **settings)
    agent, seen = DQN(space, THREE, config, seed=0, device=device), []
    memory = filled(Drift(space, 9), 40, prioritized=True)
    with torch_settings(1, seed=0):
        for updates in [1, 2] * (cuda.WARM_UP_CALLS + 3):
            batch = memory.sample(8)
            seen += [agent.learn(batch, updates), agent.loss, torch.tensor(agent.values(batch.obs))]
            memory.update_priorities(batch.key, batch.reward)
            agent.update_target()
    assert len(getattr(agent.path, "_recordings", ())) == 3 * (device == "cuda") * config.cuda_graph
    return [tensor.detach().cpu() for tensor in (*seen, *agent.online.parameters())]


@pytest.mark.parametrize(("space", "family"), FAMILIES)
def test_a_gpu_makes_the_cpus_updates(space, family, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    on_gpu, on_cpu = (lessons(space, family | GRAPHED, device) for device in ("cuda", "cpu"))
    torch.testing.assert_close(on_gpu, on_cpu, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(("space", "family"), [*FAMILIES, (PIXELS, {"bfloat16": True})])
@pytest.mark.setting("cuda_pinned", "cuda_graph")
def test_graphs_and_pinned_memory_change_no_bit(space, family):
    plain = lessons(space, family | PLAIN, "cuda")
    for path in (PINNED, GRAPHED):
        torch.testing.assert_close(lessons(space, family | path, "cuda"), plain, atol=0, rtol=0)


@pytest.mark.parametrize("path", [PINNED, GRAPHED])
def test_batches_that_queue_behind_a_busy_gpu_stay_whole(path):
    memory = filled(Drift(NESTED, 9), 40)
    batches = [memory.sample(8) for _ in range(15)]
    ours, plain = (
        DQN(NESTED, THREE, AgentConfig(**p), seed=0, device="cuda") for p in (path, PLAIN)
    )
    with torch_settings(1, seed=0):
        wanted, got = [plain.learn(b) for b in batches], [ours.learn(b) for b in batches[:10]]
        torch.cuda._sleep(10**9)
        got += [ours.learn(batch) for batch in batches[10:]]
        assert not torch.cuda.current_stream().query(), "learning waited for the GPU"
    torch.testing.assert_close(got, wanted, atol=0, rtol=0)


def test_graphs_follow_the_shape_the_mode_and_a_copy(monkeypatch):
    monkeypatch.setattr(cuda, "MOST_GRAPHS", 2)
    agent = DQN(PIXELS, THREE, AgentConfig(**GRAPHED), seed=0, device="cuda")
    obs = np.ones((3, 4, 84, 84), np.uint8)
    with torch.inference_mode():
        wanted = [agent.values(obs[:rows]) for rows in (1, 2, 3) * 5][:3]
    other = copy.deepcopy(agent)
    torch.nn.init.constant_(other.online.advantage[-1].bias, torch.nan)
    for rows in (1, 2, 3):
        np.testing.assert_array_equal(agent.values(obs[:rows]), wanted[rows - 1])
        assert np.isnan(other.values(obs[:rows])).all()
    assert len(agent.path._recordings) == 2


def test_graphs_follow_weights_that_are_frozen_or_moved():
    batch, agents = filled(Drift(NESTED, 9), 20).sample(8), []
    for path in (PLAIN, GRAPHED):
        agents.append(agent := DQN(NESTED, THREE, AgentConfig(**path), seed=0, device="cuda"))
        with torch_settings(1, seed=0):
            for step in range(18):
                agent.online.encoder.requires_grad_(step < 6)
                if step == 12:
                    old = [weight.data for weight in agent.online.parameters()]
                    agent.online.cpu().cuda()
                    assert old[0].data_ptr() != next(agent.online.parameters()).data_ptr()
                agent.learn(batch)
    torch.testing.assert_close(*(agent.online.state_dict() for agent in agents), atol=0, rtol=0)


def test_your_own_encoder_may_branch():
    class Branching(torch.nn.Module):
        def forward(self, obs):
            return obs if obs.sum() > 0 else -obs

    space, config = spaces.Box(-1, 1, (2,)), AgentConfig(**GRAPHED)
    agent = DQN(space, THREE, config, seed=0, device="cuda", network=Branching())
    values = [agent.values(np.full(2, sign, np.float32)) for sign in [1] * 5 + [-1]]
    np.testing.assert_array_equal(values[-1], values[0])


def test_auto_leaves_a_small_network_on_the_cpu():
    assert DQN(spaces.Discrete(4), THREE, device="auto").device.type == "cpu"
    assert DQN(PIXELS, THREE, device="auto").device.type == "cuda"


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {"network": with_dropout}),
        (Masked, EVERYTHING),
        ("ALE/Breakout-v5", EVERYTHING | {"max_episode_steps": 45, "threads": 1}),
    ],
)
def test_a_run_resumes_exactly(env, settings):
    settings = QUICK | settings | GRAPHED | {"device": "cuda"}
    in_legs(env, settings, [132, 400])
    assert_same_run("legs", train(env, **settings).folder)


@pytest.mark.parametrize("path", [PLAIN, GRAPHED])
def test_an_overlapped_run_resumes_exactly(path):
    settings = QUICK | EVERYTHING | path | {"device": "cuda", "overlap": True, "threads": 2}
    in_legs(Masked, settings, [132, 400])
    assert_same_run("legs", train(Masked, **settings).folder)


def test_a_run_moves_between_the_gpu_and_the_cpu():
    train(**QUICK | GRAPHED, out="run", device="cuda")
    for steps, device in ((600, "cpu"), (800, "cuda")):
        summary = train(out="run", resume=True, device=device, steps=steps, **PLAIN).summary
        assert (summary["resumed_from_step"], summary["device"]) == (steps - 200, device)
