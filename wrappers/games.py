"""`capture` for a PettingZoo game, in which each player's transitions are a stream of their own."""

import dataclasses
from typing import Any

from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper

from ..memory import ReplayMemory
from ..memory.nest import Nest
from .base import Info, Recording, Stacker, Step, for_caller, snapshot
from .spaces import ActionReader, SpaceReader


@dataclasses.dataclass
class Move:
    """A player's last move, which is a transition once that player's next turn has come."""

    obs: Nest
    action: Nest
    info: Info
    reward: float = 0.0  # All that the player has been paid since.


class Ledger:
    """Turns the moves and rewards of a game into each player's own transitions."""

    def __init__(
        self, env: Any, memory: ReplayMemory, depth: int | None, padding: str, what: Recording
    ) -> None:
        first, *others = env.possible_agents
        for player in others:
            for kind in ("observation_space", "action_space"):
                if getattr(env, kind)(player) != getattr(env, kind)(first):
                    raise ValueError(
                        f"{player} has another {kind} than {first}, and one memory or network "
                        "holds only one kind. Give all players the same spaces, as SuperSuit's "
                        "pad_observations_v0 and pad_action_space_v0 do."
                    )
        self.memory = memory
        self.recording = True
        self.streams = {player: object() for player in env.possible_agents}
        self.stacker = Stacker(env.observation_space(first), depth, padding, axis=0)
        self._what = what
        self._frames = SpaceReader(env.observation_space(first), "obs")
        self.read_action = ActionReader(env.action_space(first), "action").read
        self._moves: dict[Any, Move] = {}
        self._seen: dict[Any, tuple[Nest, Info]] = {}  # At each player's latest turn.

    def begin(self) -> None:
        """Start a game. A move that no turn has followed is dropped."""
        self._moves, self._seen = {}, {}
        self.memory.end_episodes(list(self.streams.values()))

    def shown(self, player: Any, obs: Nest) -> Nest:
        """Return the stack of the player's latest turn, or `obs` if there is none."""
        if not self.stacker.depth:
            return obs
        known = self._seen.get(player)
        return for_caller(known[0] if known else self.stacker.start(self._frames.read(obs)))

    def pay(self, rewards: dict[Any, float]) -> None:
        """Credit each reward to its player's last move."""
        for player in rewards.keys() & self._moves.keys():
            self._moves[player].reward += float(rewards[player])

    def see(self, player: Any, obs: Nest, terminated: bool, truncated: bool, info: Info) -> None:
        """Note a player's turn, or its end, and store the move that led there."""
        frame, move = self._frames.read(obs), self._moves.pop(player, None)
        stack = self.stacker.push(move.obs, frame) if move else self.stacker.start(frame)
        self._seen[player] = stack, snapshot(info)
        if not (move and self.recording):
            self.memory.end_episode(self.streams[player])
            return
        step, extras, next_extras = self._what.stored(
            Step(move.reward, terminated, truncated, info, move.info)
        )
        self.memory.add(
            move.obs, move.action, step.reward, stack, step.terminated, step.truncated,
            stream=self.streams[player], extras=extras, next_extras=next_extras, stacked=True,
        )  # fmt: skip

    def move(self, player: Any, action: Nest) -> None:
        """Note a move, which was made on what the player last saw."""
        self._moves[player] = Move(self._seen[player][0], action, self._seen[player][1])

    def is_waiting(self, player: Any) -> bool:
        """Return whether the player has a move that is not stored yet."""
        return player in self._moves


class GameCapture:
    """What both kinds of game share."""

    ledger: Ledger

    @property
    def recording(self) -> bool:
        """Whether moves are stored. Set it to False to play without storing."""
        return self.ledger.recording

    @recording.setter
    def recording(self, recording: bool) -> None:
        self.ledger.recording = recording

    def observation_space(self, agent: Any) -> Any:
        """Return the space of a player's observations, with any stack."""
        return self.ledger.stacker.space


class TurnCapture(GameCapture, BaseWrapper):
    """Remembers a turn-based game."""

    def __init__(self, env: AECEnv, *arguments: Any) -> None:
        super().__init__(env)
        self.ledger = Ledger(env, *arguments)

    def reset(self, seed: int | None = None, options: Info | None = None) -> None:
        """Start a game."""
        self.env.reset(seed=seed, options=options)
        self.ledger.begin()
        self._look()

    def step(self, action: Any) -> None:
        """Make the move of the player whose turn it is, or take one whose game is over away."""
        env, player = self.env, self.env.agent_selection
        if env.terminations[player] or env.truncations[player]:
            env.step(action)
        else:
            taken = self.ledger.read_action(action)
            env.step(action)
            self.ledger.move(player, taken)
            self.ledger.pay(env.rewards)
        self._look()

    def _look(self) -> None:
        """Store the last move of each player whose turn or end has come."""
        env = self.env
        for player in env.agents:
            flags = bool(env.terminations[player]), bool(env.truncations[player])
            if self.ledger.is_waiting(player) if any(flags) else player == env.agent_selection:
                self.ledger.see(player, env.observe(player), *flags, env.infos[player])

    def observe(self, agent: Any) -> Nest:
        """Return what a player sees."""
        return self.ledger.shown(agent, self.env.observe(agent))


class ParallelCapture(GameCapture, BaseParallelWrapper):
    """Remembers a game in which all players move at once."""

    def __init__(self, env: ParallelEnv, *arguments: Any) -> None:
        super().__init__(env)
        self.ledger = Ledger(env, *arguments)

    def reset(self, seed: int | None = None, options: Info | None = None) -> tuple[Info, Info]:
        """Start a game."""
        obs, infos = self.env.reset(seed=seed, options=options)
        self.ledger.begin()
        return self._look(obs, {}, {}, infos), infos

    def step(self, actions: Info) -> tuple[Info, ...]:
        """Make a move for each player."""
        taken = {p: self.ledger.read_action(actions[p]) for p in self.env.agents if p in actions}
        obs, rewards, terminated, truncated, infos = self.env.step(actions)
        for player, action in taken.items():
            self.ledger.move(player, action)
        self.ledger.pay(rewards)
        return self._look(obs, terminated, truncated, infos), rewards, terminated, truncated, infos

    def _look(self, obs: Info, terminated: Info, truncated: Info, infos: Info) -> Info:
        players = [player for player in obs if player in self.ledger.streams]
        for player in players:
            flags = bool(terminated.get(player)), bool(truncated.get(player))
            self.ledger.see(player, obs[player], *flags, infos.get(player, {}))
        return obs | {player: self.ledger.shown(player, obs[player]) for player in players}
