"""Scoring an agent on fresh episodes. It changes nothing in the agent or in its run."""

import math
from collections.abc import Callable

import numpy as np

from ..agents import DQN
from ..configs import Config
from ..memory import ReplayMemory
from .envs import Factory, make_captured
from .player import Player


def fresh_player(config: Config, factory: Factory, count: int, rng: np.random.Generator) -> Player:
    longest = min(config.eval_max_steps, config.max_episode_steps or config.eval_max_steps)
    env = make_captured(config, factory, ReplayMemory(1), count, longest, config.threads)
    env.recording = False
    return Player(env, rng, config.mask_key)


def evaluate(
    agent: DQN,
    config: Config,
    factory: Factory,
    rng: np.random.Generator,
    episodes: float,
    steps: float = math.inf,
    on_step: Callable[[int], None] = lambda finished: None,
) -> list[float]:
    """The returns of `episodes` episodes, or of those that start within `steps` steps.

    Every episode that counts is played to its end. Taking the first ones to finish would favour
    short episodes.
    """
    if not episodes:
        return []
    player = fresh_player(config, factory, int(min(config.eval_envs, episodes)), rng)
    returns: list[float] = []
    counting, started = set(range(player.count)), player.count
    try:
        player.start()
        while counting:
            on_step(len(returns))
            actions = agent.act(
                player.obs, config.eval_epsilon, mask=player.mask, noise=config.eval_noise, rng=rng
            )
            for episode in player.step(actions):
                if episode.env not in counting:
                    continue
                returns.append(episode.total_reward)
                if started < episodes and player.clock * player.count < steps:
                    started += 1
                else:
                    counting.remove(episode.env)
    finally:
        player.env.close()
    return returns
