"""Games for several players."""

import io
import itertools

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from helpers import QUICK, assert_same_run, in_legs, metrics, relive
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.classic import tictactoe_v3

from relive.agents import Policy
from relive.memory import ReplayMemory
from relive.training import train
from relive.training.errors import RunError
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


@pytest.mark.setting("sides")
def test_a_team_that_is_rarely_paid_is_still_a_team(capsys):
    class Rare(Meet):
        def action_space(self, agent):
            return spaces.Discrete(30)

    assert not train(Rare, **QUICK).summary["opponents"]
    assert train(Rare, **QUICK, sides="opponents").summary["opponents"]
    said = relive(capsys, "check", "pettingzoo.classic.tictactoe_v3:env")[1]
    assert "opponents" in said and "No faults" in said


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
    result.agent.export("a.onnx")
    feed = {"observation": np.zeros((1, 3, 3, 2), np.int8), "seat": np.int64([0])}
    feed["action_mask"] = np.int8([np.arange(9) == 5])
    assert onnxruntime.InferenceSession("a.onnx").run(["action"], feed)[0] == 5
    monkeypatch.setattr("sys.stdin", io.StringIO("x\n" + "".join(f"{i}\n" for i in range(9))))
    code, said, _ = relive(capsys, "play", "run", "--seat", "1")
    assert code == 0 and "'x' is no legal move" in said and "player_1 plays" in said
    marks = "".join(said.splitlines()[-4:-1])  # The last board has every move of the agent.
    assert "Your return is" in said and marks.count("O") == said.count("player_1 plays")


def test_a_game_resumes_bit_for_bit_with_priorities_and_windows():
    settings = QUICK | {"prioritized": True, "n_step": 3}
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
