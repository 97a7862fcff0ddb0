"""`relive check`: random play through a run's own pipeline, so that both name the same faults."""

import dataclasses
import warnings
from collections import Counter
from contextlib import closing
from typing import Any

import numpy as np

from ...agents import DQN
from ...configs import Config
from ...memory import ReplayMemory, checks
from ...memory.nest import Nest, leaves, map_leaves, take
from ...memory.replay import PRIORITY_BYTES
from .. import user_code
from ..errors import EnvWarning, describe
from .factory import EnvFactory, make_captured
from .masks import require_masks_read
from .player import Player, first_seeds
from .values import IGNORED_SEED, short

STEPS = 600
REPEATED_STEPS = 300
LONGEST_EPISODE = 10_000


ROWS_AT_ONCE = 50


@dataclasses.dataclass
class LoggedStep:
    """One step of one copy of the env."""

    obs: Nest
    action: Nest
    reward: float
    next_obs: Nest
    terminated: bool
    ended: bool


class LoggingPlayer(Player):
    """Keeps its own list of every step, in the order in which the memory numbers them."""

    def __init__(self, env: Any, rng: np.random.Generator, mask_key: str) -> None:
        super().__init__(env, rng, mask_key)
        self.seen: list[LoggedStep] = []

    def advance(self, actions: Nest) -> list[int]:
        """Step every copy, and note what each saw."""
        before = map_leaves(np.copy, self.obs)
        ended = super().advance(actions)
        after = map_leaves(np.copy, self.obs)
        reward, terminated, _, _ = self.last_outcome
        for i in range(self.count):
            step = take(before, i), take(actions, i), reward[i], take(after, i)
            self.seen.append(LoggedStep(*step, terminated[i], i in ended))
        return ended

    def saw_the_same_as(self, other: "LoggingPlayer") -> bool:
        """Return whether two players saw the same steps, byte for byte."""
        pairs = zip(self.seen, other.seen, strict=True)
        return all(same_bytes(vars(ours), vars(theirs)) for ours, theirs in pairs)

    def differences(self, memory: ReplayMemory, config: Config) -> Counter[str]:
        """Return how many of the memory's transitions are wrong, in each of their fields."""
        wrong = Counter(rows=abs(len(memory) - len(self.seen)))
        # A lost life cuts a window short, and only the stored rows know of it.
        stored_ends = memory.transitions(n_step=1).terminated
        for start in range(0, len(memory), ROWS_AT_ONCE):
            batch = memory.transitions(start, start + ROWS_AT_ONCE)
            for row, key in enumerate(batch.key.tolist()):
                window = [self.seen[k] for k in self._window(key, stored_ends, config.n_step)]
                rewards = np.array([step.reward for step in window])
                rewards = np.clip(rewards, -1, 1) if config.clip_rewards else rewards
                total = rewards.astype(np.float32) @ config.gamma ** np.arange(len(window))
                is_lost_life = config.life_loss_terminal and batch.terminated[row]
                is_other_end = batch.terminated[row] != window[-1].terminated
                wrong["obs"] += not same_bytes(take(batch.obs, row), window[0].obs)
                wrong["next_obs"] += not same_bytes(take(batch.next_obs, row), window[-1].next_obs)
                wrong["action"] += not same_bytes(take(batch.action, row), window[0].action)
                wrong["reward"] += not np.isclose(batch.reward[row], total, 1e-5)
                wrong["terminated"] += is_other_end and not is_lost_life
        return +wrong

    def _window(self, key: int, stored_ends: np.ndarray, n_step: int) -> list[int]:
        window = [key]
        while len(window) < n_step and window[-1] + self.count < len(self.seen):
            if self.seen[window[-1]].ended or stored_ends[window[-1]]:
                break
            window.append(window[-1] + self.count)
        return window


def same_bytes(one: Nest, other: Nest) -> bool:
    """Return whether two nests hold the same arrays."""
    same = map_leaves(lambda a, b: np.asarray(a).tobytes() == np.asarray(b).tobytes(), one, other)
    return all(leaves(same)) and len(leaves(one)) == len(leaves(other))


def check(config: Config) -> bool:
    """Print a report, and return whether the env is sound."""
    print(f"Checking {config.env}")
    factory = EnvFactory(dataclasses.replace(config, async_envs=False, threads=1, rule=""))
    stop = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("ignore", module="gymnasium")  # We say the same, more plainly.
        warnings.simplefilter("always", EnvWarning)
        try:
            _check_pipeline(factory)
            if not factory.is_atari:
                _check_seeding(factory)
        except Exception as error:
            stop.append(f"Training would stop: {describe(error)}")
    faults = [str(warning.message) for warning in caught if warning.category is EnvWarning]
    faults = list({fault.partition(" holds ")[0]: fault for fault in faults}.values()) + stop
    for warning in caught:
        if warning.category is not EnvWarning:
            warnings.warn(warning.message, stacklevel=1)
    for fault in faults:
        print(f"FAULT: {fault}")
    print(f"{len(faults)} fault{'s' * (len(faults) != 1)} found." if faults else "No faults found.")
    return not faults


def _open(factory: EnvFactory, memory: ReplayMemory, count: int) -> Any:
    seeds = first_seeds(np.random.default_rng(factory.config.seed), count)
    return closing(make_captured(factory, memory, seeds))


def _new_agent(env: Any, config: Config) -> DQN:
    spaces = env.single_observation_space, env.single_action_space
    return DQN(*spaces, config, seed=0, network=user_code.find_network(config.network))


def _random_play(env: Any, config: Config, steps: int) -> LoggingPlayer:
    agent = _new_agent(env, config)
    player = LoggingPlayer(env, np.random.default_rng(config.seed), config.mask_key)
    player.start()
    for _ in range(steps):
        player.step(agent.act(player.obs, 1.0, mask=player.mask))
    return player


def _check_pipeline(factory: EnvFactory) -> None:
    config = factory.config
    count = min(config.num_envs, 2)
    memory = ReplayMemory(STEPS, n_step=config.n_step, gamma=config.gamma, seed=0)
    with _open(factory, memory, count) as env:
        print(f"Observations: {short(env.single_observation_space)}")
        print(f"Actions:      {short(env.single_action_space)}")
        require_masks_read(env)
        player = _random_play(env, config, STEPS // count)
        if player.mask is not None:
            print("Action masks: found, and obeyed")
        if player.game:  # Its rows follow each player's turns, and not the moves.
            print(f"Sides:        {player.game.sides}")
            return
        if wrong := player.differences(memory, config):
            raise AssertionError(
                f"the memory differs from what was seen: {wrong}. Please report it."
            )
        if not (factory.is_atari or any(step.ended for step in player.seen)):
            _check_that_episodes_end(player, config)
    size = memory.bytes_per_transition + PRIORITY_BYTES * config.prioritized
    print(f"Samples:      all {len(memory)} transitions equal what the agent saw, byte for byte")
    print(
        f"Memory:       about {size:,.0f} bytes a transition, so "
        f"{checks.in_units(size * config.capacity)} "
        f"for {config.capacity:,} ({checks.in_units(checks.free_ram())} of RAM is free)"
    )


def _check_that_episodes_end(player: LoggingPlayer, config: Config) -> None:
    if player.env.unwrapped.get_attr("time_limit")[0]:
        return
    agent = _new_agent(player.env, config)
    player.env.recording = False
    while player.clock < LONGEST_EPISODE:
        player.seen.clear()
        if player.step(agent.act(player.obs, 1.0, mask=player.mask)):
            return
    warnings.warn(
        f"No episode ended in {LONGEST_EPISODE:,} steps, so there may be no returns to show. "
        "Set max_episode_steps.",
        EnvWarning,
        stacklevel=1,
    )


def _check_seeding(factory: EnvFactory) -> None:
    """Warn if the env ignores its seed.

    The same seeds and actions must give the same steps: again, in a new env, and beside one.
    """
    config = factory.config
    plays = []
    for repeats in (2, 1):
        with _open(factory, ReplayMemory(1), 1) as env:
            env.recording = False
            env.unwrapped.call("call_normalizers", "freeze")
            plays += [_random_play(env, config, REPEATED_STEPS) for _ in range(repeats)]
    if not all(plays[0].saw_the_same_as(other) for other in plays[1:]):
        warnings.warn(IGNORED_SEED, EnvWarning, stacklevel=1)
