"""Finding out whether another number of threads would change an agent's results."""

import copy

import numpy as np
import torch
from torch import Tensor

from ..memory import Batch
from ..memory.nest import Nest
from .dqn import DQN
from .threads import use_threads

UPDATES = 3


def rounds_alike(agent: DQN, batch: Batch, obs: Nest, threads: int) -> bool:
    """Whether acting on `obs` and learning give the same bits on `threads` as on torch's number.

    How a library splits a sum follows from the shapes, not from the values, so a few updates of a
    copy speak for all. The agent is not changed.
    """
    usual = torch.get_num_threads()
    expected = _results(copy.deepcopy(agent), batch, obs)
    try:
        use_threads(threads, parts=usual)
        found = _results(copy.deepcopy(agent), batch, obs)
    finally:
        use_threads(usual)
    return found == expected


def _results(agent: DQN, batch: Batch, obs: Nest) -> list[int]:
    """A hash of each array that a step computes."""
    hashes = []
    for _ in range(UPDATES):
        noise = agent.online.draw_noise(np.random.default_rng(0)) if agent.config.noisy else None
        values = agent._path.values(agent, obs, noise)
        tensors: list[Tensor] = [torch.from_numpy(values), agent.learn(batch), agent.loss]
        agent.update_target()
        gradients = [p.grad for p in agent.online.parameters() if p.grad is not None]
        tensors += [*gradients, *map(torch.linalg.vector_norm, gradients)]
        tensors += [*agent.online.tensors, *agent.target.tensors]
        hashes += [hash(tensor.numpy(force=True).tobytes()) for tensor in tensors]
    return hashes
