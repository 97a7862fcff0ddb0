"""The one promise, under random combinations of every feature."""

import copy
import io
import tempfile

import gymnasium as gym
import numpy as np
import pytest
from envs import Drift
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from naive import Naive, as_bytes, assert_same, at, stacked

from relive.memory import Prioritized, ReplayMemory, compact, directory, segments
from relive.wrappers import capture

LEAVES = st.sampled_from([
    spaces.Box(-1, 1, ()), spaces.Box(-1, 1, (3,), np.float64), spaces.Box(-1, 1, (1, 4)),
    spaces.Box(0, 255, (5, 5, 3), np.uint8), spaces.Box(0, 255, (40, 30), np.uint8),
    spaces.Box(0, 2**40, (2, 9), np.int64), spaces.Box(0, 1, (70,), bool),
    spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 5]), spaces.MultiBinary(3),
])  # fmt: skip
SPACES = st.recursive(
    LEAVES,
    lambda part: st.builds(spaces.Dict, b=part, a=part) | st.tuples(part, part).map(spaces.Tuple),
    max_leaves=3,
)
MEMORIES = st.fixed_dictionaries({
    "capacity": st.sampled_from([1, 2, 3, 5, 8, 40]),
    "n_step": st.integers(1, 4),
    "prioritized": st.sampled_from([False, Prioritized(alpha=1, eps=0.5)]),
    "compress": st.booleans(),
    "kind": st.sampled_from(["plain", "plain", "compact", "directory"]),
})  # fmt: skip
seeded = settings(
    max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    """Even these short runs then pack rows, train dictionaries and delete files."""
    monkeypatch.setattr(compact, "SEGMENT_ROWS", 7)
    monkeypatch.setattr(segments, "SMALLEST_DICTIONARY", 300)
    monkeypatch.setattr(segments, "FEWEST_SAMPLES", 6)
    monkeypatch.setattr(segments, "MOST_IN_A_GROUP", 2)
    monkeypatch.setattr(directory, "SMALLEST_FILE", 100)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


def pair(options, **more):
    options = dict(options)
    kind = options.pop("kind")
    directory = tempfile.mkdtemp(dir=".") if kind == "directory" else None
    more |= {"compact": kind == "compact", "directory": directory}
    memory = ReplayMemory(**options, gamma=0.5, seed=0, **more)
    return memory, Naive(options["capacity"], options["n_step"], 0.5)


def meddle(memory, naive, rng, late):
    """Now and then: forget, clear, or update priorities, some of them of rows long gone."""
    chance = rng.random()
    if chance < 0.06:
        n = int(rng.integers(min(len(memory), 4) + 1))
        memory.forget_last(n)
        naive.forget_last(n)
    elif chance < 0.07:
        memory.clear()
        naive.forget_last(len(naive.rows))
        naive.largest = 1.0
    elif chance < 0.3 and len(memory):
        i = int(rng.integers(len(memory)))
        late.append((memory.transitions(i, i + 1).key, naive.rows[i]))
        key, row = late[rng.integers(len(late))]
        error = float(rng.integers(-5, 6))
        memory.update_priorities(key, error)
        if row.held:
            row.priority = abs(error) + 0.5
            naive.largest = max(naive.largest, row.priority)


def priorities_for(count, naive, rng):
    """Now and then, errors for the newest rows. A `count` of None is one row."""
    if rng.random() < 0.6:
        return None
    errors = rng.integers(-7, 8, count)
    for row, error in zip(naive.rows[::-1], np.ravel(errors)[::-1], strict=False):
        row.priority = abs(error) + 0.5
        naive.largest = max(naive.largest, row.priority)
    return errors


def reloaded(memory):
    if memory.directory and len(memory) % 4:  # Otherwise it moves to the RAM, by a whole file.
        memory.close()
        return ReplayMemory.load(memory.directory)
    file = io.BytesIO()
    memory.save(file)
    return ReplayMemory.load(io.BytesIO(file.getvalue()))


def zeros(frame):
    if isinstance(frame, dict):
        return {key: zeros(part) for key, part in frame.items()}
    return tuple(map(zeros, frame)) if isinstance(frame, tuple) else np.zeros_like(frame)


class Reference(gym.Wrapper):
    """Sits below everything, sees only real steps, and stacks them in the plainest way."""

    def __init__(self, env, naive, depth, padding):
        super().__init__(env)
        self.naive, self.depth, self.padding = naive, depth, padding
        self.knew = None

    def view(self):
        return stacked(self.frames[-self.depth :]) if self.depth else self.frames[-1]

    def reset(self, **kwargs):
        obs, self.info = self.env.reset(**kwargs)
        self.frames = [obs if self.padding == "reset" else zeros(obs)] * 4 + [obs]
        self.naive.cut(self)
        return obs, self.info

    def step(self, action):
        before, state = self.view(), self.info["state"]
        obs, reward, terminated, truncated, self.info = self.env.step(action)
        self.frames.append(obs)
        self.naive.add(
            self, before, np.int64(action), reward, self.view(), terminated, truncated,
            extras={"note": self.info["note"], "state": state, "knew": self.knew},
            next_extras={"state": self.info["state"]},
        )  # fmt: skip
        return obs, reward, terminated, truncated, self.info


class Driver:
    """A user's loop over one captured env, single if `count` is 0."""

    def __init__(self, memory, naive, space, longest, count, mode, depth, padding, stacks_itself):
        self.references = []

        def make():
            is_spare = len(self.references) >= max(count, 1)  # `capture` may make one to try.
            target = Naive(1, 1, 1) if is_spare else naive
            env = Reference(Drift(copy.deepcopy(space), longest), target, depth, padding)
            self.references.append(env)
            if depth and stacks_itself:
                return gym.wrappers.FrameStackObservation(
                    env,
                    depth,
                    padding_type="reset"
                    if padding == "reset"
                    else at(zeros(stacked([space.sample()])), 0),
                )
            return env

        self.count, self.by_hand = count, mode == AutoresetMode.DISABLED
        if count:
            env = SyncVectorEnv([make] * count, autoreset_mode=mode, copy=False)
        else:
            env = make() if self.by_hand else gym.wrappers.Autoreset(make())
        depth_here = None if stacks_itself else depth
        self.env = capture(
            env,
            memory,
            frame_stack=depth_here,
            padding=padding,
            info_keys=["note"],
            state_keys=["state"],
        )

    def move(self, rng):
        actions = rng.integers(3, size=self.count or None)
        knew = {"hidden": rng.random((self.count, 2) if self.count else 2)}
        for i, reference in enumerate(self.references[: self.count or 1]):
            reference.knew = at(knew, i) if self.count else knew
        obs, _, terminated, truncated, _ = self.env.step(actions, extras={"knew": knew})
        wanted = (rng.random(self.count or None) < 0.07) | (self.by_hand & (terminated | truncated))
        if np.any(wanted):
            obs, _ = self.env.reset(options={"reset_mask": wanted} if self.count else None)
        for i, reference in enumerate(self.references[: self.count or 1]):
            assert as_bytes(at(obs, i) if self.count else obs) == as_bytes(reference.view())


@seeded
@given(
    MEMORIES, SPACES, st.sampled_from([1, 3, 30]), st.sampled_from([None, 1, 2, 4]),
    st.sampled_from(["reset", "zero"]), st.integers(0, 2**20),
    st.lists(
        st.tuples(st.integers(0, 3), st.sampled_from(AutoresetMode), st.booleans()),
        min_size=1, max_size=2,
    ),
)  # fmt: skip
def test_captured_steps(options, space, longest, depth, padding, seed, envs):
    (memory, naive), rng, late = pair(options), np.random.default_rng(seed), []
    drivers = [
        Driver(memory, naive, space, longest, n, mode, depth, padding, own) for n, mode, own in envs
    ]
    for i, driver in enumerate(drivers):
        driver.env.reset(seed=seed + 10 * i)
    for step in range(40):
        drivers[-(rng.random() < 0.2)].move(rng)  # The second env pauses while the ring turns.
        meddle(memory, naive, rng, late)
        if step % 8 == 7:
            assert_same(memory, naive)
    assert_same(reloaded(memory), naive)


class Hand:
    """Steps of one env, for adding by hand, with the stacks that the memory should make."""

    def __init__(self, space, depth, padding, seed):
        self.env, self.depth, self.padding = Drift(copy.deepcopy(space), 25), depth, padding
        self.obs, self.frames, self.row = self.env.reset(seed=seed)[0], None, None

    def step(self, naive, action):
        frame, (next_frame, reward, *flags, info) = self.obs, self.env.step(0)
        self.frames = self.frames or [frame if self.padding == "reset" else zeros(frame)] * 4 + [
            frame
        ]
        self.frames.append(next_frame)
        views = (frame, next_frame)
        if self.depth:
            views = stacked(self.frames[-self.depth - 1 : -1]), stacked(self.frames[-self.depth :])
        naive.add(self, views[0], action, reward, views[1], *flags, extras={"state": info["state"]})
        self.obs, self.row = next_frame, naive.rows[-1]
        if any(flags):
            self.obs, self.frames = self.env.reset()[0], None
        return frame, action, reward, next_frame, *flags, {"state": info["state"]}


@seeded
@given(
    MEMORIES, SPACES, st.sampled_from([None, 1, 3]), st.sampled_from(["reset", "zero"]),
    st.sampled_from([None, np.int64(2), np.float32([0.5, -1])]), st.integers(0, 2**20),
)  # fmt: skip
def test_steps_added_by_hand(options, space, depth, padding, action, seed):
    memory, naive = pair(options, frame_stack=depth, padding=padding)
    rng, late = np.random.default_rng(seed), []
    hands = [Hand(space, depth, padding, seed + i) for i in range(3)]
    for step in range(30):
        hand, chance = hands[rng.choice(3, p=[0.7, 0.25, 0.05])], rng.random()
        if chance < 0.5:
            *parts, extras = hand.step(naive, action)
            memory.add(
                *parts, stream=hand, extras=extras, priority=priorities_for(None, naive, rng)
            )
        elif chance < 0.7:
            *parts, extras = stacked([hand.step(naive, action) for _ in range(rng.integers(1, 7))])
            priority = priorities_for(len(parts[2]), naive, rng)
            memory.add_batch(
                *parts, rows="consecutive", stream=hand, extras=extras, priority=priority
            )
        elif chance < 0.9:
            *parts, extras = stacked([each.step(naive, action) for each in hands])
            memory.add_batch(*parts, rows="parallel", stream=hands, extras=extras)
        elif chance < 0.95:
            memory.end_episode(hand)
            naive.cut(hand)
            hand.frames = None
        else:
            memory, naive.last = reloaded(memory), {}
            for each in hands:
                each.frames = None
        before = list(naive.rows)
        meddle(memory, naive, rng, late)
        for each in hands:  # A stream whose last step is forgotten starts its stacks afresh.
            cleared = (
                before and not naive.rows and naive.largest == 1 and not memory.history.stacks
                if depth
                else False
            )
            if cleared or (any(each.row is row for row in before) and not each.row.held):
                each.frames = None
        if step % 6 == 5:
            assert_same(memory, naive)
