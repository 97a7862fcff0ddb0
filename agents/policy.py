"""An agent with all that it must remember between steps."""

import os
from functools import partial
from typing import Any

import numpy as np

from ..memory.insertion import first_stack, next_stack
from ..memory.nest import Nest, leaves, map_leaves
from .dqn import DQN
from .explorers import Explorer
from .model_file import normalized
from .networks.encoders import leaf_spaces

SEAT = "seat"  # In a game, the part of an observation that says whose it is.
BOARD = "observation"


class Policy:
    """Takes what an env returns, and gives what the env takes.

    It stacks frames, keeps a recurrent state, obeys masks, and applies the statistics of any
    `NormalizeObservation`. All other wrappers count as part of the env.

    Args:
        agent: A `DQN`. The policy follows any later change to it.

    Examples:
        >>> import gymnasium as gym
        >>> env = gym.make("CartPole-v1")
        >>> policy = Policy(DQN(env.observation_space, env.action_space))
        >>> obs, info = env.reset()
        >>> policy.reset()
        >>> policy(obs, info) in env.action_space
        True
    """

    def __init__(self, agent: DQN) -> None:
        self.agent = agent
        self._spaces = leaf_spaces(agent.observation_space)
        self._is_memoryless = not (agent.config.recurrent or isinstance(self._spaces, dict | tuple))
        self._stack: Nest = None
        self._state: np.ndarray | None = None
        self._is_new = np.ones(1, bool)  # For each env, whether it is at an episode's start.
        self._before: tuple[Nest, np.ndarray | None] = None, None  # As it last acted.

    @classmethod
    def load(cls, path: str | os.PathLike[str], **options: Any) -> "Policy":
        """Read a run's folder or a model file, as `DQN.load` does with the same options."""
        return cls(DQN.load(path, **options))

    def reset(self, ended: np.ndarray | None = None) -> None:
        """Forget the episode. Call it as each one starts."""
        if ended is None:
            self._stack = self._state = None
        elif self._stack is not None:
            self._is_new = self._is_new | ended

    def __call__(self, obs: Nest, info: Any = None, *, player: Any = None) -> Any:
        """Return the best legal action.

        Args:
            obs: One observation, as the env gave it.
            info: The `info` that came with it. It is needed only if it holds the action mask.
            player: In a game for several players, the one who is to move.
        """
        setup = self.agent.env_setup
        mask_key = self.agent.config.mask_key
        mask = None if info is None else info.get(mask_key)
        if players := setup.get("players"):
            if (player := str(player)) not in players:
                raise ValueError(f"say who is to move, as player= one of {players}, not {player!r}")
            obs = seated(obs, players.index(player)) | ({} if mask is None else {mask_key: mask})
        try:
            frames = map_leaves(lambda _, leaf: np.asarray(leaf)[None], self._spaces, obs)
        except (LookupError, TypeError, ValueError):
            space = self.agent.observation_space
            raise ValueError(f"obs does not have the parts of {space}: {obs!r:.200}") from None
        frames = normalized(frames, setup)
        actions = self.agent.actions
        return actions.one_for_env(actions.indices(self.act(frames, mask))[0])

    def act(
        self,
        frames: Nest,
        mask: Any = None,
        explorer: Explorer | None = None,
        rng: np.random.Generator | None = None,
    ) -> Nest:
        """Return an action for each env of a vector, whose observations are already normalised."""
        if self._is_memoryless and frames.shape[1:] == self._spaces.shape:
            self._before = frames, None
            return self.agent.act(frames, mask=mask, explorer=explorer, rng=rng)
        frames = map_leaves(lambda _, leaf: leaf, self._spaces, frames)  # In our order of keys.
        first, space = leaves(frames)[0], leaves(self._spaces)[0]
        if self._stack is None:
            self._is_new = np.ones(len(first), bool)
            self._state = self.agent.new_state(len(first)) if self.agent.config.recurrent else None
        if space.shape and first.shape[1:] == space.shape[1:]:
            stack = frames if self._stack is None else self._stack
            frames = map_leaves(partial(self._pushed, space.shape[0]), frames, stack)
        if self._state is not None:
            self._state[self._is_new] = 0
        before = frames, None if self._state is None else self._state.copy()
        actions = self.agent.act(frames, mask=mask, state=self._state, explorer=explorer, rng=rng)
        self._stack, self._before, self._is_new = frames, before, np.zeros(len(first), bool)
        return actions

    def _pushed(self, depth: int, frame: np.ndarray, stack: np.ndarray) -> np.ndarray:
        fresh = first_stack(frame, depth, frame, 1)
        if self._is_new.all():
            return fresh
        pushed = next_stack(stack, frame, 1)
        pushed[self._is_new] = fresh[self._is_new]
        return pushed

    def last_values(self, mask: Any = None) -> np.ndarray:
        """Return the Q-values on which it last acted, with -inf for illegal actions."""
        obs, state = self._before
        values = self.agent.values(obs, state=state)
        legal = self.agent.inputs.legal(obs, mask, len(values))
        return values if legal is None else np.where(legal, values, -np.inf)


def seated(obs: Nest, seat: Any) -> dict[str, Nest]:
    """Return a player's observation, or its space, with the seat as a further part."""
    return {**(obs if hasattr(obs, "keys") else {BOARD: obs}), SEAT: seat}


def unseated(obs: dict[str, Nest]) -> Nest:
    """Undo `seated`."""
    own = {key: part for key, part in obs.items() if key != SEAT}
    return own[BOARD] if list(own) == [BOARD] else own
