import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from helpers import QUICK, relive

from relive.agents import DQN
from relive.agents.export import input_names
from relive.agents.networks.encoders import leaf_spaces
from relive.configs import AgentConfig
from relive.memory.nest import leaves, map_leaves, take
from relive.training import train

VECTOR = spaces.Box(-1, 1, (3,))
PARTS = spaces.Dict(
    image=spaces.Box(0, 255, (2, 37, 40), np.uint8),
    place=spaces.Discrete(4, start=1),
    pair=spaces.Tuple([spaces.Box(-1, 1, (2,), np.float64), spaces.MultiBinary(2)]),
)
CASES = {
    "mean": (VECTOR, {}),
    "categorical": (
        PARTS,
        {
            "distribution": "categorical",
            "dueling": True,
            "same_padding": True,
            "frame_differences": 4,
        },
    ),
    "quantile": (VECTOR, {"distribution": "quantile", "noisy": True, "layer_norm": True}),
}
# Runs every ONNX file in its folder on the arrays beside it, where Relive cannot be imported.
WITHOUT_RELIVE = """
import glob, sys
sys.modules["relive"] = sys.modules["torch"] = None
import numpy as np, onnxruntime
for name in glob.glob("*.onnx"):
    session = onnxruntime.InferenceSession(name)
    for rows in (1, 2, 33):
        inputs = {key: array[:rows] for key, array in np.load(name + ".npz").items()}
        np.save(f"{name}.{rows}.npy", session.run(["q_values"], inputs)[0])
"""


def agent_and_obs(name):
    space, settings = CASES[name]
    batch = batch_space(space, 33)
    batch.seed(0)
    agent = DQN(space, spaces.Discrete(3), AgentConfig(hidden=(8,), atoms=5, **settings), seed=0)
    return agent, map_leaves(lambda _, part: part, leaf_spaces(space), batch.sample())


def test_onnx_gives_the_agents_values_in_a_process_without_relive():
    wanted = {}
    for name in CASES:
        agent, obs = agent_and_obs(name)
        agent.export(f"{name}.onnx")
        np.savez(f"{name}.onnx.npz", **dict(zip(input_names(obs), leaves(obs), strict=True)))
        wanted[name] = agent.values(obs)
    assert list(np.load("categorical.onnx.npz")) == ["image", "place", "pair.0", "pair.1"]
    subprocess.run([sys.executable, "-c", WITHOUT_RELIVE], check=True)
    for name, values in wanted.items():
        for rows in (1, 2, 33):
            np.testing.assert_allclose(np.load(f"{name}.onnx.{rows}.npy"), values[:rows], atol=1e-5)


@pytest.mark.parametrize("name", ["mean", "categorical"])
def test_torch_export_gives_the_agents_values_for_any_batch(name):
    agent, obs = agent_and_obs(name)
    agent.export("policy.pt2")
    module = torch.export.load("policy.pt2").module()
    for rows in (1, 33):
        some = take(obs, slice(rows))
        values = module(map_leaves(torch.tensor, some))
        np.testing.assert_allclose(values, agent.values(some), atol=1e-5)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="an older torch pickles the weights")
def test_a_pt2_holds_no_pickle():
    agent_and_obs("mean")[0].export("policy.pt2")
    with zipfile.ZipFile("policy.pt2") as archive:
        assert not any(b"data.pkl" in archive.read(name) for name in archive.namelist())


def test_the_command_exports_a_run_with_its_statistics(capsys):
    result = train(**QUICK, wrappers=["gymnasium.wrappers:NormalizeObservation"])
    code, said, _ = relive(capsys, "export", result.folder, "--out", "policy.pt2")
    assert code == 0 and "checked it against the agent" in said
    extra = {"relive_env_setup": ""}
    values = torch.export.load("policy.pt2", extra_files=extra).module()(torch.ones(1, 4))
    table = result.agent.env_setup["statistics"][0]
    seen = (np.ones((1, 4)) - table["mean"]) / np.sqrt(table["var"])
    np.testing.assert_allclose(values, result.agent.values(seen), atol=1e-4)
    assert json.loads(extra["relive_env_setup"]) == json.loads(json.dumps(result.agent.env_setup))
    assert ".onnx or .pt2" in relive(capsys, "export", result.folder, "--out", "policy.zip")[2]
    assert not Path("policy.zip").exists()
