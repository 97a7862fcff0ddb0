"""Self-play with no setting, against opponents that it has never met.

    python benchmarks/games.py tictactoe connect_four spread [--seeds 101 102 103]

Tic-tac-toe is searched exhaustively for a way to beat the agent. At Connect Four it meets a player
that wins if it can, blocks if it must, and otherwise moves at random. On simple_spread,
Stable-Baselines3's PPO with shared weights gets as many CPU seconds as Relive took.
"""

import argparse
import copy
import tempfile
import time
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
from pettingzoo.classic import connect_four_v3, tictactoe_v3

from relive.training import train

GAMES = 200


def trained(make, seed):
    began = time.process_time()
    with tempfile.TemporaryDirectory() as out:
        policy = train(make, seed=seed, out=out, threads=1, quiet=True).policy
    return policy, time.process_time() - began


def lost_games(policy, seat):
    """Count the games of tic-tac-toe that the policy loses, of all that an opponent can play."""

    def search(env):
        obs, _, is_over, _, _ = env.last()
        player = env.agent_selection
        if is_over:
            return env.rewards[env.possible_agents[seat]] < 0
        is_ours = player == env.possible_agents[seat]
        total = 0
        for move in [policy(obs, player=player)] if is_ours else np.flatnonzero(obs["action_mask"]):
            total += search(replayed([*env.history, move]))
        return total

    def replayed(moves):
        env = tictactoe_v3.raw_env()
        env.reset()
        for move in moves:
            env.step(move)
        env.history = moves
        return env

    return search(replayed([]))


def has_four(plane):
    lines = [plane, plane.T]
    for board in (plane, plane[::-1]):
        lines += [[board.diagonal(offset) for offset in range(-2, 4)]]
    return any("1111" in "".join(map(str, line)) for group in lines for line in group)


def win_or_block(obs, rng):
    legal = rng.permutation(np.flatnonzero(obs["action_mask"]))
    for plane in (0, 1):
        for column in legal:
            board = obs["observation"].copy()
            board[np.flatnonzero(board[:, column].sum(axis=1) == 0)[-1], column, plane] = 1
            if has_four(board[..., plane]):
                return column
    return legal[0]


def against_win_or_block(policy, seat):
    env, rng, total = connect_four_v3.env(), np.random.default_rng(seat), 0
    ours = env.possible_agents[seat]
    for _ in range(GAMES):
        env.reset()
        while not any(env.terminations.values()):
            player, obs = env.agent_selection, env.last()[0]
            env.step(policy(obs, player=player) if player == ours else win_or_block(obs, rng))
        total += env.rewards[ours]
    return total / GAMES


def tictactoe(seed):
    policy, seconds = trained(tictactoe_v3.env, seed)
    return seconds, f"lost games in each seat: {[int(lost_games(policy, s)) for s in (0, 1)]}"


def connect_four(seed):
    policy, seconds = trained(connect_four_v3.env, seed)
    return seconds, f"return in each seat: {[against_win_or_block(policy, s) for s in (0, 1)]}"


def team_return(env, act):
    total = 0.0
    for episode in range(GAMES):
        obs, _ = env.reset(seed=10**6 + episode)
        while env.agents:
            obs, rewards, *_ = env.step({player: act(obs[player], player) for player in env.agents})
            total += np.mean(list(rewards.values()))
    return round(total / GAMES, 1)


def shared_ppo(env, seed, seconds):
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    players = env.possible_agents

    class Players(DummyVecEnv):
        """Each player counts as one env of a vector."""

        def reset(self):
            return np.stack(list(env.reset(seed=int(rng.integers(2**31)))[0].values()))

        def step_wait(self):
            obs, rewards, *_ = env.step(dict(zip(players, self.actions, strict=True)))
            ended = not env.agents
            last = [{"terminal_observation": obs[p], "TimeLimit.truncated": True} for p in players]
            shown = self.reset() if ended else np.stack([obs[p] for p in players])
            infos = last if ended else [{} for _ in players]
            return (
                shown,
                np.array([rewards[p] for p in players]),
                np.full(len(players), ended),
                infos,
            )

    spaces = gym.Env()
    spaces.observation_space = env.observation_space(players[0])
    spaces.action_space = env.action_space(players[0])
    rng = np.random.default_rng(seed)
    vector = VecNormalize(Players([lambda: copy.copy(spaces)] * len(players)))
    model, deadline = PPO("MlpPolicy", vector, seed=seed), time.process_time() + seconds
    model.learn(10**9, lambda *_: time.process_time() < deadline)

    def act(obs, _, is_greedy):
        return model.predict(vector.normalize_obs(obs), deterministic=is_greedy)[0]

    return act


def spread(seed):
    from mpe2.simple_spread_v4 import parallel_env

    policy, seconds = trained(parallel_env, seed)
    env, rng = parallel_env(), np.random.default_rng(0)
    ppo = shared_ppo(env, seed, seconds)
    players = {
        "Relive": lambda obs, player: policy(obs, player=player),
        "greedy PPO": partial(ppo, is_greedy=True),
        "sampling PPO": partial(ppo, is_greedy=False),
        "random play": lambda *_: rng.integers(5),
    }
    return seconds, ", ".join(f"{name} {team_return(env, act)}" for name, act in players.items())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("games", nargs="+", choices=["tictactoe", "connect_four", "spread"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for game in arguments.games:
        for seed in arguments.seeds:
            seconds, result = globals()[game](seed)
            print(f"{game}, seed {seed}, {seconds:.0f} CPU seconds: {result}", flush=True)
