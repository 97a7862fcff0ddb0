"""Munchausen targets (Vieillard et al. 2020, "Munchausen reinforcement learning")."""

import torch
from torch import Tensor

from ..inputs import Transitions
from .base import Rule
from .bootstrap import of_action
from .q_function import QFunction

LOWEST_BONUS = -1.0  # The paper's l0, in units of reward.


class Munchausen(Rule):
    """Another rule, with the target network's softmax policy in place of its best action.

    The reward gains the log-probability of the action that was taken, and the next state's value
    gains the policy's entropy (equation 2).
    """

    def __init__(self, rule: Rule, weight: float = 0.9, temperature: float = 0.03) -> None:
        self.rule = rule
        self.weight = weight
        self.temperature = temperature

    def loss(
        self, online: QFunction, target: QFunction, batch: Transitions
    ) -> tuple[Tensor, Tensor]:
        """The error is that of the other rule."""
        next_outputs = target.outputs(batch.next_obs)
        next_policy = self._log_policy(target.values(next_outputs), batch.next_legal).exp()
        entropy = torch.special.entr(next_policy).sum(dim=1)
        taken = of_action(self._log_policy(target(batch.obs), batch.legal), batch.action)
        bonus = self.weight * (self.temperature * taken).clamp(LOWEST_BONUS, 0)
        reward = batch.reward + bonus + batch.discount * self.temperature * entropy
        # Whichever action the other rule now finds best, it gets the policy's mixture of them all.
        target.answer(batch.next_obs, mixture(target, next_outputs, next_policy))
        return self.rule.loss(online, target, batch._replace(reward=reward))

    def _log_policy(self, values: Tensor, legal: Tensor | None) -> Tensor:
        if legal is not None:
            values = values.masked_fill(~legal, -torch.inf)
        return (values / self.temperature).log_softmax(dim=1)


def mixture(target: QFunction, outputs: Tensor, policy: Tensor) -> Tensor:
    """Outputs of the same shape, in which every action has the policy's average of them."""
    shares = policy if outputs.ndim == 2 else policy[:, :, None]
    if target.network.atoms is None:
        mixed = (shares * outputs).sum(dim=1, keepdim=True)
    else:  # They are logits, and it is the probabilities that mix.
        mixed = (shares * outputs.softmax(dim=2)).sum(dim=1, keepdim=True).log()
    return mixed.expand_as(outputs)
