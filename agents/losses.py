"""The learning rules, as pure functions. Each loss gives one number per transition."""

import torch
from torch import Tensor
from torch.nn import functional as F


def best_action(values: Tensor, legal: Tensor | None) -> Tensor:
    return (values if legal is None else values.masked_fill(~legal, -torch.inf)).argmax(dim=1)


def td_target(reward: Tensor, discount: Tensor, next_value: Tensor) -> Tensor:
    """Q-learning (Watkins 1989). With atoms or quantiles as `next_value`, it moves each of them."""
    if next_value.ndim > 1:
        reward, discount = reward[:, None], discount[:, None]
    return torch.addcmul(reward, discount, next_value)


def huber_loss(value: Tensor, target: Tensor, threshold: float = 1.0) -> Tensor:
    """Its gradient is the error clipped to the threshold (Mnih et al. 2015)."""
    return F.huber_loss(value, target, reduction="none", delta=threshold)


def squared_loss(value: Tensor, target: Tensor) -> Tensor:
    """With no factor of a half, as in Dopamine (Castro et al. 2018) and CleanRL."""
    return F.mse_loss(value, target, reduction="none")


def clipped_loss(value: Tensor, target: Tensor, weight: Tensor, threshold: float = 1.0) -> Tensor:
    """Once multiplied by `weight`, its gradient is clip(weight * error), as in dqn_zoo's
    prioritized agent (Quan and Ostrovski 2020)."""
    error = (value - target).abs()
    quadratic = torch.minimum(error, threshold / weight)
    return quadratic * (error - quadratic / 2)


def project(points: Tensor, probabilities: Tensor, atoms: Tensor) -> Tensor:
    """Share the probability at each point between its two nearest atoms (Bellemare et al. 2017).

    It is a product, since a GPU would add scattered shares in another order each time.
    """
    last = len(atoms) - 1
    position = ((points - atoms[0]) / (atoms[-1] - atoms[0]) * last).clamp(0, last)
    distance = (position[:, :, None] - torch.arange(len(atoms), device=atoms.device)).abs_()
    return (probabilities[:, None] @ (1 - distance).relu_()).squeeze(1)


def categorical_loss(logits: Tensor, target_probabilities: Tensor) -> Tensor:
    """The cross-entropy of C51 (Bellemare et al. 2017)."""
    return -(target_probabilities * logits.log_softmax(dim=1)).sum(dim=1)


def quantile_loss(quantiles: Tensor, targets: Tensor, threshold: float = 1.0) -> Tensor:
    """QR-DQN (Dabney et al. 2018): summed over quantiles, and averaged over the targets.

    With a threshold of 0 it is the pure quantile loss, whose minimum is the true quantiles.
    """
    count = quantiles.shape[1]
    levels = (torch.arange(count, device=quantiles.device)[:, None] + 0.5) / count
    ours, theirs = torch.broadcast_tensors(quantiles[:, :, None], targets[:, None, :])
    size = huber_loss(ours, theirs, threshold) if threshold else (theirs - ours).abs()
    return (torch.where(theirs < ours, 1 - levels, levels) * size).mean(dim=2).sum(dim=1)
