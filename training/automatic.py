"""Working out the settings that a preset lists as `automatic`, from what the run can see."""

import dataclasses
import math
from typing import Any

import numpy as np

from ..agents.actions import MOST_OUTPUTS, Actions
from ..configs import Config
from ..memory.nest import leaves
from .envs.player import Player

STEPS_FOR_A_PART = 200_000
MOST_STEPS = 1_000_000
SHORTEST_HORIZON, DENSE_HORIZON, LONGEST_HORIZON = 100, 100, 1_000  # Steps.
STEPS_OF_HORIZON_IN_A_RETURN = 50
SPARSE = 0.05  # Rewards are sparse if no more than this share differs from the commonest.


def choose(config: Config, **values: Any) -> Config:
    """Return the config with those of these values that are left to the run."""
    return dataclasses.replace(config, **{k: v for k, v in values.items() if k in config.automatic})


def for_the_env(config: Config, player: Player) -> Config:
    """Choose the run's length from the actions, and its schedules from its length."""
    if _has_joint_masks(config, player):
        config = dataclasses.replace(config, max_joint_actions=MOST_OUTPUTS)
    parts = len(Actions(player.env.single_action_space, config).head_sizes)
    config = choose(config, steps=min(MOST_STEPS, STEPS_FOR_A_PART * parts))
    steps = config.steps
    config = choose(
        config,
        learning_starts=min(2_000, steps // 10),
        epsilon_steps=max(1, steps // 20),
        learning_rate_steps=steps,
        validate_every=max(1_000, steps // 10),
    )
    if config.ensemble:  # Its members explore, and each must learn the value of its own policy.
        return choose(config, n_step=1, epsilon_end=0.0)
    return config


def _has_joint_masks(config: Config, player: Player) -> bool:
    """Return whether the env masks whole combinations, which only a joint head can obey."""
    env = player.env
    actions = Actions(env.single_action_space, config)
    if not (actions.has_parts and actions.count <= MOST_OUTPUTS):
        return False
    in_obs = getattr(env.single_observation_space, "spaces", {})
    if isinstance(in_obs, dict) and (space := in_obs.get(config.mask_key)) and space.shape:
        return math.prod(space.shape) == actions.count * config.frame_stack
    masks = leaves(env.unwrapped.get_attr("all_legal")[0])
    return sum(map(np.size, masks)) == actions.count


def after_the_warm_up(config: Config, player: Player, rewards: np.ndarray, longest: int) -> Config:
    """Choose how far to look ahead. `longest` is the longest episode that has ended, or 0.

    Where most steps pay alike, the reward that matters may lie a whole episode away. Where rewards
    are dense, looking that far only adds noise.
    """
    counts = np.unique(rewards, return_counts=True)[1]
    is_sparse = not len(rewards) or counts.max() >= (1 - SPARSE) * len(rewards)
    limit = 0 if player.is_atari else player.env.unwrapped.get_attr("time_limit")[0]
    has_seen_an_end = longest >= player.clock - min(player.began_at)
    length = limit or (longest if has_seen_an_end and longest else LONGEST_HORIZON)
    horizon = max(SHORTEST_HORIZON, min(length, LONGEST_HORIZON if is_sparse else DENSE_HORIZON))
    n_step = min(10, 1 + horizon // STEPS_OF_HORIZON_IN_A_RETURN)
    return choose(config, gamma=round(1 - 1 / horizon, 4), n_step=1 if config.ensemble else n_step)
