import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.vector import VectorEnv

from relive.memory import ReplayMemory
from relive.training import train
from relive.training.cli import main
from relive.wrappers import capture

TESTS = Path(__file__).parent
ROOT, FIXTURES = TESTS.parent, TESTS / "fixtures"
PACKAGES = ("agents", "configs", "memory", "training", "wrappers")
TRAIN = [sys.executable, str(ROOT / "train.py")]
# A run of a fraction of a second.
QUICK = {
    "steps": 400, "num_envs": 2, "learning_starts": 50, "batch_size": 8, "hidden": [16],
    "log_every": 100, "validate_every": 200, "validation_episodes": 2, "eval_episodes": 2,
    "held_out_states": 8, "eval_max_steps": 40, "target_every": 50, "epsilon_steps": 200,
    "learning_rate_steps": 0, "n_step": 2, "gamma": 0.99, "updates_per_burst": 1,
}  # fmt: skip
EVERYTHING = {
    "double": True, "dueling": True, "noisy": True, "layer_norm": True, "prioritized": True,
    "distribution": "categorical", "beta_steps": 400, "target_tau": 0.5, "frame_stack": 3,
}  # fmt: skip


def flags(settings):
    def flag(key, value):
        name = key.replace("_", "-")
        return (
            [f"--{'' if value else 'no-'}{name}"]
            if isinstance(value, bool)
            else [f"--{name}={value}"]
        )

    return [part for key, value in settings.items() for part in flag(key, value)]


def play(env, steps, by_hand=True):
    """Take action 0, and reset whatever ends if `by_hand`."""
    is_vector = isinstance(env, VectorEnv)
    for _ in range(steps):
        _, _, terminated, truncated, _ = env.step(np.zeros(env.num_envs, int) if is_vector else 0)
        if by_hand and np.any(terminated | truncated):
            env.reset(options={"reset_mask": terminated | truncated} if is_vector else None)


def filled(env, steps, by_hand=True, frame_stack=None, padding="reset", capacity=100, **options):
    memory = ReplayMemory(capacity, **{"gamma": 0.5, "seed": 0} | options)
    env = capture(env, memory, frame_stack=frame_stack, padding=padding)
    env.reset(seed=0)
    play(env, steps, by_hand)
    env.close()
    return memory


def rows(memory):
    batch = memory.transitions()
    columns = batch.obs, batch.reward, batch.next_obs, batch.discount
    return list(zip(*(column.tolist() for column in columns), strict=True))


def in_legs(env, settings, ends):
    """Each leg but the first resumes the one before."""
    for end in ends:
        result = train(env, **settings | {"steps": end}, out="legs", resume=True)
    return result


def with_dropout(space):
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout())


def relive(capsys, *arguments):
    """The exit code, output and errors of a command."""
    try:
        code = main([str(argument) for argument in arguments])
    except SystemExit as exit:
        code = exit.code
    return code, *capsys.readouterr()


def weights(agent):
    return torch.nn.utils.parameters_to_vector(p.contiguous() for p in agent.online.parameters())


def metrics(folder):
    """Without their clock times."""
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if key != "seconds"} for line in lines]


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def assert_same_run(one, other):
    assert metrics(one) == metrics(other)
    assert (
        Path(one, "model.safetensors").read_bytes() == Path(other, "model.safetensors").read_bytes()
    )
    assert summary(one)["eval_returns"] == summary(other)["eval_returns"]


def needs_sealed_ray(test):
    """Ray is started only in a network namespace, where it can reach nothing."""
    can_seal = (
        shutil.which("unshare")
        and not subprocess.run(["unshare", "-rn", "true"], capture_output=True).returncode
    )
    is_possible = can_seal and importlib.util.find_spec("ray")
    skip = pytest.mark.skipif(not is_possible, reason="needs Ray and network namespaces")
    return pytest.mark.cluster(skip(test))
