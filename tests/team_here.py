"""Actors in this process, behind the interface of Ray's team."""

import pickle
from collections import deque
from functools import partial

from relive.training.apex import Actor


class TeamHere:
    """Plays each piece as it is taken. `restarts` are the pieces before which an actor dies."""

    restarts = ()

    def __init__(self, config, given):
        self.make = partial(Actor, config, given)
        self.actors = [self.make(i) for i in range(config.actors)]
        self.orders = deque()
        self.taken = []
        self.most_ahead = 0

    def publish(self, weights):
        self.weights = weights

    def order(self, index, step):
        self.orders.append((index, self.weights, step))
        self.most_ahead = max(self.most_ahead, len(self.orders))

    def next_piece(self, while_waiting):
        index, *order = self.orders.popleft()
        if len(self.taken) in self.restarts:
            self.actors[index] = self.make(index)
        piece = pickle.loads(pickle.dumps(self.actors[index].play(*order)))
        self.taken.append((index, *order, piece))
        return index, piece
