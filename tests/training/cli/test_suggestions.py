"""A name from another library, or an id from another package, leads to the right one."""

import importlib.metadata
from pathlib import Path

import pytest
from helpers import relive

import relive as package
from relive.configs import Config, ConfigError, load
from relive.configs.schema import FIELDS
from relive.configs.synonyms import SYNONYMS
from relive.training import train


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [("lr", "learning_rate"), ("buffer_size", "capacity"), ("total_timesteps", "steps")],
)
def test_a_flag_a_file_and_python_all_name_our_setting(capsys, theirs, ours):
    code, _, error = relive(capsys, "train", f"--{theirs}".replace("_", "-"), "1")
    assert code and f"--{ours}".replace("_", "-") in error
    Path("my.toml").write_text(f"{theirs} = 1")
    for call in (lambda: load("my.toml"), lambda: train(**{theirs: 1})):
        with pytest.raises(ConfigError, match=rf"\b{ours}\b"):
            call()
    with pytest.raises(TypeError, match=rf"\b{ours}\b"):
        Config(**{theirs: 1})


def test_every_synonym_leads_to_a_setting_and_hides_none():
    for ours, theirs, note in SYNONYMS:
        assert ours in FIELDS or (note and not ours)
        assert not FIELDS.keys() & theirs.split()


def test_an_unknown_id_names_the_installed_package_that_registers_it(capsys, monkeypatch):
    record = Path("site/farm-1.0.dist-info")
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: farm\nVersion: 1.0\nRequires-Dist: gymnasium\n")
    (record / "RECORD").write_text("farm.py,,\n")
    Path("site/farm.py").write_text("import gymnasium\ngymnasium.register('Harvest-v0', 'a:B')\n")
    monkeypatch.syspath_prepend("site")
    monkeypatch.setenv("PYTHONPATH", str(Path("site").resolve()))
    assert "farm:Harvest-v0" in relive(capsys, "train", "--env", "Harvest-v0")[2]


def test_the_version(capsys):
    version = importlib.metadata.version("relive-rl")
    assert package.__version__ == version
    assert relive(capsys, "--version")[1] == f"relive {version}\n"
