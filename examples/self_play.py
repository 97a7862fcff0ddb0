"""Self-play on tic-tac-toe: a callback refreshes the opponent with the agent's own weights."""

import gymnasium as gym
import numpy as np

from relive.agents import DQN
from relive.configs import AgentConfig
from relive.training import Callback, train

LINES = [[0, 1, 2], [3, 4, 5], [6, 7, 8], [0, 3, 6], [1, 4, 7], [2, 5, 8], [0, 4, 8], [2, 4, 6]]


class TicTacToe(gym.Env):
    """The board has 1 for the agent and -1 for its opponent. The default opponent is random."""

    observation_space = gym.spaces.MultiDiscrete([3] * 9, start=[-1] * 9)
    action_space = gym.spaces.Discrete(9)

    def __init__(self, opponent=None):
        self.opponent = opponent

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.board = np.zeros(9, np.int64)
        if self.np_random.random() < 0.5:
            self.reply()
        return self.board.copy(), {"action_mask": self.board == 0}

    def step(self, action):
        self.board[action] = 1
        if not self.is_over():
            self.reply()
        return (
            self.board.copy(),
            self.winner(),
            self.is_over(),
            False,
            {"action_mask": self.board == 0},
        )

    def reply(self):
        legal = self.board == 0
        if self.opponent is None:
            move = self.np_random.choice(np.flatnonzero(legal))
        else:  # Some random moves keep the games varied.
            move = self.opponent.act(-self.board, 0.3, mask=legal, rng=self.np_random)
        self.board[move] = -1

    def winner(self):
        sums = self.board[LINES].sum(axis=1)
        return float((sums == 3).any()) - float((sums == -3).any())

    def is_over(self):
        return bool(self.winner() or self.board.all())


class RefreshOpponent(Callback):
    """Gives the opponent the agent's weights every so many steps."""

    def __init__(self, opponent, every=2_000):
        self.opponent = opponent
        self.every = every

    def on_step(self, run):
        if run.step % self.every < run.config.num_envs:
            self.opponent.online.load_state_dict(run.agent.online.state_dict())

    def state_dict(self):
        return self.opponent.online.state_dict()

    def load_state_dict(self, state):
        self.opponent.online.load_state_dict(state)


def self_play(steps=40_000):
    opponent = DQN(TicTacToe.observation_space, TicTacToe.action_space, AgentConfig(), seed=0)
    return train(
        lambda: TicTacToe(opponent),
        callbacks=[RefreshOpponent(opponent)],
        eval_env=TicTacToe,  # Scores against a changing opponent could not be compared.
        steps=steps,
        epsilon_steps=steps // 2,
        eval_episodes=500,
    )


if __name__ == "__main__":
    self_play()
