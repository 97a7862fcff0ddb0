"""The plainest possible replay memory: a list of what the agent saw. The real one must equal it."""

import copy
from dataclasses import dataclass

import numpy as np

from relive.memory import Batch, ReplayMemory, Sequences


@dataclass
class Row:
    obs: object
    action: object
    reward: float
    next_obs: object
    terminated: bool
    truncated: bool
    extras: dict
    next_extras: dict
    following: "Row | None" = None
    held: bool = True
    priority: float = 1.0


class Naive:
    def __init__(self, capacity, n_step, gamma):
        self.capacity, self.n_step, self.gamma = capacity, n_step, gamma
        self.rows, self.last, self.largest = [], {}, 1.0

    def add(self, stream, *step, extras=None, next_extras=None):
        row = Row(*copy.deepcopy((*step, extras or {}, next_extras or {})), priority=self.largest)
        before = self.last.get(stream)
        if before and not (before.terminated or before.truncated):
            before.following = row if as_bytes(before.next_obs) == as_bytes(row.obs) else None
        self.last[stream] = row
        self.rows.append(row)
        if len(self.rows) > self.capacity:
            self.rows.pop(0).held = False

    def cut(self, stream):
        self.last.pop(stream, None)

    def forget_last(self, n):
        for _ in range(n):
            self.rows.pop().held = False

    def window(self, row, n):
        rows = [row]
        while len(rows) < n and rows[-1].following and rows[-1].following.held:
            rows.append(rows[-1].following)
        return rows

    def expected(self, row, n):
        rows = self.window(row, n)
        last = rows[-1]
        return {
            "obs": row.obs,
            "action": row.action,
            "reward": np.float32(sum(r.reward * self.gamma**i for i, r in enumerate(rows))),
            "next_obs": last.next_obs,
            "discount": np.float32(0 if last.terminated else self.gamma ** len(rows)),
            "terminated": last.terminated,
            "truncated": last.truncated,
            "extras": row.extras,
            "next_extras": last.next_extras,
        }


def as_bytes(nest):
    if isinstance(nest, dict):
        return {key: as_bytes(part) for key, part in nest.items()}
    if isinstance(nest, tuple):
        return tuple(map(as_bytes, nest))
    array = np.asarray(nest)
    return None if nest is None else (array.dtype.name, array.shape, array.tobytes())


def at(nest, index):
    if isinstance(nest, dict):
        return {key: at(part, index) for key, part in nest.items()}
    if isinstance(nest, tuple):
        return tuple(at(part, index) for part in nest)
    return None if nest is None else nest[index]


def stacked(frames):
    if isinstance(frames[0], dict):
        return {key: stacked([frame[key] for frame in frames]) for key in frames[0]}
    if isinstance(frames[0], tuple):
        return tuple(map(stacked, zip(*frames, strict=True)))
    return None if frames[0] is None else np.stack(frames)


def assert_row(batch, index, expected):
    for name, value in expected.items():
        assert as_bytes(at(getattr(batch, name), index)) == as_bytes(value), name


def assert_same(memory, naive):
    """Every way of reading the memory gives the naive rows, byte for byte."""
    assert len(memory) == len(naive.rows)
    if not naive.rows:
        return
    everything = memory.transitions()
    by_key = dict(zip(everything.key.tolist(), naive.rows, strict=True))
    distinct = memory.sample(len(memory), replace=False)
    assert sorted(distinct.key) == sorted(by_key)
    for batch in (
        everything,
        memory.sample(3),
        distinct,
        Batch.join([distinct[::-2], everything[[0]]]),
    ):
        for i, key in enumerate(batch.key.tolist()):
            assert_row(batch, i, naive.expected(by_key[key], naive.n_step))
    sequences = memory.sample_sequences(2, 4)
    for i in range(2):
        rows = naive.window(by_key[sequences.key[i, 0]], 4)
        assert sequences.mask[i].tolist() == [t < len(rows) for t in range(4)]
        for t, row in enumerate(rows):
            assert_row(sequences, (i, t), naive.expected(row, 1))
    assert_sequences_with_history(memory, naive, by_key)
    shares = np.array([row.priority if memory.prioritized else 1 for row in naive.rows])
    np.testing.assert_allclose(memory.probabilities(), shares / shares.sum(), rtol=1e-9)


def assert_sequences_with_history(memory, naive, by_key):
    """Up to two steps of burn-in, three that are learned, and those that their windows reach."""
    batch = Sequences(memory, length=3, burn_in=2).sample(2)
    before = {id(row.following): row for row in naive.rows if row.following}
    for i, keys in enumerate(batch.key.tolist()):
        rows = [by_key[next(key for key in keys if key >= 0)]]
        learned = naive.window(rows[0], 3)
        burn_in = (batch.key[i] >= 0).argmax()
        for _ in range(burn_in):
            rows.insert(0, before[id(rows[0])])
        assert burn_in == 2 or id(rows[0]) not in before
        rows = naive.window(rows[0], burn_in + 3 + naive.n_step - 1)
        assert batch.mask[i].tolist() == [t < len(rows) for t in range(len(keys))]
        assert [id(by_key[key]) for key in keys if key >= 0] == list(map(id, learned))
        assert ((batch.weight[i] > 0) == (batch.key[i] >= 0)).all()
        for t, row in enumerate(rows):
            expected = naive.expected(row, naive.n_step)
            window = len(naive.window(row, naive.n_step)) if keys[t] >= 0 else 0
            expected["next_extras"] = expected["next_extras"] | {"window_steps": window}
            assert_row(batch, (i, t), expected)


def contents(memory):
    rows, drawn = memory.transitions(), memory.sample(8).key
    columns = [getattr(rows, name) for name in rows.__slots__]
    return as_bytes((*columns, drawn, memory.probabilities().round(9), memory.held_out_states(2)))


def contents_of_file(path):
    return contents(ReplayMemory.load(path))
