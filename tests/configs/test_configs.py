import dataclasses
import tomllib
from pathlib import Path

import pytest

from relive.configs import Config, ConfigError, load
from relive.configs.files import PRESETS, to_toml
from relive.configs.listing import in_full
from relive.training.settings import for_new_run


def loaded(text, encoding="utf-8"):
    Path("mine.toml").write_bytes(text.encode(encoding))
    return load("mine.toml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_files_as_people_save_them(encoding):
    config = loaded("steps = 1e5\r\ncapacity = 100_000\r\ngamma = 1\r\n", encoding)
    assert [repr(x) for x in (config.steps, config.capacity, config.gamma)] == [
        "100000",
        "100000",
        "1.0",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learnig_rate = 1", "'learnig_rate' is no setting. Did you mean 'learning_rate'"),
        ("[agent]\ndouble = true", r"no \[table\]"),
        ("steps = 1.5", "steps must be a whole number"),
        ("steps = true", "steps must be a whole number"),
        ("steps = '5'", "steps must be a whole number"),
        ("gamma = nan", "gamma must be a number"),
        ("gamma = 1.01", "gamma must be at most 1"),
        ("batch_size = 0", "batch_size must be at least 1"),
        ("double = 1", "double must be true or false"),
        ("loss = 'hubre'", "Did you mean 'huber'"),
        ("hidden = 64", "hidden must be a list"),
        ("convolutions = [[32, 8]]", "must have 3 numbers"),
        ("value_min = 10\nvalue_max = 5", "value_min must be below value_max"),
        ("score = 'best'", "validate_every"),
        ("wrappers = [3]", "each of wrappers"),
        ("env_kwargs = {day = 2026-01-01}", "env_kwargs can hold only"),
        ("extends = 'rainbo'", "Did you mean 'rainbow'"),
        ("extends = 'mine.toml'", "extends itself"),
        ("steps = ", "not valid TOML"),
    ],
)
def test_an_error_names_the_file_the_key_and_the_fix(text, message):
    with pytest.raises(ConfigError, match=f"mine.toml.*{message}"):
        loaded(text)


def test_a_file_extends_a_preset_and_settings_override_both():
    loaded("extends = 'rainbow'\nn_step = 5\nalpha = 0.7")
    config = load("mine.toml", alpha=0.9)
    assert (config.noisy, config.capacity, config.n_step, config.alpha) == (True, 10**6, 5, 0.9)


def test_the_env_picks_a_preset_unless_one_is_named():
    loaded("env = 'PongNoFrameskip-v4'\nn_step = 2")
    assert (for_new_run("mine.toml", {}).frame_stack, for_new_run("mine.toml", {}).n_step) == (4, 2)
    assert for_new_run(None, {}) == load("cartpole")
    assert for_new_run("dopamine", {"env": "PongNoFrameskip-v4"}).sticky_actions == 0.25


def test_a_written_config_is_the_same_whatever_its_strings_hold():
    text = "é \"a\" 'b' \\ \n # [x] \x7f 😀"
    config = Config(
        env=text, env_kwargs={text: [1, 0.5, {"a": text}]}, wrappers=[{"name": "a:B", "n": 1}]
    )
    assert loaded(to_toml(config)) == config


def test_shortening_a_run_rescales_no_schedule():
    assert dataclasses.replace(load("rainbow", steps=10), steps=50_000_000) == load("rainbow")


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_shown_in_full_is_a_complete_config(name):
    assert Config(**tomllib.loads(in_full(name))) == load(name)


def test_the_traps_in_published_settings():
    nature, sb3 = load("nature"), load("sb3-atari")
    assert nature.optimizer_eps == 0.01 / 32**2 == 16 * load("prioritized").optimizer_eps
    assert (nature.target_every, nature.eval_epsilon, nature.epsilon_steps) == (10_000, 0.05, 10**6)
    assert (nature.epsilon_delay, sb3.epsilon_delay) == (nature.learning_starts, 0)
    assert (load("minatar").optimizer, load("minatar").optimizer_eps) == ("torch-rmsprop", 0.01)
    assert nature.life_loss_terminal and not load("dopamine").life_loss_terminal


def test_only_pong_fast_stops_early():
    assert [name for name in PRESETS if load(name).stop_early] == ["pong-fast"]


def test_utf_16_is_named_as_the_cause():
    with pytest.raises(ConfigError, match="may be UTF-16.*Save it as UTF-8"):
        loaded("steps = 5", "utf-16")


@pytest.mark.parametrize(
    ("stored", "limit"), [("10_000, false", 0), ("10_000, true", 10_000), ("4_500, false", 4_500)]
)
def test_a_stored_limit_on_evaluation_keeps_its_meaning(stored, limit):
    text = "eval_max_steps = {}\neval_always_cut = {}".format(*stored.split(", "))
    assert loaded(text, "utf-8").eval_max_steps == limit
