"""The learner's loop, which takes its steps from the actors' pieces.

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
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import Any

from ...agents.copying import own_copies
from ...memory import Batch, ReplayMemory, inside
from .. import on_ray, schedules
from ..envs.player import Episode
from ..errors import RunError
from ..loop import Loop
from ..parts import Given
from ..run import Run
from .actor import Piece, Weights
from .team import Team

PIECES_AHEAD = 2  # One is on its way while the actor plays the other.
UPDATES_BETWEEN_WEIGHTS = 20


class ApeX(Loop):
    """Each of its steps stores one step of one actor's envs."""

    def __init__(self, run: Run, given: Given) -> None:
        super().__init__(run)
        if run.player.statistics:
            raise RunError(
                "each actor would normalise by statistics of its own. With actors, scale the env "
                "by fixed numbers, and not by NormalizeObservation or NormalizeReward."
            )
        # An actor has no GPU, so it is sent copies that lie on the CPU.
        encoder: Any = run.agent.online.encoder
        network, rule = own_copies(
            None if given.network is None else encoder.module, given.rule and run.agent.rule
        )
        self._given = dataclasses.replace(given, network=network, rule=rule)
        self._steps: Iterator[list[Episode]] = iter(())
        self._last_pieces: dict[int, tuple[str, int]] = {}
        self._published = -UPDATES_BETWEEN_WEIGHTS

    def train(self) -> None:
        """Start the actors, take all the steps, and end the actors."""
        run = self.run
        if run.step:
            warnings.warn(
                "A run with actors goes on from its checkpoint, but not bit for bit: its actors "
                "start new episodes, and timing decides the order of their pieces.",
                stacklevel=1,
            )
        with ExitStack() as stack:
            if not run.is_over:
                self._team = self._new_team(stack)
                for index in list(range(run.config.actors)) * PIECES_AHEAD:
                    self._order(index)
            super().train()

    def _new_team(self, stack: ExitStack) -> Team:
        config = self.run.config
        address = config.ray_address or os.environ.get("RAY_ADDRESS") or on_ray.LOCAL
        ray = stack.enter_context(on_ray.connected(address, local_cpus=config.actors))
        return stack.enter_context(closing(Team(ray, config, self._given)))

    def take_step(self) -> list[Episode]:
        """Store the next step of the piece in hand, and do what falls due."""
        run = self.run
        before = run.step
        episodes = next(self._steps, None)
        if episodes is None:
            self._steps = self._stored(*self._next_piece())
            episodes = next(self._steps)
        run.counters.step += run.config.num_envs
        self.update_target(run.step)
        self.learn(schedules.updates_due(run.config, before, run.step))
        return episodes

    def epsilon(self, step: int) -> float:
        """The mean over the actors."""
        config = self.run.config
        return statistics.fmean(
            schedules.actor_epsilon(config, i, step) for i in range(config.actors)
        )

    def _next_piece(self) -> tuple[int, Piece]:
        self.has_failed_cleanly = True  # Whatever befalls an actor, the learner is fit to save.
        index, piece = self._team.next_piece(self.run.check_for_stop)
        self.has_failed_cleanly = False
        self._order(index)
        return index, piece

    def _order(self, index: int) -> None:
        run = self.run
        if run.counters.updates >= self._published + UPDATES_BETWEEN_WEIGHTS:
            tensors = run.agent.online.state_dict()
            arrays = {name: tensor.numpy(force=True).copy() for name, tensor in tensors.items()}
            self._team.publish(Weights(run.counters.updates, arrays))
            self._published = run.counters.updates
        self._team.order(index, schedules.actor_epsilon(run.config, index, run.step), run.step)

    def _stored(self, index: int, piece: Piece) -> Iterator[list[Episode]]:
        """Adds one step of the piece to the memory for each item that it yields."""
        count = self.run.config.num_envs
        streams = [(index, env) for env in range(count)]
        if self._last_pieces.get(index) != (piece.life, piece.number - 1):
            # No window may jump over a restart, or over a piece that Ray has retried out of turn.
            inside.end_episodes(self.run.memory, streams)
        self._last_pieces[index] = piece.life, piece.number
        sent = ReplayMemory.load(io.BytesIO(piece.rows))
        steps = sent.transitions(n_step=1)
        for number, episodes in enumerate(piece.episodes):
            rows = slice(number * count, (number + 1) * count)
            self._add(steps[rows], streams, None if piece.errors is None else piece.errors[rows])
            yield episodes

    def _add(self, step: Batch, streams: list[tuple[int, int]], errors: object) -> None:
        self.run.memory.add_batch(
            step.obs, step.action, step.reward, step.next_obs, step.terminated, step.truncated,
            rows="parallel", stream=streams, extras=step.extras, next_extras=step.next_extras,
            priority=errors,
        )  # fmt: skip
