"""Files that are made for sharing hold no secret and no path."""

import sys
import zipfile
from pathlib import Path

import gymnasium as gym
import pytest
from helpers import QUICK, ROOT, filled, flags, relive

from relive.agents import DQN
from relive.configs.privacy import redacted, without_folders
from relive.training import Callback, evaluate, train
from relive.training.studies import scores

MINE = """
import gymnasium as gym

def make(api_key, size=1):
    if api_key.endswith("bad"):
        raise PermissionError(f"{api_key} was refused")
    return gym.make("CartPole-v1")

class Signed(gym.Wrapper):
    def __init__(self, env, token):
        super().__init__(env)
"""
SHORT = QUICK | {"steps": 60}
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def mine():
    file = Path("alice/mine.py").resolve()
    file.parent.mkdir()
    file.write_text(MINE)
    return file


def assert_private(*files):
    assert files
    for file in files:
        content = file.read_bytes()
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                content += b"".join(map(archive.read, archive.namelist()))
        for secret in ("SECRET", "alice", Path.cwd(), ROOT, sys.prefix):
            assert str(secret).encode() not in content, (file, secret)


def test_reports_tables_and_models_of_a_sweep(mine, capsys, workers_in_this_process):
    keys = "env_kwargs=[{api_key='SECRET1'},{api_key='SECRET2'},{api_key='SECRETbad'}]"
    wrappers = f"--wrappers=[{{name='{mine}:Signed',token='SECRET3'}}]"
    arguments = f"--envs={mine}:make", "--seeds=0", "--vary", keys, wrappers, *flags(SHORT)
    relive(capsys, "sweep", *arguments, "--out=s")
    assert relive(capsys, "report", "s")[0] == 0
    rows = scores.collect(Path("s"))
    scores.write_table(rows, Path("scores.csv"))
    assert len({row.protocol for row in rows}) == 3 and "was refused" in str(rows)
    models = list(Path("s").glob("*/model.safetensors"))
    assert_private(*Path("s").glob("report*"), Path("s/runs.csv"), Path("scores.csv"), *models)

    wrapped = type("Signed", (gym.Wrapper,), {})(gym.make("CartPole-v1"))
    assert len(evaluate(DQN.load(models[0]), wrapped, 1)) == 1


def test_the_report_of_an_earlier_table_and_of_a_callbacks_arguments():
    class Tracker(Callback):
        def __init__(self, token):
            pass

    row = scores.of_run(train(**SHORT, callbacks=[Tracker("SECRET")]).folder)[0]
    earlier = row._replace(protocol='general env_kwargs={"k": "SECRET"}', env="/home/alice/e.py:E")
    scores.write_table([row], Path("new.csv"))
    scores.write_table([earlier], Path("old.csv"))
    from relive.training.cli import main

    assert main(["report", "old.csv"]) == 0
    assert_private(Path("new.csv"), *Path().glob("report*"))


@pytest.mark.parametrize("suffix", ["pt2", "onnx"])
def test_an_export(mine, suffix):
    wrapper = {"name": f"{mine}:Signed", "token": "SECRET"}
    train(**SHORT, wrappers=[wrapper]).agent.export(f"policy.{suffix}")
    assert_private(Path(f"policy.{suffix}"))


def test_a_dataset(monkeypatch):
    pytest.importorskip("minari")
    from relive.memory.datasets import save_minari

    spec = gym.envs.registration.EnvSpec("Mine-v0", "envs:Faulty", kwargs={"fault": "SECRET"})
    env = gym.make(spec)
    with pytest.warns(UserWarning, match="may be private"):
        dataset = save_minari(filled(env, 5), "mine/demo-v0", env)
    assert_private(Path(dataset.storage.data_path, "metadata.json"))


def test_what_differs_stays_apart_and_is_redacted_only_once():
    names = [redacted("env", f"{top}/env.py:make") for top in ("/a", "/b", "C:\\c")]
    assert len(set(names)) == 3 and all(name.startswith("env.py:make#") for name in names)
    arguments = redacted("env_kwargs", {"size": 3, "keys": ["a", {"b": "c"}]})
    assert arguments["size"] == 3 and redacted("env_kwargs", arguments) == arguments
    assert redacted("env", "ALE/Pong-v5") == "ALE/Pong-v5"
    message = "ALE/Pong-v5 broke (/home/a b/x.py, line 3) at C:\\Users\\me\\y.py"
    assert without_folders(message) == "ALE/Pong-v5 broke (x.py, line 3) at y.py"
