"""Trains with an actor on each of two Ray nodes. It kills one actor, and then the other's node.

Its test starts it in a network namespace.
"""

import os
import signal

import gymnasium as gym
import psutil
import torch
from envs import Provable, assert_provable
from sealed_ray import NODE, new_cluster

from relive.training import Callback, train


class Disasters(Callback):
    """Each comes once every living actor has sent rows, and the run ends after the last."""

    def __init__(self):
        self.processes = set()
        self.disasters = dict(
            enumerate([self.add_a_node, self.kill_an_actor, self.replace_the_node, self.finish], 1)
        )

    def on_step(self, run):
        self.processes.add(int(run.memory.transitions(-1).obs[0, 3]))
        if disaster := self.disasters.pop(len(self.processes), None):
            disaster(run)

    def add_a_node(self, run):
        """Only now, since the learner could otherwise attach itself to this node."""
        self.node = cluster.add_node(**NODE)

    def kill_an_actor(self, run):
        [raylet] = cluster.head_node.all_processes["raylet"]
        on_head = {
            child.pid for child in psutil.Process(raylet.process.pid).children(recursive=True)
        }
        [victim] = self.processes & on_head
        os.kill(victim, signal.SIGKILL)

    def replace_the_node(self, run):
        cluster.remove_node(self.node, allow_graceful=False)
        self.add_a_node(run)

    def finish(self, run):
        run.stop()


cluster = new_cluster()
try:
    watch = Disasters()
    settings = {"actors": 2, "ray_address": cluster.address, "num_envs": 2, "piece_steps": 7}
    settings |= {"steps": 10**6, "prioritized": True, "hidden": [8], "learning_starts": 50}
    settings |= {"validate_every": 0, "score": "last", "eval_episodes": 0, "log_every": 100}
    # Only this script has the id and the network, so both must be sent to the actors.
    gym.register("Provable-v0", lambda: Provable(pause=0.01))
    settings |= {"network": lambda space: torch.nn.Flatten()}
    result = train("Provable-v0", **settings, callbacks=[watch], out="run")
finally:
    cluster.shutdown()
assert not watch.disasters
# Ray may retry two orders the other way round. That cuts two windows of each of an actor's two
# envs at two edges of pieces, and it can happen at both restarts.
assert len(assert_provable(result.memory, most_short=16)) == result.summary["steps"]
