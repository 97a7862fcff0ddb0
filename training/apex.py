"""Ape-X (Horgan et al. 2018): many actors on Ray play, and one learner learns from all of them.

    actor 0:  play a piece | play the next |                | play
    actor 1:  play a piece | play the next |          | play
    learner:               | store and learn, step by step  ...

The learner makes the same updates at the same steps as `Loop`. An actor is asked for a new piece
only as one of its own is taken, so none can run more than two pieces ahead.
"""

import dataclasses
import io
import os
import statistics
import sys
import time
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch

from ..agents.copying import own_copies
from ..agents.devices import flush_denormals, use_threads
from ..configs import Config
from ..memory import Batch, ReplayMemory
from . import pieces, schedules, system
from .envs.adapter import can_send
from .envs.factory import make_captured
from .envs.finding import registered
from .envs.player import Episode, Player, first_seeds
from .errors import RunError, describe
from .loop import Loop
from .pieces import UserObjects
from .schedules import ACTORS, generator

PIECES_AHEAD = 2  # One is on its way while the actor plays the other.
UPDATES_BETWEEN_WEIGHTS = 20


class Weights(NamedTuple):
    """The online network, as arrays that Ray's object store can share."""

    updates: int
    arrays: dict[str, np.ndarray]


class Piece(NamedTuple):
    """`piece_steps` steps of all the envs of one actor."""

    rows: bytes  # A saved compact memory, so each frame is sent once, and packed.
    errors: np.ndarray | None  # The first priority of each row.
    episodes: list[list[Episode]]  # Those that ended at each step.
    life: str  # A restarted actor has another, as its envs start afresh.
    number: int  # Counted within that life.


class Actor:
    """It starts with its first order, so that after a restart it does not replay old episodes."""

    def __init__(self, config: Config, objects: pieces.UserObjects, index: int) -> None:
        self._config = dataclasses.replace(config, threads=1, device="cpu")
        self._objects = objects
        self._index = index
        self._life = uuid.uuid4().hex
        self._pieces = 0
        self._updates = -1

    def _start(self, step: int) -> None:
        config = self._config
        rng = generator(config, ACTORS, self._index, step)
        rows = config.num_envs * config.piece_steps
        self._memory = ReplayMemory(rows, n_step=config.n_step, gamma=config.gamma, compact=True)
        env = make_captured(
            pieces.training_factory(config, self._objects),
            self._memory,
            first_seeds(rng, config.num_envs),
            lambda copies: copies.set_attr("info_layout", self._objects.info_layout),
        )
        self._agent = pieces.new_agent(config, self._objects, env)
        self._player = Player(env, rng, config.mask_key)
        self._player.start()
        self._explorer = pieces.new_explorer(config, self._objects, self._index)
        self._explorer.reset(np.ones(config.num_envs, bool))

    def play(self, weights: Weights, step: int) -> Piece:
        """Play one piece. `step` is the learner's, as it gave the order."""
        if not self._pieces:
            self._start(step)
        self._load(weights)
        self._memory.clear()
        player = self._player
        episodes = []
        for _ in range(self._config.piece_steps):
            ended = player.play(self._agent, self._explorer, step, player.rng)
            episodes.append(list(map(self._for_the_learner, ended)))
        rows = io.BytesIO()
        self._memory.save(rows)
        self._pieces += 1
        return Piece(rows.getvalue(), self._first_errors(), episodes, self._life, self._pieces)

    def _load(self, weights: Weights) -> None:
        if weights.updates != self._updates:
            tensors = {name: torch.tensor(array) for name, array in weights.arrays.items()}
            self._agent.online.load_state_dict(tensors)
            self._agent.target.load_state_dict(tensors)
            self._updates = weights.updates

    def _first_errors(self) -> Any:
        """Return the first priority of each row, if it is known.

        A sequence's priority needs the pieces around it, so those rows start at the largest.
        """
        if self._config.recurrent or not self._config.prioritized:
            return None
        return self._agent.losses_on(self._memory.transitions())[1].numpy()

    def _for_the_learner(self, episode: Episode) -> Episode:
        info = {key: value for key, value in episode.info.items() if can_send(value)}
        return episode._replace(info=info, env=self._index * self._config.num_envs + episode.env)


RESTARTS = 20  # Of one actor. An env that keeps killing its process then ends the run.
SECONDS_OF_PATIENCE = 120


class Team:
    """Takes orders for pieces, and gives each actor's back in the order of their play."""

    def __init__(self, ray: Any, config: Config, objects: UserObjects) -> None:
        self._ray = ray
        _warn_if_too_few_cpus(ray, config.actors)
        try:
            objects = dataclasses.replace(
                objects, eval_env=None, test_env=None, baselines=None, callbacks=None
            )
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

    def order(self, index: int, step: int) -> None:
        """Ask an actor for one more piece."""
        self._orders[index].append(self._actors[index].play.remote(self._weights, step))

    def next_piece(self, while_waiting: Callable[[], None]) -> tuple[int, Piece]:
        """Return the number of an actor, and its oldest piece. Actors that are ready take turns."""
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
        """Let go of the actors.

        Ray ends an actor once nothing refers to it, even if the cluster goes on.
        """
        self._orders.clear()
        self._actors.clear()


class RayActor:
    """An `Actor` in a process of its own, which finds the user's modules where the learner does."""

    def __init__(self, config: Config, code: bytes, paths: list[str], index: int) -> None:
        from ray import cloudpickle

        sys.path += [path for path in paths if path not in sys.path]
        use_threads(1)
        flush_denormals()
        objects, spec = cloudpickle.loads(code)
        if spec:
            gym.registry.setdefault(spec.id, spec)
        self._actor = Actor(config, objects, index)

    def play(self, weights: Weights, step: int) -> Piece:
        """Pass the order on to the `Actor`."""
        return self._actor.play(weights, step)


def _warn_if_too_few_cpus(ray: Any, actors: int) -> None:
    """Not an error, since a cluster may grow."""
    cpus = ray.cluster_resources().get("CPU", 0)
    if cpus < actors:
        warnings.warn(
            f"The cluster has {cpus:g} CPUs, so some of the {actors} actors wait until more join.",
            stacklevel=1,
        )


class ApeX(Loop):
    """Each of its steps stores one step of one actor's envs."""

    def __init__(self, *pieces: Any, objects: UserObjects, stops: system.StopRequests) -> None:
        super().__init__(*pieces)
        self._stops = stops
        if self.player.statistics:
            raise RunError(
                "each actor would normalise by statistics of its own. With actors, scale the env "
                "by fixed numbers, and not by NormalizeObservation or NormalizeReward."
            )
        # An actor has no GPU, so it is sent copies that lie on the CPU.
        encoder: Any = self.agent.online.encoder
        network, rule = own_copies(
            None if objects.network is None else encoder.module, objects.rule and self.agent.rule
        )
        self._objects = dataclasses.replace(objects, network=network, rule=rule)
        self._steps: Iterator[list[Episode]] = iter(())
        self._last_pieces: dict[int, tuple[str, int]] = {}
        self._published = -UPDATES_BETWEEN_WEIGHTS

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keep the actors playing for as long as the context lasts."""
        config = self.config
        if self.counters.step:
            warnings.warn(
                "A run with actors goes on from its checkpoint, but not bit for bit: its actors "
                "start new episodes, and timing decides the order of their pieces.",
                stacklevel=1,
            )
        with ExitStack() as stack:
            if self.counters.step < config.steps:
                self._team = self._new_team(stack)
                for index in list(range(config.actors)) * PIECES_AHEAD:
                    self._order(index)
            yield

    def _new_team(self, stack: ExitStack) -> Team:
        config = self.config
        address = config.ray_address or os.environ.get("RAY_ADDRESS") or system.LOCAL
        ray = stack.enter_context(system.ray_connection(address, local_cpus=config.actors))
        return stack.enter_context(closing(Team(ray, config, self._objects)))

    def take_step(self) -> list[Episode]:
        """Store the next step of the piece in hand, and do what falls due."""
        before = self.counters.step
        episodes = next(self._steps, None)
        if episodes is None:
            self._steps = self._stored(*self._next_piece())
            episodes = next(self._steps)
        self.counters.step += self.config.num_envs
        self.update_target(self.counters.step)
        self.learn(schedules.updates_due(self.config, before, self.counters.step))
        return episodes

    def epsilon(self, step: int) -> float | None:
        """Return the mean over the actors."""
        config = self.config
        if config.explorer:
            return None
        return statistics.fmean(
            schedules.actor_epsilon(config, i, step) for i in range(config.actors)
        )

    def _next_piece(self) -> tuple[int, Piece]:
        self.has_failed_cleanly = True  # Whatever befalls an actor, the learner is fit to save.
        index, piece = self._team.next_piece(self._stops.check)
        self.has_failed_cleanly = False
        self._order(index)
        return index, piece

    def _order(self, index: int) -> None:
        if self.counters.updates >= self._published + UPDATES_BETWEEN_WEIGHTS:
            tensors = self.agent.online.state_dict()
            arrays = {name: tensor.numpy(force=True).copy() for name, tensor in tensors.items()}
            self._team.publish(Weights(self.counters.updates, arrays))
            self._published = self.counters.updates
        self._team.order(index, self.counters.step)

    def _stored(self, index: int, piece: Piece) -> Iterator[list[Episode]]:
        """Adds one step of the piece to the memory for each item that it yields."""
        count = self.config.num_envs
        streams = [(index, env) for env in range(count)]
        if self._last_pieces.get(index) != (piece.life, piece.number - 1):
            # No window may jump over a restart, or over a piece that Ray has retried out of turn.
            self.memory.end_episodes(streams)
        self._last_pieces[index] = piece.life, piece.number
        sent = ReplayMemory.load(io.BytesIO(piece.rows))
        steps = sent.transitions(n_step=1)
        for number, episodes in enumerate(piece.episodes):
            rows = slice(number * count, (number + 1) * count)
            self._add(steps[rows], streams, None if piece.errors is None else piece.errors[rows])
            yield episodes

    def _add(self, step: Batch, streams: list[tuple[int, int]], errors: object) -> None:
        self.memory.add_batch(
            step.obs, step.action, step.reward, step.next_obs, step.terminated, step.truncated,
            rows="parallel", stream=streams, extras=step.extras, next_extras=step.next_extras,
            priority=errors,
        )  # fmt: skip
