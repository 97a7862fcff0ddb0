"""Munchausen targets (Vieillard et al. 2020, "Munchausen reinforcement learning")."""

import torch
from torch import Tensor

from ..inputs import Transitions
from .bootstrap import TDRule
from .q_function import QFunction

LOWEST_BONUS = -1.0  # The paper's l0, in units of reward.


class Munchausen(TDRule):
    """Another rule, with the target network's softmax policy in place of its best action.

    The reward gains the log-probability of the action that was taken, and the next state's value
    gains the policy's entropy (equation 2).
    """

    def __init__(
        self, rule: TDRule, weight: float = 0.9, temperature: float = 0.03, online: bool = False
    ) -> None:
        self.online_bonus = online
        self.rule = rule
        self.weight = weight
        self.temperature = temperature

    def loss_of(
        self, outputs: Tensor, online: QFunction, target: QFunction, batch: Transitions
    ) -> tuple[Tensor, Tensor]:
        """Return the other rule's loss and error, for the soft target."""
        head, temperature = target.head, self.temperature
        next_outputs = target.outputs(batch.next_obs)
        policy = head.log_policy(target.values(next_outputs) / temperature, batch.next_legal).exp()
        entropy = head.joined(torch.special.entr(policy).sum(dim=-1))
        values = online.values(outputs.detach()) if self.online_bonus else target(batch.obs)
        log_policy = head.log_policy(values / temperature, batch.legal)
        bonus = (temperature * head.value_of(log_policy, batch.action)).clamp(LOWEST_BONUS, 0)
        reward = batch.reward + self.weight * bonus + batch.discount * temperature * entropy
        if target.has_atoms:  # Its outputs are logits, and it is the probabilities that mix.
            following = head.expectation(next_outputs.softmax(dim=-1), policy).log()
        else:
            following = head.expectation(next_outputs, policy)
        taken = head.value_of(outputs, batch.action)
        return self.rule.td_loss(online, taken, following, batch._replace(reward=reward))
