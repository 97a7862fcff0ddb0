"""Made-up envs: each gives true rows and a true score, or a refusal that names its flaw."""

import copy
import re
from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import QUICK

from relive.memory.nest import leaves, map_leaves, take
from relive.training import train
from relive.training.errors import RunError

LEAVES = [
    spaces.Box(0, 9, ()),
    spaces.Box(0, 9, (1,), np.float64),
    spaces.Box(0, 9, (2, 3), np.uint8),
    spaces.Box(-9, 9, (5, 5, 2), np.int16),
    spaces.Box(0, 1, (2,), bool),
    spaces.Box(0, 1, (2,), np.float16),
    spaces.Discrete(5, start=-2),
    spaces.MultiDiscrete([2, 3], start=[1, 0]),
    spaces.MultiBinary((2, 2)),
]
ACTIONS = [
    spaces.Discrete(1),
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([2, 2]),
    spaces.MultiBinary(2),
    spaces.Tuple([spaces.Discrete(2), spaces.MultiDiscrete([2, 2], start=[1, 1])]),
    spaces.Dict(a=spaces.Discrete(2), b=spaces.MultiBinary(1)),
]
FORMS = [np.asarray, lambda x: np.asarray(x).tolist(), lambda x: np.asarray(x, np.float64)]
REWARDS = [float, int, np.float32, lambda r: np.array([r])]
INFOS = [
    None,
    1,
    0.5,
    "text",
    [1],
    (1, 2),
    {"a": {"b": 1}},
    np.zeros(2),
    np.zeros((1, 3)),
    object(),
]
WRAPPERS = [
    lambda env: env,
    gym.wrappers.RecordEpisodeStatistics,
    lambda env: gym.wrappers.TimeLimit(env, 3),
    gym.wrappers.PassiveEnvChecker,
]
# What each flaw does to an observation's first part, and what the refusal must say.
FLAWS = {
    "shape": (lambda part: np.zeros(7), r"obs\S* has shape \(7,\)"),
    "text": (lambda part: "abc", r"obs\S* is 'abc'"),
    "nan": (lambda part: np.full(np.shape(part), np.nan), r"obs\S* holds (nan|NaN)"),
}


def pick(rng, options):
    return options[rng.integers(len(options))]


def as_text(*values):
    return str([np.asarray(leaf, float).ravel().tolist() for leaf in leaves(values)])


class Awkward(gym.Env):
    """`design` decides what kind of env it is. Every true step goes into `steps`."""

    def __init__(self, design, steps):
        rng = np.random.default_rng(design)
        a, b = pick(rng, LEAVES), pick(rng, LEAVES)
        nests = [a, a, spaces.Tuple([a, b]), spaces.Dict(z=a, y=spaces.Tuple([b]))]
        self.observation_space = copy.deepcopy(pick(rng, nests))
        self.action_space = pick(rng, ACTIONS)
        self.form, self.reward_form = pick(rng, FORMS), pick(rng, REWARDS)
        self.longest, self.reuses = pick(rng, [1, 2, 9]), rng.random() < 0.3
        self.flaw = pick(rng, [*FLAWS, *[None] * 9])
        self.wrapper = pick(rng, WRAPPERS if self.flaw is None else WRAPPERS[:3])
        self.steps, self.shown, self.calls = steps, None, 0

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.state = self.observation_space.sample()
        self.calls += 1
        shown = map_leaves(lambda part: self.form(np.array(part)), self.state)
        if self.reuses and self.shown is not None:
            shown = map_leaves(self.overwrite, self.shown, shown)
        self.shown = shown
        if self.flaw and self.calls > 20:
            shown = map_leaves(FLAWS[self.flaw][0], shown)
        return shown, {"note": pick(self.np_random, INFOS)}

    def overwrite(self, old, new):
        if isinstance(old, np.ndarray):
            old[...] = new
            return old
        return new

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left, self.total = self.np_random.integers(1, self.longest + 1), 0
        return self.observe()

    def step(self, action):
        assert action in self.action_space
        before, self.left = self.state, self.left - 1
        obs, info = self.observe()
        reward = int(self.np_random.integers(-3, 4))
        self.total += reward
        terminated = self.left == 0 and self.np_random.random() < 0.5
        self.steps.append(as_text(before, action, reward, self.state, terminated))
        flags = terminated, self.left == 0 and not terminated
        return obs, self.reward_form(reward), *flags, info | {"total": self.total}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("design", range(80))
def test_true_rows_and_score_or_a_named_refusal(design):
    steps, rng = [], np.random.default_rng(design + 1000)
    example = Awkward(design, [])
    scaled = rng.random() < 0.3

    def make():
        env = example.wrapper(Awkward(design, steps))
        return gym.wrappers.TransformReward(env, lambda reward: reward * 1) if scaled else env

    settings = QUICK | {
        "steps": 60,
        "validate_every": 30,
        "eval_episodes": 5,
        "log_info": ["total"],
    }
    settings |= {
        "num_envs": pick(rng, [1, 3]),
        "eval_envs": pick(rng, [1, 2]),
        "learning_starts": 40,
    }
    try:
        result = train(make, **settings, frame_stack=(depth := pick(rng, [1, 2])), quiet=True)
    except RunError as error:
        assert example.flaw and re.search(FLAWS[example.flaw][1], str(error)), error
        return
    assert not example.flaw
    rows = result.memory.transitions(n_step=1)
    obs, next_obs = (take(o, np.s_[:, -1]) if depth > 1 else o for o in (rows.obs, rows.next_obs))
    columns = obs, rows.action, rows.reward, next_obs, rows.terminated
    stored = Counter(as_text(*take(columns, i)) for i in range(len(rows)))
    assert len(rows) == 60 and stored <= Counter(steps)
    assert result.summary["score"] == pytest.approx(result.summary["eval_info"]["total"])
