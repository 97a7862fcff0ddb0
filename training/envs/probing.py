"""Finding out from random play what kind of game it is."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from ...agents.networks.boards import board_axes, places
from ...agents.policy import SEAT
from ...memory.nest import leaves

GAMES, FEWEST_GAMES = 12, 4
ENOUGH_MOVES = 1_000  # For all games together, if they are long.
LONGEST_GAME = 1_000  # Moves.
MOVES_TO_FIND_A_REWARD = 5_000
POSITIONS, TRIES = 10, 6  # In which moves are compared, and the draws of a move in each.
LARGEST_VIEW = 20_000  # Features. A larger observation is a picture, and no board.
KINDS_OF_SQUARE = 3  # Empty, mine and yours.


class Kind(NamedTuple):
    """What a run needs to know of a game."""

    sides: str
    typical_length: float  # The mean number of moves in random play.
    plays_on_its_board: bool  # Whether each action is a square or a column of the board.


def kind_of(turns: Any, sides: str) -> Kind:
    """Play the game at random, and return what that shows. `sides` is kept unless it is "auto"."""
    games = _random_games(turns, until_paid=sides == "auto")
    return Kind(
        _sides_of(turns, games) if sides == "auto" else sides,
        float(np.mean([game.moves for game in games])),
        _plays_on_its_board(turns),
    )


class RandomGame(NamedTuple):
    """A game that was played at random."""

    returns: list[float]
    moves: int


def _random_games(turns: Any, until_paid: bool) -> list[RandomGame]:
    """Play a few games. With `until_paid`, go on for a while if none has had a reward."""
    games: list[RandomGame] = []
    moves, has_paid = 0, False
    while True:
        games.append(game := _random_game(turns, seed=len(games)))
        moves, has_paid = moves + game.moves, has_paid or any(game.returns)
        has_enough = len(games) >= (FEWEST_GAMES if moves >= ENOUGH_MOVES else GAMES)
        if has_enough and (has_paid or not until_paid or moves >= MOVES_TO_FIND_A_REWARD):
            return games


def _random_game(turns: Any, seed: int, views: list[Any] | None = None) -> RandomGame:
    obs, is_over = turns.reset(seed=seed)[0], False
    while not is_over and turns.moves < LONGEST_GAME:
        if views is not None:
            views.append(_views(turns))
        obs, _, terminated, truncated, _ = turns.step(turns.random_move(obs))
        is_over = terminated or truncated
    return RandomGame(list(turns.earned.values()), turns.moves)


def _sides_of(turns: Any, games: list[RandomGame]) -> str:
    """Return the sides. Random play among opponents soon has a winner, so with none it is a team.

    Negamax takes the value of a position from the other player's view of it, which is right only
    if neither knows anything that the other does not.
    """
    returns = np.array([game.returns for game in games])
    is_zero_sum = returns.any() and np.allclose(returns.sum(axis=1), 0)
    if is_zero_sum and len(turns.players) == 2:
        is_open = _shows_each_move(turns) and _shows_both_the_same(turns, len(games))
        return "negamax" if is_open else "opponents"
    deviations = returns - returns.mean(axis=0)
    gains_cancel = (deviations.sum(axis=1) ** 2).sum() < 0.5 * (deviations**2).sum()
    return "opponents" if is_zero_sum or gains_cancel else "team"


def _shows_each_move(turns: Any) -> bool:
    """Return whether, in each position of a game, the move can be told from what follows it."""

    def after(moves: list[Any]) -> tuple[Any, bytes]:
        obs = turns.reset(seed=0)[0]
        for move in moves:
            obs, _, terminated, truncated, _ = turns.step(move)
            if terminated or truncated:
                return None, b""
        return obs, _views(turns).tobytes()

    played: list[Any] = []
    for number in range(POSITIONS):
        obs, shown = after(played)
        if obs is None:
            break
        # If the game ignores its seed, no change can be put down to a move.
        if after(played)[1] != shown:
            return False
        turns.np_random = np.random.default_rng(number)
        moves = list({str(move): move for move in map(turns.random_move, [obs] * TRIES)}.values())
        outcomes = {after([*played, move])[1] for move in moves}
        if len(moves) > 1 and len(outcomes) == 1 and outcomes != {b""}:
            return False
        played.append(moves[0])
    return True


def _shows_both_the_same(turns: Any, games: int) -> bool:
    """Return whether each feature that one player sees, the other sees too, in any place."""
    if spaces.flatdim(turns.observation_space) > LARGEST_VIEW:
        return False
    views: list[np.ndarray] = []
    for seed in range(games):
        _random_game(turns, seed, views)
    constant = {_course(np.zeros(len(views)))}
    first, second = ({*map(_course, own)} | constant for own in np.stack(views, axis=-1))
    return first == second


def _views(turns: Any) -> np.ndarray:
    """Return a row of features for each player, without the seat and the mask, which differ."""
    hidden = SEAT, turns.mask_key
    views = ({k: v for k, v in turns.view(p).items() if k not in hidden} for p in turns.players)
    rows = [np.concatenate([[], *map(np.ravel, leaves(view))]) for view in views]
    return np.array(rows, np.float32)


def _course(feature: np.ndarray) -> bytes:
    """Return how a feature changed over time, in a form that "mine" and "yours" have in common."""
    values, first, inverse = np.unique(feature, return_index=True, return_inverse=True)
    return (first[inverse] if len(values) <= KINDS_OF_SQUARE else np.abs(feature)).tobytes()


def _plays_on_its_board(turns: Any) -> bool:
    """Return whether there is one board, on which each move of a game changes its own place."""
    parts = turns.observation_space.items()
    boards = [(key, axes) for key, part in parts if (axes := board_axes(part))]
    if len(boards) != 1 or not isinstance(turns.action_space, spaces.Discrete):
        return False
    (key, axes), actions = boards[0], turns.action_space

    def squares(player: str) -> np.ndarray:
        return np.moveaxis(np.array(turns.view(player)[key]), axes, (0, 1))

    obs, is_over = turns.reset(seed=0)[0], False
    own = places(squares(turns.players[0]).shape[:2], actions.n)
    while own is not None and not is_over and turns.moves < LONGEST_GAME:
        mover, move = turns.players[obs[SEAT]], turns.random_move(obs)
        before, place = squares(mover), own[move - actions.start]
        obs, _, terminated, truncated, _ = turns.step(move)
        is_over = terminated or truncated
        if place.any() and mover in turns.game.agents:
            changed = (squares(mover) != before).reshape(len(place), -1)
            is_local = ~changed.all(axis=0)  # Not so a plane that says whose turn it is.
            if not changed[place][:, is_local].any():
                return False
    return own is not None
