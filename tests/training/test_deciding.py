"""From a run to a decision: policies, test episodes, baselines, comparisons and explanations."""

import csv
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from envs import Count, Masked
from gymnasium import spaces
from helpers import QUICK, assert_same_run, in_legs, relive, weights

from relive.agents import DQN, Policy
from relive.configs import load
from relive.training import Callback, evaluate, plots, train
from relive.training.errors import RunError
from relive.training.studies.tables import paired_interval

NORMALIZED = {"wrappers": ["gymnasium.wrappers:NormalizeObservation"]}
RECURRENT = {"recurrent": True, "recurrent_units": 4, "sequence_length": 3, "burn_in": 1}


class Pays(gym.Env):
    """Pays `level` times the action for three steps, plus a random number that the seed decides."""

    observation_space, action_space = spaces.Box(-9, 99, (2,)), spaces.Discrete(3, start=-1)

    def __init__(self, level=1):
        self.level = level

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.luck = 0, self.np_random.random()
        return np.float32([0, 50 + self.luck]), {}

    def step(self, action):
        self.steps += 1
        obs, info = np.float32([self.steps, 50 + self.luck]), {"note": "<b>=x"}
        return obs, self.level * action + self.luck, self.steps == 3, False, info

    def harder(self, by):
        self.level += by


def luck(seed):
    return np.random.default_rng(seed).random()


def played(policy, env, seed):
    policy.reset()
    (obs, info), total, is_over = env.reset(seed=seed), 0, False
    while not is_over:
        obs, reward, terminated, truncated, info = env.step(policy(obs, info))
        total, is_over = total + reward, terminated or truncated
    return total


@pytest.mark.parametrize("settings", [{"frame_stack": 3} | NORMALIZED, RECURRENT])
def test_a_policy_on_the_bare_env_earns_what_was_scored(settings):
    more = {"steps": 1_000, "eval_episodes": 6, "eval_max_steps": 500}
    result = train("CartPole-v1", "general", **QUICK | settings | more)
    policy, env = Policy.load(result.folder), gym.make("CartPole-v1")
    returns = [played(policy, env, seed) for seed in result.summary["eval_seeds"]]
    assert returns == result.summary["eval_returns"] and len(set(returns)) > 1


def test_a_policy_stacks_the_oldest_frame_first_and_forgets_on_reset(monkeypatch):
    policy, seen = train(Pays, **QUICK, frame_stack=3).policy, []
    monkeypatch.setattr(
        DQN, "act", lambda _, obs, **__: seen.append(obs[0, :, 0]) or np.zeros(1, int)
    )
    for step in (1, 2, 3, 4, None, 5):
        policy(np.float32([step, 0])) if step else policy.reset()
    assert np.array(seen).tolist() == [[1, 1, 1], [1, 1, 2], [1, 2, 3], [2, 3, 4], [5, 5, 5]]


def test_acting_without_the_mask_or_on_nan_is_refused():
    result = train(Masked, **QUICK)
    obs, info = Masked().reset(seed=0)
    assert info["action_mask"][result.policy(obs, info)]
    with pytest.raises(ValueError, match="trained with action masks"):
        result.agent.act(obs)
    with pytest.raises(ValueError, match="NaN"):
        result.policy(obs * np.nan, info)


class Awkward(Pays):
    """Has keys that are also names in an ONNX graph, a mask, and an action of several parts."""

    observation_space = spaces.Dict(action=spaces.Discrete(4), view=spaces.Box(-9, 99, (2,)))
    action_space = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(2, 4, (2,))])
    info = {"action_mask": np.int8([0, 1, 0])}  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        return {"action": 0, "view": super().reset(seed=seed)[0]}, self.info

    def step(self, action):
        obs, *outcome, _ = super().step(action[1].sum())
        return {"action": self.steps, "view": obs}, *outcome, self.info


def test_an_onnx_file_takes_the_envs_observation_and_gives_its_legal_action():
    (result := train(Awkward, **QUICK)).agent.export("a.onnx")
    session, (obs, info) = onnxruntime.InferenceSession("a.onnx"), Awkward().reset(seed=0)
    assert [output.name for output in session.get_outputs()] == ["q_values", "action.0", "action.1"]
    feed = {"obs.action": np.int64([0]), "view": obs["view"][None]}
    feed["obs.action" if "obs.action" in str(session.get_inputs()[0]) else "action"] = feed.pop(
        "obs.action"
    )
    _, gear, push = session.run(None, feed | {"action_mask": info["action_mask"][None] > 0})
    assert gear.tolist() == [0] and push[0].tolist() == result.policy(obs, info)[1].tolist()
    assert "action_mask is the env's own" in session.get_modelmeta().description


def test_an_export_applies_the_wrappers_statistics_and_one_that_differs_is_not_written(monkeypatch):
    agent = train(Pays, **QUICK | NORMALIZED | {"scaling": False}).agent
    agent.export("a.onnx")
    raw, table = np.float32([[1, 50.5]]), agent.env_setup["statistics"][0]
    values, action = onnxruntime.InferenceSession("a.onnx").run(None, {"obs": raw})
    expected = agent.values((raw - table["mean"]) / np.sqrt(table["var"]))
    np.testing.assert_allclose(values, expected, atol=1e-4)
    assert action == expected.argmax() - 1
    monkeypatch.setattr(DQN, "values", lambda *_, **__: np.full((7, 3), 99.0))
    with pytest.raises(ValueError, match="does not act as the agent"):
        agent.export("b.pt2")
    assert not Path("b.pt2").exists()


@pytest.mark.setting("test_env", "test_env_kwargs")
def test_the_test_env_gives_the_score_and_picks_nothing():
    plain = train(Pays, **QUICK)
    for test in ({"test_env_kwargs": {"level": 0}}, {"test_env": lambda: Pays(0)}):
        result = train(Pays, **QUICK, **test)
        assert weights(result.agent).equal(weights(plain.agent))
        seeds = result.summary["eval_seeds"]
        assert result.summary["eval_returns"] == pytest.approx([3 * luck(seed) for seed in seeds])


@pytest.mark.setting("test_seed")
def test_test_episodes_follow_only_the_test_seed():
    changes = ({}, {"seed": 5, "eval_envs": 1, "eval_epsilon": 0.5}, {"test_seed": 1})
    seeds = [train(Pays, **QUICK | each).summary["eval_seeds"] for each in changes]
    assert seeds[0] == seeds[1] and not set(seeds[0]) & set(seeds[2])


def test_evaluate_takes_a_function_and_seeds_and_keeps_the_envs_arguments():
    returns = evaluate(lambda obs: 1, Pays, episodes=2, episode_seeds=[7, 8])
    assert returns == pytest.approx([3 + 3 * luck(7), 3 + 3 * luck(8)])
    agent = DQN.load(train("FrozenLake-v1", env_kwargs={"map_name": "4x4"}, **QUICK).folder)
    with pytest.raises(RunError, match="Give env_kwargs yourself"):  # The file hides their text.
        evaluate(agent, "FrozenLake-v1")
    agent = DQN.load(train("CartPole-v1", env_kwargs={"sutton_barto_reward": True}, **QUICK).folder)
    assert evaluate(agent, "CartPole-v1", 1, eval_max_steps=500)[0] <= 0


@pytest.mark.setting("baselines")
def test_baselines_play_the_same_episodes_and_a_loss_to_one_is_said(capsys):
    rules = {"up": lambda obs: int(obs[1] >= 50), "down": lambda obs: -1}  # They see raw numbers.
    result = train(Pays, **QUICK | NORMALIZED | {"steps": 8}, baselines=rules, seed=1, out="run")
    chance = 3 * np.mean([luck(seed) for seed in result.summary["eval_seeds"]])
    assert result.summary["baselines"] == pytest.approx({"up": 3 + chance, "down": chance - 3})
    lost = [line for line in result.summary["diagnoses"] if "loses to" in line]
    assert len(lost) == (result.summary["score"] < 3 + chance - 1e-6) == 1 and "'up'" in lost[0]
    assert "up" in [line.get_label() for line in plots.draw_runs([Path("run")]).axes[0].lines]
    relive(capsys, "report", "run")
    assert "baseline: up" in Path("run/report.md").read_text()


def test_a_fixed_series_is_noticed_and_not_paid_for(capsys, monkeypatch):
    hidden = np.random.default_rng(0)

    class Series(Pays):
        taken = 0

        def reset(self, *, seed=None, options=None):
            self.steps = self.luck = 0
            return np.zeros(2, np.float32), {}

        def step(self, action):
            Series.taken += 1
            return super().step(action)

    class Rarely(Series):
        def step(self, action):
            self.luck = 100.0 * (hidden.random() < 0.01)
            return Pays.step(self, action)

    result = train(Series, **QUICK | {"eval_episodes": 100})
    assert result.summary["eval_is_fixed"] and "every seed gives" in capsys.readouterr().out
    assert len(set(evaluate(result.agent, lambda: Rarely(0), 200, eval_envs=1))) > 1
    Series.taken = 0
    monkeypatch.setattr("relive.training.evaluation.STEPS_TO_PROBE", 5)
    assert len(evaluate(result.agent, Series, 100)) == 100 and Series.taken == 6


def test_evaluate_plays_a_subclass_of_policy_and_shapes_a_rules_action():
    class Careful(Policy):
        def __call__(self, obs, info=None):
            return -1

    class Dial(Pays):
        action_space = spaces.Box(0, 9, (1,))

    careful, lucky = Careful(train(Pays, **QUICK).agent), 3 * luck(7)
    assert evaluate(careful, Pays, episode_seeds=[7]) == [pytest.approx(lucky - 3)]
    assert evaluate(lambda _: 2.0, Dial, episode_seeds=[7]) == [pytest.approx(lucky + 6)]
    with pytest.raises(RunError, match="no action of Box"):
        evaluate(lambda _: (1, 2), Dial)


@pytest.mark.parametrize(("seeds", "spread"), [(2, 1), (3, 0.1), (3, 3), (10, 1)])
def test_the_interval_covers_the_true_difference(seeds, spread, monkeypatch):
    monkeypatch.setattr("relive.training.studies.tables.RESAMPLES", 400)
    rng, covered, widths = np.random.default_rng(0), [], []
    for _ in range(300):
        shared, shape = 100 * rng.normal(size=20), (2, seeds, 20)
        noise = spread * rng.normal(size=(2, seeds, 1)) + rng.normal(size=(2, 1, 20))
        a, b = shared + noise + rng.normal(size=shape)
        low, high = paired_interval(a + 1, b)
        covered.append(low <= 1 <= high)
        widths.append(high - low)
    assert np.mean(covered) >= (0.9 if seeds == 2 else 0.92)  # 300 trials are exact to about 0.025.
    assert np.median(widths) < 30  # Unpaired, it would be about 130.


def test_compare_decides_with_seeds_and_never_with_one(capsys):
    settings = QUICK | {"eval_episodes": 8, "quiet": True, "score": "last", "learning_rate": 0.02}
    for seed in range(3):
        train(Pays, **settings, seed=seed, out=f"good/{seed}")
        train(
            Pays,
            **settings,
            env_kwargs={"level": -1},
            test_env_kwargs={"level": 1},
            seed=seed,
            out=f"bad/{seed}",
        )
    with_level = train(Pays, **settings, out="other", test_env_kwargs={"level": 2}).folder
    assert "Score them on one env" in relive(capsys, "compare", "good", with_level)[2]
    for seed in range(3):
        train(Pays, out=f"good/{seed}", resume=True, quiet=True, test_env_kwargs={"level": 1})
    said = relive(capsys, "compare", "bad", "good")[1]
    assert (
        re.search(r"difference is (6,|5\.9)", said) and "decides: good is better than bad" in said
    )
    said = relive(capsys, "compare", "bad/0", "good")[1]
    assert "seed cannot decide" in said and "decides" not in said
    assert "does not decide" in relive(capsys, "compare", "good", "good")[1]


def test_explain_shows_the_test_episodes_with_their_values(capsys):
    result = train(f"{__file__}:Pays", **QUICK | {"eval_episodes": 5, "gamma": 0.5}, out="run")
    Path("run/explain.csv").write_text("mine")
    assert not relive(capsys, "explain", "run", "--log-info", "note")[2]
    assert Path("run/explain.csv").read_text() == "mine"
    rows = list(csv.DictReader(Path("run/explain-2.csv").read_text().splitlines()))
    rewards = np.array([float(row["reward"]) for row in rows]).reshape(3, 3)
    assert rewards.sum(axis=1) == pytest.approx(sorted(result.summary["eval_returns"])[::2])
    assert float(rows[0]["earned"]) == pytest.approx(rewards[0] @ [1, 0.5, 0.25])
    values = result.agent.values(np.float32([rows[0]["obs_0"], rows[0]["obs_1"]]))
    assert [float(rows[0][f"value of {a}"]) for a in (-1, 0, 1)] == pytest.approx(values)
    page = Path("run/explain-2.html").read_text()
    assert (
        "&lt;b&gt;=x" in page
        and "<b>" not in page
        and "http" not in page.replace("base64", "")[:2000]
    )


class Curriculum(Callback):
    def on_step(self, run):
        if run.step % 14 == 0:
            run.envs.call("harder", by=1)
        if run.step == 100:
            run.envs.set_attr("level", [level * 2 for level in run.envs.get_attr("level")])


@pytest.mark.parametrize(
    "settings", [{}, {"num_envs": 1, "eval_envs": 1, "validate_every": 0, "score": "last"}]
)
def test_a_curriculum_reaches_the_envs_and_resumes_bit_for_bit(settings):
    settings = QUICK | settings | {"callbacks": [Curriculum()], "steps": 200}
    legs = in_legs(Pays, settings, [28, 100, 106, 200])
    assert_same_run("legs", train(Pays, **settings).folder)
    rows = legs.memory.transitions(-3, n_step=1)
    level = 2 * (1 + 100 // 14) + 200 // 14 - 100 // 14
    np.testing.assert_allclose(rows.reward, level * rows.action + rows.obs[:, 1] - 50, atol=1e-4)


def test_compare_keeps_different_tests_apart(capsys):
    settings = QUICK | {"eval_episodes": 8, "quiet": True}
    for folder, level in (("both/a", 1), ("both/b", 50)):
        train(
            lambda level=level: Pays(level), **settings, out=folder, baselines={"up": lambda _: 1}
        )
    assert "different envs" in relive(capsys, "compare", "both")[2]
    said = relive(capsys, "compare", "both/a", "both/b")[1]
    rules = [float(mean) for mean in re.findall(r"^up: (\S+)", said, re.M)]
    assert "have no name" in said and rules[1] - rules[0] == pytest.approx(147, abs=1)
    for folder, limit in (("short", 2), ("long", 3)):
        train(Pays, **settings, out=folder, max_episode_steps=limit)
    assert "max_episode_steps" in relive(capsys, "compare", "short", "long")[2]


def test_levels_that_are_close_get_names_of_their_own():
    names = DQN(Pays.observation_space, spaces.Discrete(3, start=20_240)).actions.names(["action"])
    assert list(names.values()) == ["20240", "20241", "20242"]


def test_an_argument_that_a_resume_could_not_repeat_is_refused():
    class Sends(Callback):
        def on_step(self, run):
            run.envs.call("harder", object())

    with pytest.raises((TypeError, RunError), match="a resume could not repeat"):
        train(Pays, **QUICK, callbacks=[Sends()])


def test_a_misspelt_attribute_is_refused():
    class Misspelt(Callback):
        def on_start(self, run):
            run.envs.set_attr("levle", 2)

    with pytest.raises(AttributeError, match="levle"):
        train(Pays, **QUICK, callbacks=[Misspelt()])


def test_init_from_takes_the_network_from_the_model_or_refuses():
    first = train(Pays, **QUICK, distribution="quantile", atoms=3, frame_stack=2)
    again = train(
        init_from=first.folder, preload=first.folder, offline=True, steps=1, learning_rate=1e-12
    )
    back = train(Pays, init_from=again.folder, steps=8, eval_episodes=0)
    obs = np.float32([[0, 50], [1, 50]])
    np.testing.assert_allclose(back.agent.values(obs), first.agent.values(obs), atol=0.3)
    assert load(back.folder / "config.toml").hidden == (16,)
    with pytest.raises(RunError, match="trained with pixel_scale 255"):
        train(Pays, init_from=first.folder, pixel_scale=2.0)
    wide = lambda high: gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), -high, high)  # noqa: E731
    with pytest.raises(RunError, match="another meaning"):
        train(lambda: wide(9.0), init_from=train(lambda: wide(1.0), **QUICK).folder)


def test_a_plot_of_many_runs_names_each_setting_once():
    runs = [
        train(lambda: Count(3), **QUICK | {"steps": 8, "seed": s, "n_step": n}, quiet=True).folder
        for n in (1, 2)
        for s in (0, 1)
    ]
    assert [text.get_text() for text in plots.draw_runs(runs).legends[0].texts] == [
        "n_step=1",
        "n_step=2",
    ]
