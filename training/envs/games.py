"""A PettingZoo game as a run sees it: an env in which each step is one player's move."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from pettingzoo import AECEnv
from pettingzoo.utils import BaseWrapper, parallel_to_aec

from ...agents.actions import Actions
from ...agents.inputs import Inputs
from ...agents.policy import SEAT, seated
from ...memory import ReplayMemory
from ...memory.nest import Nest
from ...wrappers import capture
from ...wrappers.atari_pipeline import for_learning
from ..errors import EnvError
from .probing import Kind, kind_of

STATE = ("agents", "agent_selection", "rewards", "terminations", "truncations", "infos")
ATTEMPTS = 12  # To start a game in which the agent gets a move.
# Takes a player's observation and its name, and gives its move.
Opponent = Callable[[Nest, str], Any]


class Seated(BaseWrapper):
    """Adds each player's seat, and any action mask in its `info`, to its observation."""

    def __init__(self, env: Any, mask_key: str) -> None:
        super().__init__(env if isinstance(env, AECEnv) else parallel_to_aec(env))
        self.env.reset(seed=0)
        self._seats = {player: seat for seat, player in enumerate(self.possible_agents)}
        mask = self.env.infos[self.env.agent_selection].get(mask_key)
        self._masks = {} if mask is None else {mask_key: np.ones_like(mask, np.int8)}
        masks = {key: gym.spaces.MultiBinary(ones.shape) for key, ones in self._masks.items()}
        seats = gym.spaces.Discrete(len(self._seats))
        if SEAT in getattr(self.env.observation_space(self.env.agent_selection), "keys", tuple)():
            raise EnvError(f"the observation's key {SEAT!r} is taken by Relive. Rename yours.")
        self._spaces = {
            player: gym.spaces.Dict(seated(self.env.observation_space(player), seats) | masks)
            for player in self._seats
        }

    def observation_space(self, agent: Any) -> gym.Space:
        """Return the space of `observe`."""
        return self._spaces[agent]

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        """Start a game."""
        self.env.reset(seed=seed, options=options)
        self._remember()

    def step(self, action: Any) -> None:
        """Make a move."""
        self.env.step(action)
        self._remember()

    def _remember(self) -> None:
        """Keep the game's state here, as each look through PettingZoo's wrappers is slow."""
        for name in STATE:
            object.__setattr__(self, name, getattr(self.env, name))
        self._seen: dict[Any, Nest] = {}

    def observe(self, agent: Any) -> Nest:
        """Return what a player sees."""
        if agent not in self._seen:
            info = self.infos.get(agent, {})
            masks = {key: np.int8(info.get(key, ones)) for key, ones in self._masks.items()}
            self._seen[agent] = seated(self.env.observe(agent), self._seats[agent]) | masks
        return self._seen[agent]


class Turns(gym.Env):
    """Shows a game to whoever is to move, and pays a team's mean reward or else one seat's.

    Attributes:
        kind: What random play shows of the game. It may be given, from another copy.
        sides: How the players stand to each other.
        opponent: If it is set, it plays every seat but the one that the episode's seed picks.
    """

    def __init__(
        self, env: Any, mask_key: str, sides: str = "auto", kind: Kind | None = None
    ) -> None:
        self._table = Seated(env, mask_key)
        self.game: Any = self._table  # With any `capture` around it.
        self.players = list(self.game.possible_agents)
        try:
            capture(self.game, ReplayMemory(1))
        except ValueError as error:
            raise EnvError(str(error)) from None
        self.observation_space = self.game.observation_space(self.players[0])
        self.action_space = self.game.action_space(self.players[0])
        self.metadata = dict(getattr(env, "metadata", {})) | {"render_modes": []}
        self.opponent: Opponent | None = None
        self._actions = Actions(self.action_space)
        self._inputs = Inputs(self.observation_space, self._actions, mask_key)
        self._seat = self.players[0]
        self.mask_key = mask_key
        self.sides = sides
        self.kind = kind or kind_of(self, sides)
        self.sides = self.kind.sides
        if self.sides == "negamax" and len(self.players) != 2:
            raise EnvError(f'negamax needs two players, not {self.players}. Set sides="opponents".')

    @property
    def is_team(self) -> bool:
        """Whether the players gain and lose together."""
        return self.sides == "team"

    def random_move(self, obs: Nest, player: str = "") -> Any:
        """Return a random legal move."""
        legal = self._inputs.legal_now(self._inputs.batch_of(obs)[0], None, 1)
        return self._actions.one_for_env(self._actions.random(self.np_random, 1, legal)[0])

    def fill(self, memory: ReplayMemory, clips: bool) -> None:
        """Store each player's transitions from now on."""
        hook = partial(for_learning, clip_rewards=True, life_loss_terminal=False) if clips else None
        self.game = capture(self.game, memory, hook=hook)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Nest, dict[str, Any]]:
        """Start a game, in which the agent has a move to make."""
        super().reset(seed=seed)
        if self.opponent:
            self._seat = self.players[(seed or 0) % len(self.players)]
        for attempt in range(ATTEMPTS):
            self.game.reset(seed=int(self.np_random.integers(2**31)) if attempt else seed)
            self.earned = dict.fromkeys(self.players, 0.0)
            self._paid = 0.0
            self.moves = 0
            self._obs = self._table.observe(self._table.agent_selection)
            if not any(self._go_on()):
                return self._obs, {}
        raise EnvError(f"{ATTEMPTS} games in a row ended before {self._seat} could move")

    def step(self, action: Any) -> tuple[Nest, float, bool, bool, dict[str, Any]]:
        """Make a move, and go on to the agent's next."""
        self._move(action)
        terminated, truncated = self._go_on()
        earned = self.earned.values() if self.is_team else [self.earned[self._seat]]
        reward = sum(earned) / len(earned) - self._paid
        self._paid += reward
        return self._obs, reward, terminated, truncated, {}

    def _move(self, action: Any) -> None:
        self.game.step(action)
        self.moves += 1
        for player, reward in self._table.rewards.items():
            self.earned[player] += float(reward)

    def _go_on(self) -> tuple[bool, bool]:
        """Let ended players leave and opponents move. Returns whether the game is over, and how."""
        game, was_truncated = self._table, False
        while game.agents:
            player = game.agent_selection
            if game.terminations[player] or game.truncations[player]:
                was_truncated = not game.terminations[player]
                if self.sides == "negamax" and len(game.agents) == 2:
                    # A game that is cut short is valued as the last mover's opponent sees it.
                    self._obs = game.observe(self.players[1 - self._obs[SEAT]])
                self.game.step(None)
            elif self.opponent and player != self._seat:
                self._move(self.opponent(game.observe(player), player))
            else:
                self._obs = game.observe(player)
                return False, False
        return not was_truncated, was_truncated

    def view(self, player: str) -> Nest:
        """Return what a player sees, also after the game's end."""
        return self._table.observe(player)

    def render(self) -> Any:
        """Return the game's own picture."""
        return self.game.render()

    def close(self) -> None:
        """Close the game."""
        self.game.close()


class PlayersCapture(gym.vector.VectorWrapper):
    """Stands in for `capture` around copies of a game, each of which fills the memory itself."""

    is_atari, state_keys = False, ()

    def __init__(self, copies: Any, memory: ReplayMemory, clips_rewards: bool) -> None:
        super().__init__(copies)
        self.latest_info: dict[str, Any] = {}
        self._memory = memory
        self._ledgers = []
        for turns in (adapter.unwrapped for adapter in copies.unwrapped.envs):
            turns.fill(memory, clips_rewards)
            self._ledgers.append(turns.game.ledger)

    @property
    def recording(self) -> bool:
        """Whether moves are stored."""
        return self._ledgers[0].recording

    @recording.setter
    def recording(self, recording: bool) -> None:
        for ledger in self._ledgers:
            ledger.recording = recording

    def step(self, actions: Any, extras: None = None) -> Any:
        """Make a move in every copy."""
        return self.env.step(actions)

    def open_episodes(self) -> list[list[int]]:
        """Return the key of each player's newest transition, in each copy."""
        return [list(map(self._memory.last_key, own.streams.values())) for own in self._ledgers]

    def reopen_episode(self, env: int, keys: list[int]) -> None:
        """Link the players' next transitions to those from before the memory was saved."""
        for stream, key in zip(self._ledgers[env].streams.values(), keys, strict=True):
            self._memory.reopen_episode(stream, key)
