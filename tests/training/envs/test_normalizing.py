import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import QUICK, assert_same_run, in_legs, relive

from relive.agents import DQN
from relive.training import evaluate, train
from relive.training.errors import RunError

OBSERVATIONS = ["gymnasium.wrappers:NormalizeObservation"]
BOTH = [*OBSERVATIONS, "gymnasium.wrappers:NormalizeReward"]


class Far(gym.Env):
    """Shows 1000 or 1010, and pays for saying which. Only the right statistics tell them apart."""

    observation_space = spaces.Box(0, 2000, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, shown=None, always=None):
        self.shown, self.always = [] if shown is None else shown, always

    def observe(self):
        self.answer = self.np_random.integers(2) if self.always is None else self.always
        self.shown.append(1000 + 10 * self.answer)
        return np.float32(self.shown[-1:])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 7
        return self.observe(), {}

    def step(self, action):
        reward, self.left = float(action == self.answer), self.left - 1
        return self.observe(), reward, self.left == 0, False, {}


def test_the_copies_pool_all_that_they_have_seen():
    shown, copies = [], []

    def make():
        if len(copies) == 2:
            return Far()  # It is a spare, for the probe.
        copies.append(gym.wrappers.NormalizeObservation(Far(shown, always=len(copies))))
        return copies[-1]

    quiet = {"validate_every": 0, "score": "last", "eval_episodes": 0}
    (statistics,) = train(make, **QUICK | quiet).agent.env_setup["statistics"]
    del shown[1]  # Of the resets that look at the env before the run, only the first copy's counts.
    assert statistics["count"] == pytest.approx(len(shown), abs=0.01)
    assert statistics["mean"] == pytest.approx([np.mean(shown)], abs=0.01)
    assert statistics["var"] == pytest.approx([np.var(shown)], rel=0.02)
    assert [copy.obs_rms.mean[0] for copy in copies] == pytest.approx([1005, 1005], abs=0.1)


def test_evaluation_freezes_the_statistics_and_the_model_keeps_them(capsys):
    settings = QUICK | {"steps": 1000, "learning_rate": 0.01, "gamma": 0, "wrappers": OBSERVATIONS}
    result = train(f"{__file__}:Far", **settings, out="run")
    assert result.summary["score"] == 7 and "mean 7 " in relive(capsys, "eval", "run")[1]
    for always in (0, 1):  # Statistics that followed this env would turn each answer into 0.
        assert evaluate(DQN.load("run"), Far(always=always), 300) == [7] * 300
    with pytest.raises(RunError, match="behind 1 NormalizeObservation"):
        evaluate(result.agent, Far, wrappers=[])
    tuned = train(Far, **settings | {"steps": 60}, init_from="run").agent
    assert tuned.env_setup["statistics"][0]["count"] > 400


@pytest.mark.parametrize(
    "settings", [{"num_envs": 3, "frame_stack": 2}, {"num_envs": 1, "eval_envs": 1}]
)
@pytest.mark.filterwarnings("error:The env")
def test_a_normalised_run_resumes_exactly(settings):
    settings = QUICK | settings | {"wrappers": BOTH, "steps": 600}
    in_legs("CartPole-v1", settings, [36, 453, 600])
    assert_same_run("legs", train("CartPole-v1", **settings).folder)


OFFLINE = {"offline": True, "steps": 200, "batch_size": 32, "hidden": [16], "gamma": 0.0}
OFFLINE |= {"learning_rate": 0.01, "conservative": 0}


@pytest.mark.parametrize("has_env", [True, False])
def test_an_offline_run_takes_the_statistics_of_the_run_that_it_learns_from(has_env):
    logged = train(Far, **QUICK, wrappers=OBSERVATIONS).folder
    with_env = {"env": Far, "wrappers": OBSERVATIONS, "eval_episodes": 2} if has_env else {}
    result = train(**OFFLINE, **with_env, preload=str(logged))
    assert evaluate(DQN.load(result.folder), Far, episodes=3, seed=0) == [7, 7, 7]


def test_data_that_is_not_normalised_like_the_env_is_named():
    raw = train(Far, **QUICK)
    raw.memory.save("raw.relive")
    with pytest.raises(RunError, match="do not have the same NormalizeObservation"):
        train(Far, **OFFLINE, wrappers=OBSERVATIONS, preload=str(raw.folder))
    with pytest.raises(RunError, match="raw.relive has no statistics"):
        train(Far, **OFFLINE, wrappers=OBSERVATIONS, preload="raw.relive")
    with pytest.raises(RunError, match="raw.relive has no statistics"):
        train(Far, **QUICK, wrappers=OBSERVATIONS, preload="raw.relive")
