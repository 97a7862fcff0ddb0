"""Games for several players."""

import csv
import functools
import io
import itertools
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from helpers import QUICK, assert_same_run, in_legs, metrics, relive
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.classic import connect_four_v3, tictactoe_v3
from pettingzoo.utils import BaseWrapper

from relive.agents import DQN, Policy
from relive.configs import AgentConfig
from relive.memory import ReplayMemory
from relive.training import Callback, train
from relive.training.envs.games import Turns
from relive.training.errors import RunError
from relive.training.protocols import protocol_of
from relive.training.settings import for_new_run
from relive.wrappers import capture


class Chaos(AECEnv):
    """Anyone may move next, be paid or leave. `events` has all that happened, in order."""

    metadata, possible_agents = {"name": "chaos"}, ("a", "b", "c")

    def observation_space(self, agent):
        return spaces.Box(0, 10**6, (), np.int64)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.rng, self.clock = np.random.default_rng(seed), 1000 * seed
        self.agents, self.agent_selection = list(self.possible_agents), "b"
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        return np.array(10 * self.clock + self.possible_agents.index(agent))

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            return self._was_dead_step(action)
        self.clock += 1
        self._cumulative_rewards[mover] = 0
        self.rewards = {agent: float(self.rng.integers(9)) for agent in self.agents}
        self._accumulate_rewards()
        for flags, agent in itertools.product((self.terminations, self.truncations), self.agents):
            flags[agent] = bool(self.rng.random() < 0.05)
        staying = [a for a in self.agents if not (self.terminations[a] or self.truncations[a])]
        self.agent_selection = str(self.rng.choice(staying or self.agents))
        self._deads_step_first()


@pytest.mark.parametrize("depth", [None, 2])
def test_each_players_steps_are_those_that_pettingzoos_own_loop_shows_it(depth):
    memory = ReplayMemory(10_000, n_step=3, gamma=0.5, seed=0)
    env, expected = capture(Chaos(), memory, frame_stack=depth), {}
    for seed in range(30):
        env.reset(seed=seed)
        turns = {player: [] for player in env.agents}
        for player in env.agent_iter():
            obs, reward, terminated, truncated, _ = env.last()
            action = None if terminated or truncated else int(np.sum(obs) % 3)
            turns[player].append((np.asarray(obs).tolist(), action, reward, terminated))
            env.step(action)
        for own in turns.values():
            for i, (obs, action, *_) in enumerate(own[:-1]):
                window = own[i + 1 : i + 4]
                total = sum(0.5**k * turn[2] for k, turn in enumerate(window))
                expected[str(obs)] = (
                    action,
                    total,
                    window[-1][0],
                    0.5 ** len(window) * (not window[-1][3]),
                )
    rows = memory.transitions()
    columns = (
        column.tolist() for column in (rows.action, rows.reward, rows.next_obs, rows.discount)
    )
    assert (
        dict(zip(map(str, rows.obs.tolist()), zip(*columns, strict=True), strict=True)) == expected
    )
    assert len(memory) == len(expected) > 200


class Meet(ParallelEnv):
    """Both are paid if each names its own seat, which only the seat tells them."""

    metadata, possible_agents, render_mode = {"name": "meet"}, ["left", "right"], None

    def observation_space(self, agent):
        return spaces.Box(0, 3, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def all(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def reset(self, seed=None, options=None):
        self.agents, self.steps = list(self.possible_agents), 0
        return self.all(np.float32([0])), self.all({})

    def step(self, actions):
        self.steps += 1
        self.agents = self.agents * (self.steps < 3)
        reward = float((actions["left"], actions["right"]) == (0, 1))
        shown = self.all(np.float32([self.steps]))
        return shown, self.all(reward), self.all(not self.agents), self.all(False), self.all({})


def test_a_parallel_game_has_a_stream_for_each_player():
    env = capture(Meet(), memory := ReplayMemory(9, n_step=3, gamma=1))
    env.reset()
    for right in (1, 0, 1):
        env.step({"left": 0, "right": right})
    rows = memory.transitions()
    assert (rows.action.tolist(), rows.reward.tolist()) == ([0, 1, 0, 0, 0, 1], [2, 2, 1, 1, 1, 1])


def test_a_team_is_told_its_seats_and_scored_as_one():
    result = train(Meet(), **QUICK | {"steps": 1_500, "learning_rate": 0.01, "score": "last"})
    assert (result.summary["score"], result.summary["opponents"]) == (3, {})
    policy, obs = Policy.load(result.folder), np.float32([0])
    assert [policy(obs, player=player) for player in ("left", "right")] == [0, 1]
    with pytest.raises(ValueError, match="who is to move"):
        policy(obs)


def test_a_team_that_is_paid_at_every_step_looks_half_a_game_ahead():
    class Long(Meet):
        def step(self, actions):
            self.steps += 1
            self.agents = self.agents * (self.steps < 40)
            paid, flags = self.all(float(actions["left"])), self.all(not self.agents)
            return self.all(np.float32([0])), paid, self.all(False), flags, self.all({})

    memory = train(Long, steps=400, learning_starts=300, num_envs=2, eval_episodes=0).memory
    assert (memory.gamma, memory.n_step) == (1 - 1 / 20, 1)


@pytest.mark.setting("sides")
def test_a_team_that_is_rarely_paid_is_still_a_team(capsys):
    class Rare(Meet):
        def action_space(self, agent):
            return spaces.Discrete(30)

    assert not train(Rare, **QUICK).summary["opponents"]
    assert train(Rare, **QUICK, sides="opponents").summary["opponents"]
    said = relive(capsys, "check", "pettingzoo.classic.tictactoe_v3:env")[1]
    assert "negamax" in said and "No faults" in said


class Nim(Chaos):
    """Take one stone or two, and win with the last. Whoever leaves four moves again."""

    possible_agents = ("a", "b")

    def observation_space(self, agent):
        return spaces.Discrete(16)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed % 1000)
        self.stones, self.agent_selection = self.rng.integers(5, 8), "a"

    def observe(self, agent):
        return self.stones

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        self.stones = max(0, self.stones - 1 - action)
        self.rewards = {a: (not self.stones) * (1 if a == mover else -1) for a in self.agents}
        self._accumulate_rewards()
        self.terminations = dict.fromkeys(self.agents, not self.stones)
        self.agent_selection = mover if self.stones == 4 else "ba"["ab".index(mover)]


@functools.cache
def minimax(stones, action):
    left = stones - 1 - action
    return (
        1 if left <= 0 else 0.8 * (1 if left == 4 else -1) * max(minimax(left, a) for a in (0, 1))
    )


@pytest.mark.parametrize("head", [{}, {"distribution": "categorical", "scaling": False}])
def test_negamax_learns_the_minimax_values_from_random_play(head):
    settings = {"steps": 2_000, "gamma": 0.8, "epsilon_end": 1, "learning_rate": 0.01}
    settings |= {"n_step": 1, "batch_size": 32, "learning_rate_steps": 2_000, "score": "last"}
    result = train(Nim, **QUICK | settings | head)
    for stones, seat in itertools.product(range(1, 6), (0, 1)):
        values = result.agent.values({"observation": stones, "seat": seat})
        assert values == pytest.approx([minimax(stones, a) for a in (0, 1)], abs=0.1)
    assert [line["td_error"] for line in metrics(result.folder) if "td_error" in line][-1] < 0.1


def test_a_negamax_window_is_worth_what_it_is_to_its_first_mover():
    class Drawing(Callback):
        def on_end(self, run):
            self.batch = run.loop.sampler.sample(8, 0)

    train(Nim, **QUICK | {"n_step": 2, "gamma": 0.5}, callbacks=[drawing := Drawing()])
    rows = drawing.batch
    columns = rows.obs["observation"], rows.action, rows.reward, rows.discount
    found = {(s, a): set() for s, a in zip(*columns[:2], strict=True)}
    for stones, action, *outcome in zip(*columns, strict=True):
        found[stones, action].add(tuple(outcome))
    assert found[2, 1] == {(1, 0)} and found[2, 0] == {(-0.5, 0)}
    assert found[4, 0] <= {(0, 0.25), (0, -0.5)}  # The second is cut by the newest step.
    assert (0, -0.25) in found[5, 0] and (0, 0.25) not in found[5, 0]  # It moves twice.


def test_a_negamax_run_keeps_its_meaning_as_logged_data_and_where_it_is_cut():
    class Cut(Nim):
        def step(self, action):
            mover = self.agent_selection
            if self.truncations[mover]:
                return self._was_dead_step(action)
            super().step(action)
            if self.stones == 3:
                self.truncations, self.agent_selection = dict.fromkeys(self.agents, True), mover

    result = train(Cut, **QUICK, sides="negamax")
    rows = result.memory.transitions(n_step=1)
    assert rows.truncated.any()
    assert (rows.obs["seat"] != rows.next_obs["seat"])[rows.truncated].all()
    logged = train(Nim, **QUICK | {"steps": 1_000})
    logged.memory.save("nim.relive")
    settings = {"offline": True, "steps": 300, "conservative": 0, "learning_rate": 0.01}
    for source in ({"preload": logged.folder}, {"preload": "nim.relive", "sides": "negamax"}):
        agent = train(**settings, **source).agent
        assert agent.values({"observation": 2, "seat": 1})[1] == pytest.approx(1, abs=0.2)
    for file in ("nim.relive", logged.folder / "checkpoint.zip"):
        with pytest.raises(RunError, match='set sides="negamax"'):
            train(**settings, preload=file)
    train(Nim, **QUICK, sides="opponents").memory.save("own.relive")
    assert train(**settings | {"steps": 4}, preload="own.relive").summary["steps"] == 4


def test_settings_that_only_games_work_out_name_no_other_protocol():
    default = protocol_of(for_new_run(None, {"env": "Acrobot-v1"}))
    same = for_new_run(None, {"env": "Acrobot-v1", "prioritized": False, "batch_size": 128})
    assert protocol_of(same) == default == "general-v2"


class SecretCoin(Nim):
    def observe(self, agent):
        coins = self.clock // 1000 % 2, self.clock // 2000 % 2
        return self.stones + 8 * coins[agent == "b"]


class MineAndYours(Nim):
    def observation_space(self, agent):
        return spaces.MultiDiscrete([16, 3])

    def observe(self, agent):
        return np.array([self.stones, 0 if self.stones > 4 else 1 + (agent == "b")])


class Pennies(Meet):
    """Both see the same, but neither sees the other's move."""

    def step(self, actions):
        shown, _, *rest = super().step(actions)
        gain = 1.0 if actions["left"] == actions["right"] else -1.0
        return shown, {"left": gain, "right": -gain}, *rest


class SealedLater(Nim):
    def observe(self, agent):
        return max(self.stones, 5)


class Unseeded(Nim):
    games = itertools.count()

    def reset(self, seed=None, options=None):
        super().reset(next(self.games))


@pytest.mark.parametrize(
    ("game", "sides"),
    [
        *((game, "negamax") for game in (Nim, MineAndYours, connect_four_v3.env)),
        *((game, "opponents") for game in (SecretCoin, Pennies, SealedLater, Unseeded)),
        (Meet, "team"),
    ],
)
def test_negamax_is_only_for_games_that_hide_nothing(game, sides):
    assert Turns(game(), "action_mask").sides == sides


def test_a_board_gets_convolutions_and_priorities_unless_the_user_chooses():
    settings = {"steps": 40, "num_envs": 1, "eval_envs": 1, "eval_episodes": 0}
    result = train(connect_four_v3.env, **settings, memory_directory="frames")
    assert result.memory.prioritized and len(result.memory) == 40
    assert [w.shape[2:] for w in result.agent.online.parameters() if w.ndim == 4] == [(3, 3)] * 3
    result.agent.export("board.pt2")  # It is checked against the agent as it is written.
    assert result.agent.config.board_head
    assert not train(connect_four_v3.env, **settings, same_padding=False).agent.config.convolutions
    own = train(connect_four_v3.env, **settings, convolutions=[[8, 4, 1]])
    assert not (own.memory.prioritized or own.agent.config.same_padding)
    for earlier in (result, own):
        tuned = train(connect_four_v3.env, **settings, init_from=str(earlier.folder))
        assert tuned.agent.config.convolutions == earlier.agent.config.convolutions
        assert tuned.memory.prioritized == earlier.memory.prioritized


class Mirrored(BaseWrapper):
    def step(self, action):
        self.env.step(action if action is None else 6 - action)

    def observe(self, agent):
        seen = self.env.observe(agent)
        board = seen["observation"].copy()
        board[..., 1] = self.agent_selection == agent  # It changes everywhere with each move.
        return {"observation": board, "action_mask": seen["action_mask"][::-1]}


class Categories(BaseWrapper):
    def observation_space(self, agent):
        board = spaces.MultiDiscrete(np.full((6, 7, 2), 2), np.int8)
        return spaces.Dict({**self.env.observation_space(agent), "observation": board})


def test_actions_are_taken_for_places_only_if_they_change_those_places():
    others = Mirrored(connect_four_v3.env()), Categories(connect_four_v3.env()), Nim()
    assert Turns(connect_four_v3.env(), "action_mask").kind.plays_on_its_board
    assert not any(Turns(game, "action_mask").kind.plays_on_its_board for game in others)


@pytest.mark.setting("board_head")
@pytest.mark.parametrize(("actions", "marked"), [(6, 4), (30, 2 * 6 + 4), (31, 2 * 6 + 4)])
@pytest.mark.parametrize("head", [{}, {"noisy": True, "distribution": "quantile", "atoms": 3}])
def test_a_board_head_values_each_action_by_its_own_place(actions, marked, head):
    config = AgentConfig(
        board_head=True, same_padding=True, convolutions=((8, 1, 1),), dueling=True, **head
    )
    agent = DQN(spaces.Box(0, 1, (5, 6, 2), np.int8), spaces.Discrete(actions), config, seed=0)
    board = np.zeros((5, 6, 2), np.int8)
    board[2, 4] = 1
    values = agent.values(board)
    is_usual = np.isclose(values, values[0], rtol=0, atol=1e-6)
    assert np.flatnonzero(~is_usual).tolist() == [marked, 30][: 1 + (actions == 31)]
    with pytest.raises(ValueError, match="an action for each of its squares or columns"):
        DQN(agent.observation_space, spaces.Discrete(4), config)


@pytest.mark.setting("random_opening")
def test_each_episode_begins_with_some_random_actions_and_is_then_greedy():
    settings = {"epsilon_start": 0, "epsilon_end": 0, "random_warmup": False, "steps": 1_200}
    settings |= {"learning_starts": 1_200, "num_envs": 1, "random_opening": 2, "n_step": 1}

    class Hundred(gym.Env):
        observation_space, action_space = spaces.Discrete(1), spaces.Discrete(100)

        def reset(self, seed=None, options=None):
            return 0, {}

        def step(self, action):
            return 0, 0.0, False, False, {}

    result = train(Hundred, **QUICK | settings, max_episode_steps=4)
    actions = result.memory.transitions().action.reshape(-1, 4)
    shares = (actions != actions[0, -1]).mean(axis=0)
    assert shares == pytest.approx([2 / 3, 1 / 3, 0, 0], abs=0.08) and not shares[2:].any()


def test_a_repeated_or_swept_game_resumes_from_its_complete_file():
    first = train(Nim, **QUICK, out="first")
    plan = (first.folder / "config.toml").read_text().replace('"negamax"', '"auto"')
    Path("plan.toml").write_text(plan)
    assert train(Nim, "plan.toml", out="first", steps=500, resume=True).summary["steps"] == 500


def first_free(obs, info):
    assert obs["action_mask"].tolist() == info["action_mask"].tolist()
    return obs["action_mask"].argmax()


def test_self_play_is_scored_against_others_in_each_seat_and_can_be_played(capsys, monkeypatch):
    settings = {"steps": 6_000, "hidden": [32], "eval_episodes": 60, "validation_episodes": 2}
    name = "pettingzoo.classic.tictactoe_v3:env"
    result = train(
        name, **settings, validate_every=3_000, baselines={"first": first_free}, out="run"
    )
    against = result.summary["opponents"]
    assert against["random play"]["player_1"] > 0.6 and against["random play"]["player_2"] > 0
    assert set(against["first"].values()) <= {-1, 0, 1} and len(against["first"]) == 2
    assert any("against/its earlier self/player_2" in line for line in metrics("run"))
    assert set(result.memory.transitions(n_step=1).reward) == {-1, 0, 1}
    assert relive(capsys, "explain", "run")[0] == 0
    with Path("run/explain.csv").open() as file:
        won = [float(row["earned"]) for row in csv.DictReader(file) if row["episode"] == "best"]
    moves_to_the_win = 2 * np.arange(len(won))[::-1]
    assert won == pytest.approx(result.memory.gamma**moves_to_the_win)
    result.agent.export("a.onnx")
    feed = {"observation": np.zeros((1, 3, 3, 2), np.int8), "seat": np.int64([0])}
    feed["action_mask"] = np.int8([np.arange(9) == 5])
    assert onnxruntime.InferenceSession("a.onnx").run(["action"], feed)[0] == 5
    monkeypatch.setattr("sys.stdin", io.StringIO("x\n" + "".join(f"{i}\n" for i in range(9))))
    code, said, _ = relive(capsys, "play", "run", "--seat", "1")
    assert code == 0 and "'x' is no legal move" in said and "player_1 plays" in said
    marks = "".join(said.splitlines()[-4:-1])  # The last board has every move of the agent.
    assert "Your return is" in said and marks.count("O") == said.count("player_1 plays")


@pytest.mark.parametrize("sides", [{"sides": "opponents"}, {}])
def test_a_game_resumes_bit_for_bit_with_priorities_and_windows(sides):
    settings = QUICK | {"prioritized": True, "n_step": 3} | sides
    legs = in_legs(tictactoe_v3.env, settings, [106, 250, 400])
    whole = train(tictactoe_v3.env(), **settings)
    assert_same_run(legs.folder, whole.folder)
    assert legs.memory.transitions().reward.tolist() == whole.memory.transitions().reward.tolist()


def test_what_cannot_work_is_refused_with_the_reason():
    class Unequal(Meet):
        def action_space(self, agent):
            return spaces.Discrete(len(agent))

    with pytest.raises(RunError, match="right has another action_space than left"):
        train(Unequal)
    with pytest.raises(ValueError, match="recurrent does not work in a game"):
        train(Meet, recurrent=True)
    with pytest.raises(ValueError, match="unless the env is a PettingZoo game"):
        train("Acrobot-v1", sides="negamax")
    with pytest.raises(RunError, match="negamax needs two players"):
        train(Chaos, sides="negamax")
