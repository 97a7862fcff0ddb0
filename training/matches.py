"""An agent against others in a game: random play, its earlier self, a user's rule or a person."""

import copy
import statistics
import sys
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np

from ..agents import DQN
from ..agents.policy import BOARD, unseated
from ..memory.nest import Nest
from .callbacks.base import Callback
from .envs.factory import EnvFactory
from .errors import RunError
from .evaluation import FunctionPolicy
from .files import AGAINST
from .run import Run
from .schedules import VALIDATION, generator

FIRST_MOVES = 1  # That an earlier self makes at random, or all games against it would be one.


def match(turns: Any, agent: DQN, opponent: Callable[..., Any], seed: int) -> float:
    """Play one game, and return the agent's return. The seed also picks its seat."""
    turns.opponent = opponent
    getattr(opponent, "reset", lambda: None)()
    obs, total, is_over = turns.reset(seed=seed)[0], 0.0, False
    while not is_over:
        obs, reward, terminated, truncated, _ = turns.step(agent.act(obs))
        total, is_over = total + reward, terminated or truncated
    return total


class _Rule(FunctionPolicy):
    """A user's baseline as an opponent."""

    def __call__(self, obs: Nest, player: str) -> Any:
        return self.decide(obs, obs.get(self._mask_key))


class Matches(Callback):
    """Logs the agent's return against each opponent, in each seat, at every validation."""

    def __init__(self, factory: EnvFactory, baselines: dict[str, Any]) -> None:
        self._factory = factory
        self._baselines = baselines
        self._earlier: dict[str, Any] = {}  # The weights at the last validation.

    def on_validation(self, run: Run, score: float) -> None:
        first_seed = int(generator(run.config, VALIDATION, run.step).integers(2**24))
        returns = self.play(run.agent, first_seed, run.config.validation_episodes, self._earlier)
        run.record({
            f"{AGAINST}{name}/{player}": mean
            for name, seats in returns.items()
            for player, mean in seats.items()
        })  # fmt: skip
        self._earlier = copy.deepcopy(run.agent.online.state_dict())

    def play(
        self, agent: DQN, first_seed: int, games: int, earlier: dict[str, Any] | None = None
    ) -> dict[str, dict[str, float]]:
        """Return the mean return against each opponent, for each of the agent's seats."""
        with closing(self._factory.make()) as env:
            turns: Any = env.unwrapped
            opponents, key = {"random play": turns.random_move}, self._factory.config.mask_key
            for name, rule in self._baselines.items():
                opponents[name] = _Rule(rule, env.action_space, key, is_a_game=True)
            if earlier:
                opponents["its earlier self"] = _earlier_self(agent, earlier, turns)
            seats = len(turns.players)
            each = max(1, games // seats)
            return {
                name: {
                    str(player): statistics.fmean(
                        match(turns, agent, opponent, (first_seed + game) * seats + seat)
                        for game in range(each)
                    )
                    for seat, player in enumerate(turns.players)
                }
                for name, opponent in opponents.items()
                if games
            }

    def state_dict(self) -> dict[str, Any]:
        return {"earlier": self._earlier}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._earlier = state["earlier"]


def _earlier_self(agent: DQN, weights: dict[str, Any], turns: Any) -> Callable[..., Any]:
    twin = copy.deepcopy(agent)
    twin.online.load_state_dict(weights)
    return lambda obs, _: twin.act(obs) if turns.moves > FIRST_MOVES else turns.random_move(obs)


def play_in_the_terminal(turns: Any, agent: DQN, seat: int) -> None:
    """Let a person play one game from that seat, against the agent in all others."""
    if turns.action_space.shape != ():
        raise RunError(f"a move must be one number, but this game's is {turns.action_space}")
    if not 0 <= seat < len(turns.players):
        raise RunError(f"--seat must be from 0 to {len(turns.players) - 1}, for {turns.players}")

    def answer(obs: Nest, player: str) -> Any:
        print(f"{player} plays {(move := agent.act(obs))}.")
        return move

    turns.opponent, turns.sides = answer, "opponents"
    print(f"You are {turns.players[seat]}.")
    seed = int(np.random.default_rng().integers(2**24)) * len(turns.players) + seat
    obs, total, is_over = turns.reset(seed=seed)[0], 0.0, False
    while not is_over:
        print(_board(turns, obs))
        legal = agent.inputs.legal(agent.inputs.batch_of(obs)[0], None, 1)
        numbers = np.arange(agent.actions.count) if legal is None else np.flatnonzero(legal)
        obs, reward, terminated, truncated, _ = turns.step(_ask(agent.actions.for_env(numbers)))
        total, is_over = total + reward, terminated or truncated
    print(_board(turns, turns.view(turns.players[seat])))
    verdict = "You win" if total > 0 else "You lose" if total < 0 else "It is a draw"
    print(f"{verdict}. Your return is {total:g}.")


def _ask(moves: np.ndarray) -> int:
    known = list(map(str, moves))
    while True:
        print(f"Your move ({' '.join(known)}): ", end="", flush=True)
        if not (line := sys.stdin.readline()):
            raise KeyboardInterrupt("The game was left unfinished.")
        if line.strip() in known:
            return int(line)
        print(f"{line.strip()!r} is no legal move.")


def _board(turns: Any, obs: dict[str, Nest]) -> str:
    """Return the game's own text or, for a board of planes, X for yours and O for the others."""
    if getattr(turns.game, "render_mode", None) == "ansi":
        return str(turns.render())
    board = np.asarray(obs.get(BOARD, ()))
    if board.ndim != 3 or board.shape[2] > 2:
        return str(unseated(obs))
    marks = np.where(board[..., 0], "X", np.where(board[..., -1], "O", ".")).astype(object)
    if marks.size == turns.action_space.n:  # A free square shows its move.
        marks = np.where(marks == ".", np.arange(marks.size).reshape(marks.shape), marks)
    elif marks.shape[1] == turns.action_space.n:
        marks = np.vstack([marks, np.arange(marks.shape[1])])
    return "\n".join(" ".join(f"{mark:>2}" for mark in row) for row in marks)
