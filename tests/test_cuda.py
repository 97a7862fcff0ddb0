"""These skip without a GPU."""

import numpy as np
import pytest
import torch
from envs import Drift
from gymnasium import spaces
from helpers import QUICK, filled

from relive.agents import DQN
from relive.configs import AgentConfig
from relive.training import train

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
RAINBOW = {"double": True, "dueling": True, "noisy": True, "distribution": "categorical"}


@pytest.mark.parametrize("family", [{}, RAINBOW, {"optimizer": "rmsprop", "max_grad_norm": 1}])
@pytest.mark.parametrize(
    "path", [{}, {"cuda_pinned": True}, {"cuda_pinned": True, "cuda_graph": True}]
)
def test_each_gpu_path_makes_the_cpus_updates(family, path):
    space, config = (
        spaces.Box(0, 255, (4, 84, 84), np.uint8),
        AgentConfig(learning_rate=1e-4, **family, **path),
    )
    gpu, cpu = (DQN(space, spaces.Discrete(3), config, seed=0, device=d) for d in ("cuda", "cpu"))
    memory = filled(Drift(space, 9), 40, prioritized=True)
    for _ in range(8):
        batch = memory.sample(8)
        errors = gpu.learn(batch)
        torch.testing.assert_close(errors.cpu(), cpu.learn(batch), atol=0.02, rtol=0.02)
        memory.update_priorities(batch.key, errors)
        gpu.update_target()
        cpu.update_target()


def test_a_run_moves_from_the_gpu_to_the_cpu():
    train(**QUICK, out="run", device="cuda", cuda_pinned=True, cuda_graph=True)
    assert (
        train(out="run", resume=True, device="cpu", steps=600).summary["resumed_from_step"] == 400
    )
