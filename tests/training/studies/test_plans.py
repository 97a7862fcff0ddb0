"""From lists and sweep files to jobs."""

from pathlib import Path

import pytest

from relive.configs import ConfigError
from relive.training.studies import plan, published, reproduce, scores


def test_a_plan_is_the_product_of_its_lists():
    jobs = plan.jobs(["der", "rainbow"], ["atari-100k"], [3, 4], {"n_step": [1, 5]}, {"steps": 9})
    assert len({job.name for job in jobs}) == 2 * 26 * 2 * 2
    assert jobs[1].name == "der_Alien-v5_n_step=5_seed3" and jobs[1].config.n_step == 5
    assert len(plan.jobs(["nature"], ["atari-57"], [0])) == 57
    assert len(plan.jobs(seeds=[0], vary={"mask_key": ["a b", "a/b", "../a-b"]})) == 3
    assert [len(reproduce.jobs_of(name, {})) for name in reproduce.STUDIES] == [25, 6, 9, 1]
    with pytest.raises(ConfigError, match="gamma must be at most 1"):
        plan.jobs(vary={"gamma": [0.9, 2]})


def write_study(text):
    """A sweep file in a folder of its own, with the files that it may name."""
    folder = Path("study")
    folder.mkdir()
    for name in ("my.py", "shown.relive"):
        (folder / name).touch()
    (folder / "base.toml").write_text("gamma = 0.5")
    (folder / "sweep.toml").write_text(f"seeds = [0]\n{text}")
    return folder / "sweep.toml"


@pytest.mark.parametrize("table", ["[settings]\n{} = {}", "[vary]\n{} = [{}]"])
@pytest.mark.parametrize(
    ("key", "written", "expected"),
    [
        ("env", "'my.py:A'", "{}/my.py:A"),
        ("network", "'my.py:A'", "{}/my.py:A"),
        ("preload", "'shown.relive'", "{}/shown.relive"),
        ("wrappers", "['my.py:A']", "('{}/my.py:A',)"),
        ("wrappers", "[{name = 'my.py:A', x = 1}]", "({'name': '{}/my.py:A', 'x': 1},)"),
    ],
)
def test_a_path_is_found_beside_the_sweep_file_in_every_table(table, key, written, expected):
    Path("my.py").touch()  # The working folder's file of that name comes second.
    path = write_study(table.format(key, written))
    [job] = plan.jobs(**plan.read_file(path))
    assert str(getattr(job.config, key)) == expected.replace("{}", str(path.parent.resolve()))


def test_envs_and_presets_are_found_beside_the_file_and_then_in_the_working_folder():
    Path("here.toml").write_text("gamma = 0.25")
    path = write_study("envs = ['my.py:A']\npresets = ['base.toml', 'here.toml', 'nature']")
    configs = [job.config for job in plan.jobs(**plan.read_file(path))]
    assert [config.gamma for config in configs] == [0.5, 0.25, 0.99]
    assert {config.env for config in configs} == {f"{path.parent.resolve()}/my.py:A"}


def test_folders_keep_the_names_that_the_first_release_gave_them(monkeypatch):
    path = write_study(
        "[vary]\nwrappers = [[{name = 'my.py:A', cost = 0.1}], [{name = 'my.py:A', cost = 1}], []]"
        "\nlearning_rate = [1]"
    )
    from_outside = [job.name for job in plan.jobs(**plan.read_file(path))]
    monkeypatch.chdir(path.parent)
    assert from_outside == [job.name for job in plan.jobs(**plan.read_file(Path(path.name)))]
    assert from_outside == [
        "CartPole-v1_wrappers=-name-my.py-A-cost-0.1-_learning_rate=1-cb5677_seed0",
        "CartPole-v1_wrappers=-name-my.py-A-cost-1-_learning_rate=1-e7fdf9_seed0",
        "CartPole-v1_wrappers=-_learning_rate=1-04d7c0_seed0",
    ]


def test_runs_that_come_to_one_name_get_folders_of_their_own():
    jobs = plan.jobs(["der"], ["Pong-v5", "ALE/Pong-v5", "ALE/Pong-v5"], [0])
    assert {job.name: job.config.env for job in jobs} == {
        "der_Pong-v5_seed0": "ALE/Pong-v5",
        "der_Pong-v5_seed0-2": "Pong-v5",
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[vary]\nwrappers = [5]", "wrappers must be a list"),
        ("[vary]\nn_step = 3", "n_step needs a list"),
        ("[vary]\nn_steps = [3]", "'n_steps' is no setting. Did you mean 'n_step'"),
        ("envs = [3]", "env must be text"),
        ("steps = 3", "'steps' is no part of a sweep"),
    ],
)
def test_a_mistake_is_named_with_its_file(text, cause):
    with pytest.raises(ConfigError, match=f"sweep.toml: {cause}"):
        plan.read_file(write_study(text))


def test_a_grid_over_the_limit_is_refused_before_any_config_is_made(monkeypatch):
    monkeypatch.setattr(plan, "for_new_run", lambda *args: pytest.fail("a config was made"))
    with pytest.raises(ConfigError, match="1000 x 57 x 100 values make 5,700,000 runs"):
        plan.jobs(envs=["atari-57"], seeds=range(1000), vary={"n_step": range(1, 101)})


def test_each_run_of_the_minatar_study_has_a_published_score_at_its_own_learning_rate():
    runs = [scores.unstarted(job.config) for job in reproduce.jobs_of("minatar", {})]
    assert {published.figure(run.protocol, run.env, run.steps)[0] for run in runs} == {8.3, 34.4}
    assert published.figure("minatar", "MinAtar/Freeway-v0", 500_000) is None
