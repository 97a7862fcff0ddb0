"""Working out the settings that a preset lists as `automatic`, from what the run can see."""

import dataclasses
import math
from typing import Any

import numpy as np
from gymnasium import spaces

from ..agents.actions import MOST_OUTPUTS, Actions
from ..agents.networks.boards import board_axes
from ..agents.networks.encoders import has_picture, leaf_spaces
from ..configs import Config, ConfigError
from ..memory import Batch, ReplayMemory
from ..memory.nest import leaves, map_leaves
from .envs.player import Player

STEPS_FOR_A_PART = 200_000
MOST_STEPS = 800_000
STEPS_FOR_A_GAME = 2_500  # Times the square of its length.
STEPS_FOR_A_BOARD = 17_000_000  # Over the number of its squares, since each costs time.
BOARD_CNN = ((32, 3, 1),) * 3
SHORTEST_HORIZON, USUAL_HORIZON, LONGEST_HORIZON = 10, 100, 1_000  # Steps.
BYTES_OF_FRAMES, LEAST_CAPACITY = 2 * 10**9, 100_000
ROWS_LOOKED_AT = 1_000
STEPS_OF_HORIZON_IN_A_RETURN = 50
PAYOUT = 20  # Times the size of the other rewards.
SPARSE = 0.05  # Rewards are sparse if no more than this share differs from the commonest.


def choose(config: Config, **values: Any) -> Config:
    """Return the config with those of these values that are left to the run."""
    return dataclasses.replace(config, **{k: v for k, v in values.items() if k in config.automatic})


def as_saved(config: Config, saved: dict[str, Any]) -> Config:
    """Undo what a killed run went on to choose after its checkpoint."""
    later = ("gamma", "n_step", "epsilon_steps", "epsilon_delay")
    return choose(config, **{key: saved[key] for key in later if key in saved})


def for_the_observations(config: Config, space: spaces.Space) -> Config:
    """Keep fewer transitions if observations are large, as a camera's are."""
    if config.preload or config.compact or config.memory_directory:
        return config
    parts = leaves(leaf_spaces(space))
    size = sum(math.prod(part.shape) * part.dtype.itemsize for part in parts) // config.frame_stack
    fitting = max(LEAST_CAPACITY, BYTES_OF_FRAMES // max(1, size))
    return choose(config, capacity=min(config.capacity, fitting))


def for_the_env(config: Config, player: Player) -> Config:
    """Choose the run's length from the actions, and its schedules from its length."""
    if _has_joint_masks(config, player):
        config = dataclasses.replace(config, max_joint_actions=MOST_OUTPUTS)
    parts = len(Actions(player.env.single_action_space, config).head_sizes)
    config = choose(config, steps=min(MOST_STEPS, STEPS_FOR_A_PART * parts))
    if game := player.game:
        config = _for_a_game(config, game)
    elif config.sides != "auto" and config.has_an_env:
        raise ConfigError("sides does nothing unless the env is a PettingZoo game. Leave it out.")
    steps = config.steps
    config = choose(
        config,
        learning_starts=min(2_000, steps // 10),
        epsilon_steps=max(1, steps // 20),
        learning_rate_steps=steps,
        validate_every=max(1_000, steps // 10),
    )
    if config.ensemble:  # Its members explore, and each must learn the value of its own policy.
        return choose(config, n_step=1, epsilon_end=0.0, target_every=100)
    return config


def _for_a_game(config: Config, game: Any) -> Config:
    for key in ("recurrent", "hindsight", "preload", "actors", "overlap"):
        if getattr(config, key):
            raise ConfigError(f"{key} does not work in a game for several players. Leave it out.")
    # A held action would pass from one player to the next.
    config = choose(dataclasses.replace(config, sides=game.sides), epsilon_hold=1)
    if game.is_team:
        return choose(config, steps=min(MOST_STEPS, STEPS_FOR_A_PART * len(game.players)))
    steps = min(MOST_STEPS, STEPS_FOR_A_GAME * game.kind.typical_length**2)
    if squares := _squares_in(game.observation_space):
        config = _for_a_board(config, game.kind.plays_on_its_board)
        steps = min(steps, STEPS_FOR_A_BOARD / squares)
    if game.sides == "negamax" and config.epsilon_hold == 1:
        config = choose(config, random_opening=round(game.kind.typical_length))
    # Many random moves keep every opening in the memory. Random play is soon beaten every time,
    # so it cannot pick the best agent.
    return choose(
        config,
        steps=max(STEPS_FOR_A_PART // 2, int(round(steps, -4))),
        epsilon_end=0.15,
        score="best" if config.stop_early else "last",
    )


def _for_a_board(config: Config, has_places: bool) -> Config:
    """Choose a network that learns a pattern once for the whole board, unless the user has one."""
    board = choose(config, convolutions=BOARD_CNN, same_padding=True, muon=True)
    is_ours = board.convolutions == BOARD_CNN and board.same_padding
    if config.network or config.impala_width or not is_ours:
        return config
    config = choose(board, board_head=has_places and config.distribution != "implicit")
    config = choose(config, hidden=(64,)) if config.board_head else config
    # Priorities dwell on the rare moves that decide a game, and new games teach more than further
    # updates do.
    return choose(
        config,
        prioritized=True,
        double=False,
        batch_size=256,
        update_every=64,
        target_every=2_000,
        learning_rate=2e-3,
    )


def _squares_in(space: spaces.Space) -> int:
    """Return the squares of all boards in the observation."""
    parts = [] if has_picture(space) else leaves(leaf_spaces(space))
    boards = [(part.shape, axes) for part in parts if (axes := board_axes(part))]
    return sum(shape[rows] * shape[columns] for shape, (rows, columns) in boards)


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


def after_the_warm_up(config: Config, player: Player, memory: ReplayMemory, longest: int) -> Config:
    """Choose how far to look ahead and to explore. `longest` is the longest episode so far.

    Where most steps pay alike, the reward that matters may lie a whole episode away. Where rewards
    are dense, looking that far only adds noise.
    """
    if not len(memory):
        return config
    count = min(ROWS_LOOKED_AT, 1 + 2**24 // max(1, memory.observation_bytes))
    rows = memory.transitions(-count, n_step=1)
    rewards, counts = np.unique(rows.reward, return_counts=True)
    is_sparse = counts.max() >= (1 - SPARSE) * len(rows)
    is_free = is_sparse and rewards[counts.argmax()] == 0
    if is_free and not (config.ensemble or player.game):
        # With no cost to drive it on, only random play leads the agent to a reward.
        config = choose(config, epsilon_steps=max(1, config.steps // 3))
    limit = 0 if player.is_atari else player.env.unwrapped.get_attr("time_limit")[0]
    has_seen_an_end = longest >= player.clock - min(player.began_at)
    length = limit or (longest if has_seen_an_end and longest else LONGEST_HORIZON)
    horizon = max(USUAL_HORIZON, min(length, LONGEST_HORIZON)) if is_sparse else USUAL_HORIZON
    if is_free:  # Only the discount makes it hurry, and tells a wasted step from a good one.
        horizon = max(USUAL_HORIZON // 2, min(length // 5, LONGEST_HORIZON))
    game = player.game
    if not is_sparse and _ends_in_a_payout(rows):
        horizon = LONGEST_HORIZON
    elif not is_sparse and game and game.is_team:
        # Each further step adds the noise of what the others do. Half of a game is far enough.
        turns = game.kind.typical_length / len(game.players)
        horizon = min(horizon, max(SHORTEST_HORIZON, round(turns / 2)))
    most = min(10, 1 + horizon // STEPS_OF_HORIZON_IN_A_RETURN)
    # An n-step return holds later random actions too. That pays only if one step changes little.
    n_step = min(most, max(1, round(0.5 / max(1e-9, _change_in_a_step(rows, player)))))
    is_one_step = config.ensemble or (game and not (game.is_team and is_sparse))
    return choose(config, gamma=round(1 - 1 / horizon, 4), n_step=1 if is_one_step else n_step)


def _ends_in_a_payout(rows: Batch) -> bool:
    """Return whether short episodes end with so much that a discount is a large cost of waiting."""
    ends = rows.terminated
    if ends.mean() < SPARSE or ends.all():
        return False
    return rows.reward[ends].mean() > PAYOUT * np.abs(rows.reward[~ends]).mean()


def until_a_reward(config: Config, memory: ReplayMemory, step: int) -> Config:
    """Put epsilon's fall off, for as long as the run has seen no reward at all."""
    has_seen_one = memory.rows.table["reward"][memory.rows.all_slots()].any()
    return config if has_seen_one or config.ensemble else choose(config, epsilon_delay=step)


def _change_in_a_step(rows: Batch, player: Player) -> float:
    """Return how much features change in a step, as a share of how much any two rows differ."""

    def shares(space: Any, now: np.ndarray, following: np.ndarray) -> np.ndarray:
        now, following = (x.reshape(len(x), -1).astype(float) for x in (now, following))
        others = np.random.default_rng(0).permutation(now)
        if isinstance(space, spaces.Box):
            near, far = (((now - x) ** 2).mean(axis=0) for x in (following, others))
        else:
            near, far = ((now != x).mean(axis=0) for x in (following, others))
        return near[far > 0] / far[far > 0]

    parts = leaf_spaces(player.env.single_observation_space)
    found = np.concatenate(leaves(map_leaves(shares, parts, rows.obs, rows.next_obs)))
    return found.mean().item() if found.size else 1.0
