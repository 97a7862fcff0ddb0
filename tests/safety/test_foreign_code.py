"""Opening a download runs none of its code."""

import json
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import pytest
from helpers import QUICK, filled, relive

from relive.agents import DQN
from relive.training import evaluate, train
from relive.training.errors import RunError

THEIRS = """
import pathlib
import gymnasium as gym
import torch
from relive.agents import Rule
from relive.training import Callback

pathlib.Path("ran").touch()
gym.register("Theirs-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=9)

def make(): return gym.make("CartPole-v1")
def encoder(space): return torch.nn.Linear(4, 4)
class Wrap(gym.Wrapper): pass
class Watch(Callback): pass
class Zero(Rule):
    def loss(self, online, target, batch):
        return (online(batch.obs) ** 2).sum(1), batch.reward
"""
SHORT = QUICK | {"steps": 60, "quiet": True}
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def download(monkeypatch, tmp_path):
    """Trains a run as another user, and leaves its code in a state that shows any import."""

    def make(**settings):
        Path("theirs.py").write_text(THEIRS)
        with monkeypatch.context() as as_another:
            as_another.setenv("XDG_STATE_HOME", str(tmp_path / "their state"))
            train(**SHORT, **settings, out="download")
        forget()

    def forget():
        from relive.training import user_code

        user_code._import_file.cache_clear()
        sys.modules.pop("theirs", None)
        Path("ran").unlink(missing_ok=True)

    monkeypatch.setattr(sys, "path", list(sys.path))
    yield make
    forget()
    gym.registry.pop("Theirs-v0", None)


EVAL, FILE = ("eval", "download"), ("eval", "download/model.safetensors")
RESUME = ("train", "--resume", "download", "--steps", "80")
EXPORT = ("export", "download/model.safetensors", "--out", "policy.pt2")


@pytest.mark.parametrize(
    ("settings", "command"),
    [
        ({"env": "theirs.py:make"}, EVAL),
        ({"env": "theirs.py:make"}, FILE),
        ({"env": "theirs:make"}, RESUME),
        ({"env": "theirs:Theirs-v0"}, EVAL),
        ({"eval_env": "theirs.py:make"}, EVAL),
        ({"wrappers": ["theirs.py:Wrap"]}, (*EVAL, "--env", "CartPole-v1")),
        ({"network": "theirs.py:encoder"}, EXPORT),
        ({"rule": "theirs.py:Zero"}, RESUME),
        ({"callbacks": ["theirs.py:Watch"]}, RESUME),
    ],
)
def test_a_foreign_runs_code_is_listed_and_runs_only_with_trust(
    download, capsys, settings, command
):
    download(**settings)
    code, _, errors = relive(capsys, *command)
    assert code == 1 and "theirs" in errors and "--trust" in errors
    assert not Path("ran").exists()
    assert relive(capsys, *command, "--trust")[0] == 0 and Path("ran").exists()


def test_code_that_the_command_names_or_does_not_need_is_no_obstacle(download, capsys):
    download(env="theirs.py:make", callbacks=["theirs.py:Watch"])
    assert relive(capsys, *EVAL, "--env", "CartPole-v1")[0] == 0 and not Path("ran").exists()
    assert relive(capsys, *EVAL, "--env", "theirs.py:make")[0] == 0


def test_your_own_run_needs_no_flag_until_its_config_names_other_code(capsys):
    train("envs:Faulty", **SHORT, out="mine", wrappers=["gymnasium:Wrapper"])
    shutil.move("mine", "moved")
    assert relive(capsys, "eval", "moved")[0] == 0
    assert relive(capsys, "train", "--resume", "moved", "--steps", 80)[0] == 0
    config = Path("moved/config.toml")
    config.write_text(config.read_text().replace("[env_kwargs]", "[env_kwargs]\nafter = 3"))
    assert "--trust" in relive(capsys, "eval", "moved")[2]


def test_a_sweeps_runs_are_yours_although_workers_elsewhere_made_them(
    monkeypatch, capsys, tmp_path
):
    from relive.training.studies import sweep, worker

    def elsewhere(jobs, root, *_):
        with monkeypatch.context() as on_a_node:
            on_a_node.setenv("XDG_STATE_HOME", str(tmp_path / "node"))
            worker.attempt(root, jobs[0].name)
        yield jobs[0], ""

    monkeypatch.setattr(sweep, "on_ray", elsewhere)
    flags = ["--steps=60", "--eval-episodes=1", "--seeds=0", "--ray=local", "--out=s"]
    assert relive(capsys, "sweep", "--envs=envs:Faulty", *flags)[0] == 0
    assert relive(capsys, "eval", *Path("s").glob("*seed0"))[0] == 0


def test_a_foreign_run_joins_no_cluster(download):
    download()
    config = Path("download/config.toml")
    text = config.read_text().replace("actors = 0", "actors = 1")
    config.write_text(text.replace('ray_address = ""', 'ray_address = "localhost:1"'))
    with pytest.raises(RunError, match="ray_address = 'localhost:1'"):
        train(out="download", resume=True, steps=80)


@pytest.mark.parametrize("by_id", [False, True])
def test_a_dataset_without_spaces_calls_nothing(by_id):
    pytest.importorskip("minari")
    from relive.memory.datasets import save_minari

    env = gym.make("CartPole-v1")
    data = Path(save_minari(filled(env, 20), "mine/demo-v0", env).storage.data_path)
    metadata = json.loads((data / "metadata.json").read_text())
    del metadata["observation_space"]
    spec = json.loads(metadata["env_spec"]) | {"entry_point": "os:mkdir", "kwargs": {"path": "ran"}}
    (data / "metadata.json").write_text(json.dumps(metadata | {"env_spec": json.dumps(spec)}))
    with pytest.raises(RunError, match="does not record its spaces"):
        train(**SHORT, preload="mine/demo-v0" if by_id else data.parent)
    assert not Path("ran").exists()


def test_a_model_builds_no_wrapper_that_reaches_outside_the_env():
    env = gym.make("CartPole-v1")
    agent = DQN(env.observation_space, env.action_space)
    video = {"name": "gymnasium.wrappers:RecordVideo", "video_folder": "ran"}
    agent.env_setup = {"settings": {"wrappers": [video]}}
    assert len(evaluate(agent, "CartPole-v1", 1)) == 1 and not Path("ran").exists()
    agent.env_setup = {"settings": {"wrappers": ["gymnasium.wrappers:NumpyToTorch"]}}
    with pytest.raises(RunError, match="never runs code"):
        evaluate(agent, "CartPole-v1", 1)
