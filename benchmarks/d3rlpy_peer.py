"""d3rlpy's DiscreteCQL with our settings. logged_data.py runs it in d3rlpy's own environment."""

import json
import sys
import time

import d3rlpy
import gymnasium as gym
import numpy as np
import torch

rows = dict(np.load(sys.argv[1]))
settings = json.loads(sys.argv[2])
torch.set_num_threads(1)
d3rlpy.seed(settings["seed"])
rows["truncated"][-1] = True  # The log ends in the middle of an episode.
dataset = d3rlpy.dataset.MDPDataset(
    rows["obs"],
    rows["action"],
    rows["reward"],
    rows["terminated"],
    rows["truncated"] & ~rows["terminated"],
)
agent = d3rlpy.algos.DiscreteCQLConfig(
    learning_rate=settings["learning_rate"],
    batch_size=settings["batch_size"],
    gamma=settings["gamma"],
    target_update_interval=settings["target_every"],
    alpha=settings["conservative"],
    optim_factory=d3rlpy.optimizers.AdamFactory(clip_grad_norm=settings["max_grad_norm"]),
    encoder_factory=d3rlpy.models.VectorEncoderFactory(
        settings["hidden"], use_layer_norm=settings["layer_norm"]
    ),
).create()
began = time.perf_counter()
agent.fit(
    dataset,
    n_steps=settings["steps"],
    n_steps_per_epoch=settings["steps"],
    show_progress=False,
    logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
)
seconds = time.perf_counter() - began
env = gym.make(settings["env"])
env.reset(seed=settings["seed"])
score = d3rlpy.metrics.evaluate_qlearning_with_environment(agent, env, n_trials=30)
print(json.dumps({"score": score, "train_seconds": seconds}))
