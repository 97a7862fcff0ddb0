"""HL-Gauss (Farebrother et al. 2024, "Stop regressing"): Q-learning as classification.

The scalar target is smeared into a Gaussian over the atoms, and learned by cross-entropy.
"""

import torch

from relive.agents import Rule
from relive.training import train


class HLGauss(Rule):
    """Cross-entropy against a Gaussian around the target, spread over the atoms."""

    def __init__(self, smoothing=0.75):
        self.smoothing = smoothing  # The Gaussian's width, in gaps between atoms.

    def loss(self, online, target, batch):
        atoms = online.atoms
        gap = atoms[1] - atoms[0]
        edges = torch.cat([atoms - gap / 2, atoms[-1:] + gap / 2])
        with torch.no_grad():
            goal = batch.reward + batch.discount * target(batch.next_obs).amax(1)
            goal = goal.clamp(atoms[0], atoms[-1])
            below = torch.special.ndtr((edges - goal[:, None]) / (self.smoothing * gap))
            wanted = below.diff(dim=1) / (below[:, -1:] - below[:, :1])
        logits = online.outputs(batch.obs)[torch.arange(len(goal)), batch.action]
        losses = -(wanted * logits.log_softmax(1)).sum(1)
        return losses, goal - logits.softmax(1) @ atoms


HEAD = {"distribution": "categorical", "value_min": 0, "value_max": 100, "gamma": 0.99}

if __name__ == "__main__":
    train("CartPole-v1", rule=HLGauss(), **HEAD, steps=16_000, update_every=8)
