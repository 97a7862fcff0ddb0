"""The training loop: act, let the wrapper remember, and learn on a schedule."""

import dataclasses
import math
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..agents import DQN, schedules
from ..agents.dqn import Encoder
from ..agents.model_file import to_bytes
from ..agents.schedules import times_due
from ..configs import Config
from ..memory import Prioritized, ReplayMemory
from .envs import Factory, make_captured
from .errors import RunError
from .evaluation import evaluate
from .replaying import ReplayablePlayer

BURST_BYTES = 2**20  # Of observations sampled at once: more would fall out of the cache.
RECENT_EPISODES = 10
ENVS, MEMORY, AGENT, VALIDATION, EVALUATION = range(5)  # Independent streams of random numbers.


@dataclasses.dataclass
class Counters:
    step: int = 0
    updates: int = 0
    target_updates: int = 0
    validated_at: int = 0
    recent_returns: list[float] = dataclasses.field(default_factory=list)
    best_return: float | None = None
    best_step: int | None = None
    loss_sum: Any = 0.0  # Since the last log line. On a GPU it stays there until it is read.
    loss_count: int = 0
    seconds: float = 0.0


def generator(config: Config, *stream: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(config.seed, spawn_key=stream))


def new_memory(config: Config) -> ReplayMemory:
    return ReplayMemory(
        config.capacity,
        n_step=config.n_step,
        gamma=config.gamma,
        prioritized=config.prioritized and Prioritized(config.alpha, config.beta),
        seed=int(generator(config, MEMORY).integers(2**63)),
    )


def bytes_a_transition(memory: ReplayMemory, config: Config) -> float:
    """Judged by the rows so far. A priority takes 9 bytes, with its share of the tree."""
    assert memory._store
    return memory._store.bytes_per_row() + 9 * config.prioritized


class Trainer:
    def __init__(
        self, config: Config, factory: Factory, network: Encoder, memory: ReplayMemory
    ) -> None:
        self.config, self.factory, self.memory, self.counters = config, factory, memory, Counters()
        self.log: Callable[[dict[str, Any]], None] = lambda line: None
        self.best_weights = b""
        sizes = config.num_envs, config.max_episode_steps, config.threads
        self.env = make_captured(config, factory, memory, *sizes)
        self.player = ReplayablePlayer(self.env, generator(config, ENVS), config.mask_key)
        spaces = self.env.single_observation_space, self.env.single_action_space
        seed = int(generator(config, AGENT).integers(2**63))
        try:
            self.agent = DQN(*spaces, config, seed=seed, device=config.device, network=network)
        except BaseException:
            self.env.close()
            raise

    def step(self) -> None:
        """One step of every env, and whatever falls due in it."""
        config, counters, agent, player = self.config, self.counters, self.agent, self.player
        before, after = counters.step, counters.step + config.num_envs
        epsilon = schedules.epsilon(config, before)
        actions = agent.act(player.obs, epsilon, mask=player.mask, noise=True)
        for _, total, length in player.step(actions):  # The wrapper fills the memory.
            self.log({"step": after, "episode_return": total, "episode_length": length})
            counters.recent_returns = [*counters.recent_returns, total][-RECENT_EPISODES:]
        counters.step = after

        for _ in range(times_due(config.target_every, before, after)):
            agent.update_target()
            counters.target_updates += 1
        if after > config.learning_starts:
            bursts = times_due(config.update_every, max(before, config.learning_starts), after)
            self._learn(bursts * config.updates_per_burst)
        if times_due(config.log_every, before, after):
            self._log_learning(epsilon)

    def _learn(self, updates: int) -> None:
        config, counters = self.config, self.counters
        while updates:
            together = min(updates, self._most_together())
            beta = schedules.beta(config, counters.step)
            batch = self.memory.sample(together * config.batch_size, beta=beta)
            self.memory.update_priorities(batch.key, self.agent.learn(batch, together))
            counters.loss_sum = counters.loss_sum + self.agent.loss * together
            counters.loss_count += together
            counters.updates += together
            updates -= together

    def _most_together(self) -> int:
        """Priorities change with every update. Uniform batches can be drawn ahead."""
        if self.config.prioritized or self.memory._store is None:
            return 1
        return max(1, BURST_BYTES // (self.config.batch_size * self.memory._store.layout.obs_bytes))

    def _log_learning(self, epsilon: float) -> None:
        counters = self.counters
        self.require_finite()
        loss = float(counters.loss_sum) / counters.loss_count if counters.loss_count else None
        counters.loss_sum, counters.loss_count = 0.0, 0
        line = {"step": counters.step, "updates": counters.updates, "epsilon": epsilon}
        self.log(line | {"loss": loss, "mean_max_q": self.mean_max_q()})

    def mean_max_q(self) -> float | None:
        """On states that never change, it is a smoother sign of progress than the return."""
        count = self.config.held_out_states
        if not (self.counters.updates and 0 < count <= len(self.memory)):
            return None
        return float(self.agent.values(self.memory.held_out_states(count)).max(axis=1).mean())

    def require_finite(self) -> None:
        weights_are_finite = all(torch.isfinite(p.sum()) for p in self.agent.online.parameters())
        if not (math.isfinite(self.counters.loss_sum) and weights_are_finite):
            raise RunError(
                "the loss is NaN or infinite. Lower the learning rate, or look for NaN and huge "
                "values in the env with `relive check`."
            )

    @property
    def validation_is_due(self) -> bool:
        config, counters = self.config, self.counters
        since = max(counters.validated_at, config.validation_starts - 1)
        if not times_due(config.validate_every, since, counters.step):
            return False
        is_unconditional = config.validate_above == Config.validate_above
        recent = statistics.fmean(counters.recent_returns or [-math.inf])
        return is_unconditional or recent >= config.validate_above

    @property
    def is_solved(self) -> bool:
        best = self.counters.best_return
        return self.config.stop_early and best is not None and best >= self.config.stop_return

    def validate(self, on_step: Callable[[int], None]) -> float:
        """Score the agent, and keep its weights if no earlier score was better."""
        config, counters = self.config, self.counters
        episodes = math.inf if config.validation_steps else config.validation_episodes
        rng, steps = (
            generator(config, VALIDATION, counters.step),
            config.validation_steps or math.inf,
        )
        mean = statistics.fmean(
            evaluate(self.agent, config, self.factory, rng, episodes, steps, on_step)
        )
        counters.validated_at = counters.step
        if config.score == "best" and (
            counters.best_return is None or mean >= counters.best_return
        ):
            counters.best_return, counters.best_step = mean, counters.step
            self.best_weights = to_bytes(self.agent.online.state_dict())
        return mean
