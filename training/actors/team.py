"""The actors of a run, as Ray actors. Ray places them, carries their data and restarts them."""

import dataclasses
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from ...agents.threads import flush_denormals, use_threads
from ...configs import Config
from ..envs.finding import registered
from ..errors import RunError, describe
from ..parts import Given
from .actor import Actor, Piece, Weights

RESTARTS = 20  # Of one actor. An env that keeps killing its process then ends the run.
SECONDS_OF_PATIENCE = 120


class Team:
    """Takes orders for pieces, and gives each actor's back in the order of their play."""

    def __init__(self, ray: Any, config: Config, given: Given) -> None:
        self._ray = ray
        _warn_if_too_few_cpus(ray, config.actors)
        try:
            objects = dataclasses.replace(given, eval_env=None, callbacks=None)
            # The id may have been registered in the user's script, which no actor runs.
            code = ray.cloudpickle.dumps((objects, registered(config.env)))
        except Exception as error:
            raise RunError(
                f"the env, network or rule cannot be sent to the actors: {describe(error)}. "
                "Give a function that makes it, or name it as file.py:callable."
            ) from None
        options = {"num_cpus": 1, "max_restarts": RESTARTS, "max_task_retries": RESTARTS}
        remote = ray.remote(**options)(RayActor)
        self._actors = [remote.remote(config, code, sys.path, i) for i in range(config.actors)]
        self._orders: list[deque[Any]] = [deque() for _ in self._actors]
        self._weights: Any = None
        self._turn = 0

    def publish(self, weights: Weights) -> None:
        """Put the weights for later orders in the object store. Each node fetches them once."""
        self._weights = self._ray.put(weights)

    def order(self, index: int, epsilon: float, step: int) -> None:
        """Ask an actor for one more piece."""
        self._orders[index].append(self._actors[index].play.remote(self._weights, epsilon, step))

    def next_piece(self, while_waiting: Callable[[], None]) -> tuple[int, Piece]:
        """The number of an actor, and its oldest piece. Actors that are ready take turns."""
        count = len(self._actors)
        turns = [(self._turn + i) % count for i in range(count)]
        oldest = [self._orders[index][0] for index in turns]
        warn_at = time.monotonic() + SECONDS_OF_PATIENCE
        while not (ready := self._ray.wait(oldest, timeout=0.5)[0]):
            while_waiting()
            if time.monotonic() > warn_at:
                warnings.warn(
                    "No actor has sent anything for two minutes. See `ray status`.", stacklevel=1
                )
        index = turns[oldest.index(ready[0])]
        self._turn = index + 1
        try:
            return index, self._ray.get(self._orders[index].popleft())
        except self._ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None) or error
            raise RunError(f"actor {index} failed: {describe(cause)}") from None

    def close(self) -> None:
        """Ray ends an actor once nothing refers to it, even if the cluster goes on."""
        self._orders.clear()
        self._actors.clear()


class RayActor:
    """An `Actor` in a process of its own, which finds the user's modules where the learner does."""

    def __init__(self, config: Config, code: bytes, paths: list[str], index: int) -> None:
        from ray import cloudpickle

        sys.path += [path for path in paths if path not in sys.path]
        use_threads(1)
        flush_denormals()
        given, spec = cloudpickle.loads(code)
        if spec:
            gym.registry.setdefault(spec.id, spec)
        self._actor = Actor(config, given, index)

    def play(self, weights: Weights, epsilon: float, step: int) -> Piece:
        """As `Actor.play`."""
        return self._actor.play(weights, epsilon, step)


def _warn_if_too_few_cpus(ray: Any, actors: int) -> None:
    """Not an error, since a cluster may grow."""
    cpus = ray.cluster_resources().get("CPU", 0)
    if cpus < actors:
        warnings.warn(
            f"The cluster has {cpus:g} CPUs, so some of the {actors} actors wait until more join.",
            stacklevel=1,
        )
