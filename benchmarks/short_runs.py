"""Prints a digest of the weights and metrics of a short run, for each family and pair of features.

It uses only what every release since 75032a7 offers, so that it can run under an earlier one.
"""

import hashlib
import itertools
import json
import os
import tempfile
import warnings

import gymnasium as gym
import numpy as np
import torch
from matplotlib.figure import Figure

from relive.agents import Rule
from relive.training import train
from relive.training.errors import RunError

SHORT = {"steps": 96, "num_envs": 2, "learning_starts": 24, "batch_size": 8, "update_every": 4}
SHORT |= {"hidden": [8, 8], "target_every": 16, "log_every": 32, "held_out_states": 4, "threads": 1}
SHORT |= {"validate_every": 48, "validation_episodes": 1, "eval_episodes": 1, "epsilon_steps": 50}


class Task(gym.Env):
    """Has goals, masks and a picture, so that every feature applies to it."""

    action_space = gym.spaces.Discrete(3)

    def __init__(self, has_picture=False):
        place = gym.spaces.Box(-9, 9, (1,))
        parts = {"achieved_goal": place, "desired_goal": place}
        picture = {"picture": gym.spaces.Box(0, 255, (2, 36, 36), np.uint8)}
        self.observation_space = gym.spaces.Dict(parts | (picture if has_picture else {}))

    def observe(self):
        obs = {"achieved_goal": np.float32([self.x]), "desired_goal": np.float32([2])}
        if "picture" in self.observation_space.keys():  # noqa: SIM118
            obs["picture"] = self.np_random.integers(256, size=(2, 36, 36), dtype=np.uint8)
        return obs, {"action_mask": np.int8([1, self.np_random.integers(2), 1])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.steps = 0
        return self.observe()

    def step(self, action):
        self.x, self.steps = self.x + action - 1, self.steps + 1
        obs, info = self.observe()
        return obs, float(self.x == 2), bool(self.x == 2), self.steps == 8, info

    def compute_reward(self, achieved, desired, info):
        return 1.0 * (achieved == desired).all(-1)


class Squared(Rule):
    def loss(self, online, target, batch):
        chosen = online(batch.obs).gather(1, batch.action[:, None])[:, 0]
        error = batch.reward + batch.discount * target(batch.next_obs).amax(1) - chosen
        return error**2, error


def encoder(space):
    class Encoder(torch.nn.Sequential):
        def forward(self, obs):
            return super().forward(obs["achieved_goal"])

    return Encoder(torch.nn.Linear(1, 4), torch.nn.Dropout())


# The compiled update rounds in its own way, so a feature that it has since learned runs in torch.
TORCH = {"fused": False}
PICTURE = {"env_kwargs": {"has_picture": True}, "convolutions": [[16, 8, 8]]}
FEATURES = {
    "double": {"double": True},
    "dueling": {"dueling": True, "layer_norm": True} | TORCH,
    "categorical": {"distribution": "categorical", "atoms": 5} | TORCH,
    "quantile": {"distribution": "quantile", "atoms": 3} | TORCH,
    "implicit": {"distribution": "implicit", "atoms": 3},
    "noisy": {"noisy": True},
    "munchausen": {"munchausen": 0.9} | TORCH,
    "conservative": {"conservative": 1.0} | TORCH,
    "own rule": {"rule": Squared()} | TORCH,
    "own network": {"network": encoder},
    "rmsprop": {"optimizer": "rmsprop", "target_tau": 0.5, "max_grad_norm": 0.1},
    "prioritized": {"prioritized": True, "beta_steps": 80},
    "recurrent": {"recurrent": True, "recurrent_units": 4, "sequence_length": 3, "burn_in": 1},
    "hindsight": {"hindsight": True},
    "demonstrations": {"preload": "log", "demonstration_share": 0.25},
    "annealed": {"anneal_steps": 60, "reset_every": 48},
    "augmented": PICTURE | {"augment_shift": 2, "muon": True},
    "overlap": {"overlap": True, "threads": 2},
    "stacked": {"frame_stack": 2, "compact": True},
    "normalized": {"wrappers": ["gymnasium.wrappers:NormalizeReward"]},
}
OFFLINE = {"offline": True, "preload": "log", "steps": 20, "eval_episodes": 1} | TORCH
GAME = SHORT | {"max_episode_steps": 12, "hidden": [16], "eval_envs": 1}
del GAME["epsilon_steps"]
FAMILIES = {
    "offline": (Task, "nature", OFFLINE | {"score": "last", "validation_steps": 4}),
    "cloning": (Task, "nature", OFFLINE | {"cloning": True, "validation_steps": 4}),
    "sb3-cartpole": ("CartPole-v1", "sb3-cartpole", SHORT),
    **{name: ("ALE/Breakout-v5", name, GAME) for name in ("der", "atari", "atari-100k", "drq")},
}


def digest(env, preset, settings):
    try:
        result = train(env, preset, quiet=True, **settings)
    except (RunError, ValueError):
        return "refused"
    lines = map(json.loads, (result.folder / "metrics.jsonl").read_text().splitlines())
    metrics = [{key: value for key, value in line.items() if key != "seconds"} for line in lines]
    total = hashlib.sha256(json.dumps([metrics, result.summary["eval_returns"]]).encode())
    for weight in result.agent.online.parameters():
        total.update(weight.detach().contiguous().numpy().tobytes())
    return total.hexdigest()[:12]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    Figure.savefig = lambda *_, **__: None  # It is most of a run.
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        train(Task, "sb3-cartpole", quiet=True, **SHORT).memory.save("log")
        digests = {name: digest(*run) for name, run in FAMILIES.items()}
        for one, other in itertools.combinations_with_replacement(FEATURES, 2):
            settings = SHORT | {"updates_per_burst": 2} | FEATURES[one] | FEATURES[other]
            digests[f"{one} + {other}"] = digest(Task, "sb3-cartpole", settings)
        print(json.dumps(digests))
