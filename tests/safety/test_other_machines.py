"""Every family of agent follows CUDA's rules, on a real GPU if there is one. Windows is mocked."""

import io
import os
import sys
from contextlib import nullcontext
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from envs import Drift, Masked
from gymnasium import spaces
from helpers import EVERYTHING, QUICK, filled, with_dropout
from pieces import Stateful
from pretend_gpu import pretend_gpu

from relive.agents import DQN
from relive.agents.networks.images import AdaptiveMaxPool
from relive.configs import load
from relive.memory import ReplayMemory, atomic
from relive.training import cli, evaluate, train
from relive.training.studies import launching, plan

pytestmark = pytest.mark.filterwarnings("ignore")
SHORT = {"steps": 24, "learning_starts": 8, "num_envs": 2, "batch_size": 4, "update_every": 8}
SHORT |= {"hidden": [8], "validate_every": 16, "validation_episodes": 1, "eval_episodes": 1}
SHORT |= {"log_every": 16, "held_out_states": 4, "target_every": 16, "max_episode_steps": 6}
PIXELS = {"env": lambda: Drift(spaces.Box(0, 255, (2, 36, 36), np.uint8), 5)}
FAMILIES = {
    "plain": {"optimizer": "rmsprop", "env": "FrozenLake-v1"},
    "rainbow": EVERYTHING | {"env": Masked},
    "quantile": {"distribution": "quantile", "atoms": 4, "reset_every": 16},
    "implicit": {"distribution": "implicit", "atoms": 4, "munchausen": 0.9},
    "recurrent": {"recurrent": True, "recurrent_units": 4, "sequence_length": 3, "burn_in": 1},
    "pixels": PIXELS | {"augment_shift": 1, "muon": True, "overlap": True, "threads": 2},
    "impala": PIXELS | {"impala_width": 1, "impala_pool": 3, "spectral_norm": True},
    "own": {"network": with_dropout, "rule": Stateful(), "env": "CartPole-v1"},
    "conservative": {"conservative": 1.0, "preload": "log", "demonstration_share": 0.5},
    "cloning": {"cloning": True, "preload": "log", "offline": True, "env": "CartPole-v1"},
    "actors": {"actors": 1, "prioritized": True, "piece_steps": 2},
}


def gpu():
    return nullcontext() if torch.cuda.is_available() else pretend_gpu()


@pytest.mark.parametrize("family", FAMILIES)
def test_it_trains_resumes_loads_and_exports(family, teams):
    settings = SHORT | FAMILIES[family] | {"device": "cuda", "out": "run", "resume": True}
    if settings.get("offline"):
        settings = {
            k: settings[k]
            for k in settings.keys() - {"num_envs", "learning_starts", "update_every"}
        }
    filled(gym.make("CartPole-v1"), 20).save("log")
    with gpu():
        train(**settings)
        result = train(**settings | {"steps": 40})
        agent = DQN.load("run", device="cuda", network=settings.get("network"))
        assert len(evaluate(agent, settings.get("env", "CartPole-v1"), 1)) == 1
        obs, state = result.memory.transitions(0, 3).obs, agent.new_state(3)
        values = agent.values(obs, state=state)
        agent.export("policy.pt2")
    assert result.summary["device"] == "cuda" and result.summary["resumed_from_step"] == 24
    inputs = (obs, state) if family == "recurrent" else (obs,)
    exported = torch.export.load("policy.pt2").module()(*map(torch.as_tensor, inputs))
    np.testing.assert_allclose(exported[0] if inputs[1:] else exported, values, atol=1e-3)


def test_the_stand_in_refuses_what_cuda_does():
    with pretend_gpu():
        there, layer = torch.ones(1, 1, 2).to("cuda"), torch.nn.GRU(2, 2).to("cuda").eval()
        for fault in (there.numpy, lambda: there + torch.ones(2), layer(there)[0].sum().backward):
            with pytest.raises((TypeError, RuntimeError), match="GPU|devices|cuDNN"):
                fault()


def test_a_network_may_lie_on_the_gpu_and_actors_get_it_on_the_cpu(teams):
    with gpu():
        network = torch.nn.Linear(4, 4).to("cuda")
        train(**SHORT, network=network, rule=Stateful().to("cuda"), actors=1, piece_steps=2)
        given = teams[0].make.args[1]
        assert given.network.weight.is_cpu and given.rule.log_scale.is_cpu
        assert not network.weight.is_cpu


def test_auto_passes_over_a_card_that_torch_has_no_kernels_for(monkeypatch):
    def no_kernel(*_, device):
        if device == "cuda":
            raise RuntimeError("CUDA error: no kernel image is available")
        return torch.zeros(1)

    monkeypatch.setattr(torch, "ones", no_kernel)
    both = spaces.Box(0, 255, (1, 36, 36), np.uint8), spaces.Discrete(2)
    with pretend_gpu():
        with pytest.warns(UserWarning, match="Using the CPU"):
            assert DQN(*both, device="auto").device.type == "cpu"
        with pytest.raises(ValueError, match="no kernel image"):
            DQN(*both, device="cuda")


def test_a_local_sweep_gives_each_card_one_run(monkeypatch):
    started = []

    class Process:
        stdin, returncode, polls = io.BytesIO(), 0, 0

        def __init__(self, command, env, **_):
            started.append(env["CUDA_VISIBLE_DEVICES"])

        def poll(self):
            return 0

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.setattr(launching.subprocess, "Popen", Process)
    monkeypatch.setattr("relive.training.studies.sweep.usable_cores", lambda: 16)
    with pretend_gpu(cards=2):
        assert launching.cards_for(plan.jobs(["sb3-cartpole"])) == []
        cli.main(["sweep", "--noisy", "--seeds", "0", "1", "2", "3"])
    assert started == ["3", "5", "3", "5"]


@pytest.mark.parametrize(("size", "side"), [((11, 11), 6), ((9, 14), 4), ((5, 5), 5)])
def test_our_pooling_equals_torchs_with_its_gradient(size, side):
    x = torch.randint(3, (2, 3, *size), generator=torch.manual_seed(0)).float().requires_grad_()
    ours, theirs = AdaptiveMaxPool(size, side)(x), torch.nn.AdaptiveMaxPool2d(side)(x)
    assert torch.equal(ours, theirs)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (ours, theirs)))


def test_btr_is_exported_as_onnx():
    runtime = pytest.importorskip("onnxruntime")
    space = spaces.Box(0, 255, (4, 84, 84), np.uint8, seed=0)
    agent = DQN(space, spaces.Discrete(3), load("btr", impala_width=1, hidden=[8]), seed=0)
    agent.export("btr.onnx")
    obs = space.sample()[None]
    values = runtime.InferenceSession("btr.onnx").run(None, {"obs": obs})[0]
    np.testing.assert_allclose(values, agent.values(obs), atol=1e-4)


def test_windows_is_refused_a_directory_before_anything_is_written(monkeypatch):
    monkeypatch.delattr(os, "pread")
    with pytest.raises(OSError, match="Windows"):
        train(**QUICK, memory_directory="frames")
    assert not list(Path().iterdir()) and len(ReplayMemory(9, compact=True)) == 0


def test_a_run_outlasts_readers_that_block_a_rename(monkeypatch):
    replace, tried = Path.replace, set()

    def held_open(source, target):
        if target.name == "status.json" or source not in tried:
            tried.add(source)
            raise PermissionError("Access is denied")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", held_open)
    monkeypatch.setattr(atomic, "RENAME_WAITS", (0,))
    assert DQN.load(train(**QUICK).folder)


def test_presets_can_be_sent_to_a_file_in_any_code_page(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert cli.main(["presets"]) == 0 and "ε" in sys.stdout.buffer.getvalue().decode()
