"""`relive check`: random play through the real pipeline, compared with what the memory returns."""

import dataclasses
import functools
from collections import Counter
from typing import Any

import numpy as np

from ..agents import DQN
from ..configs import Config
from ..memory import ReplayMemory, checks
from ..memory.nest import Nest, map_leaves, take
from . import faults, importing
from .envs import is_atari, make_captured, make_env
from .errors import describe
from .player import Player
from .trainer import bytes_a_transition

STEPS = 600


def check(config: Config) -> bool:
    """Print a report, and return whether the env is sound."""
    print(f"Checking {config.env}")
    found = (
        []
        if is_atari(config.env)
        else faults.find(
            functools.partial(make_env, config, None, config.max_episode_steps), config.mask_key
        )
    )
    try:
        _check_pipeline(dataclasses.replace(config, async_envs=False))
    except Exception as error:
        found.append(f"Training would stop: {describe(error)}")
    for fault in found:
        print(f"FAULT: {fault}")
    print(f"{len(found)} fault{'s' * (len(found) != 1)} found." if found else "No faults found.")
    return not found


def _check_pipeline(config: Config) -> None:
    count = min(config.num_envs, 2)
    memory = ReplayMemory(STEPS, n_step=config.n_step, gamma=config.gamma, seed=0)
    env = make_captured(config, None, memory, count, config.max_episode_steps, 1)
    try:
        print(f"Observations: {_short(env.single_observation_space)}")
        print(f"Actions:      {_short(env.single_action_space)}")
        network = importing.find_network(config.network)
        spaces = env.single_observation_space, env.single_action_space
        agent = DQN(*spaces, config, seed=0, network=network)
        player = Witness(env, np.random.default_rng(config.seed), config.mask_key)
        player.start()
        for _ in range(STEPS // count):
            player.step(agent.act(player.obs, 1.0, mask=player.mask))
        if player.mask is not None:
            print(f"Action mask:  info[{config.mask_key!r}]")
        _compare(memory, player.seen, config)
    finally:
        env.close()
    size = bytes_a_transition(memory, config)
    print(f"Samples:      all {len(memory)} transitions equal what the agent saw, byte for byte")
    print(
        f"Memory:       about {size:,.0f} bytes a transition, so "
        f"{checks.in_units(size * config.capacity)} "
        f"for {config.capacity:,} ({checks.in_units(checks.free_ram())} of RAM is free)"
    )


def _short(space: Any) -> str:
    return " ".join(str(space).split())[:300]


@dataclasses.dataclass
class Seen:
    obs: Nest
    action: Any
    reward: float
    next_obs: Nest
    terminated: bool
    ended: bool


class Witness(Player):
    """Keeps its own plain list of every step, in the order in which the memory numbers them."""

    def __init__(self, env: Any, rng: np.random.Generator, mask_key: str) -> None:
        super().__init__(env, rng, mask_key)
        self.seen: list[Seen] = []

    def advance(self, actions: np.ndarray) -> list[int]:
        before, ended = map_leaves(np.copy, self.obs), super().advance(actions)
        after, (reward, terminated, _) = map_leaves(np.copy, self.obs), self.last_outcome
        self.seen += [
            Seen(take(before, i), actions[i], reward[i], take(after, i), terminated[i], i in ended)
            for i in range(self.count)
        ]
        return ended


def _compare(memory: ReplayMemory, seen: list[Seen], config: Config) -> None:
    count, wrong = min(config.num_envs, 2), Counter[str]()
    # A lost life cuts a window short, and only the stored rows know of it.
    stored = memory.transitions(n_step=1).terminated
    for start in range(0, len(memory), 50):
        batch = memory.transitions(start, start + 50)
        for row, key in enumerate(batch.key.tolist()):
            window = [key]
            while (
                len(window) < config.n_step
                and window[-1] + count < len(seen)
                and not (seen[window[-1]].ended or stored[window[-1]])
            ):
                window.append(window[-1] + count)
            first, last = seen[key], seen[window[-1]]
            rewards = np.clip(
                [seen[k].reward for k in window],
                *((-1, 1) if config.clip_rewards else (-np.inf, np.inf)),
            )
            total = rewards.astype(np.float32) @ config.gamma ** np.arange(len(window))
            is_lost_life = config.life_loss_terminal and batch.terminated[row]
            wrong["obs"] += not faults.same_bytes(take(batch.obs, row), first.obs)
            wrong["next_obs"] += not faults.same_bytes(take(batch.next_obs, row), last.next_obs)
            wrong["action"] += not faults.same_bytes(batch.action[row], first.action)
            wrong["reward"] += not np.isclose(batch.reward[row], total, 1e-5)
            wrong["terminated"] += batch.terminated[row] != last.terminated and not is_lost_life
    if +wrong or len(memory) != len(seen):
        raise AssertionError(
            f"the memory differs from what was seen, in {dict(+wrong)}. Please report this."
        )
