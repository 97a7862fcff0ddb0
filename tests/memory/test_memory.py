import itertools
import subprocess
import sys
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from envs import Count
from gymnasium.vector import SyncVectorEnv
from helpers import filled, rows
from naive import as_bytes, at

from relive.memory import ReplayMemory, checks
from relive.wrappers import capture


def test_n_step_windows_shorten_at_a_truncation():
    assert rows(filled(Count(4, "trunc"), 4, n_step=3)) == [
        (100, 2.75, 103, 0.125), (101, 4.5, 104, 0.125), (102, 5, 104, 0.25), (103, 4, 104, 0.5),
    ]  # fmt: skip


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("depth", [None, 3])
@pytest.mark.parametrize("as_dict", [False, True])
def test_n_step_windows_at_a_termination(prioritized, depth, as_dict):
    env = Count(4, as_dict=as_dict)
    batch = filled(env, 4, n_step=3, prioritized=prioritized, frame_stack=depth).transitions()
    assert batch.reward.tolist() == [2.75, 4.5, 5, 4]
    assert batch.discount.tolist() == [0.125, 0, 0, 0]


def test_windows_stay_within_their_env():
    env = SyncVectorEnv([partial(Count, 99, pay=1), partial(Count, 99, pay=10)])
    assert {row[1] for row in rows(filled(env, 20, n_step=3)) if row[3] == 0.125} == {1.75, 17.5}


def test_no_window_joins_the_newest_row_to_the_oldest():
    memory = ReplayMemory(8, n_step=3, gamma=0.5, seed=0)
    env = capture(Count(50), memory, frame_stack=2)
    env.reset()
    for step in range(1, 50):
        env.step(0)
        batch = memory.sample(32)
        t, full = batch.obs[:, -1] - 100, batch.discount == 0.125
        np.testing.assert_array_equal(batch.next_obs[:, -1], 100 + np.minimum(t + 3, step))
        np.testing.assert_array_equal(batch.reward[full], 1.75 * t[full] + 2.75)


def test_values_and_dtypes_come_back_exactly():
    obs = {"a": np.uint8(255), "b": np.float32(-0.25), "c": (np.int64(2**40 + 1), np.True_)}
    memory = ReplayMemory(5)
    for reward in (1, 0.5):
        memory.add(obs, 0, reward, obs)
    batch = memory.transitions()
    assert as_bytes(at(batch.obs, 1)) == as_bytes(obs)
    assert batch.reward.tolist() == [1.0, 0.5]
    assert batch.to("cpu").obs["a"].dtype == torch.uint8


def test_tensors_are_detached_and_copied():
    state, memory = torch.ones(3, requires_grad=True), ReplayMemory(5)
    memory.add(
        (state, state * 2), torch.tensor([0.5]), state.sum(), (state, state), torch.tensor(True)
    )
    state.data.zero_()
    batch = memory.transitions()
    assert (batch.obs[0].sum(), batch.obs[1].sum(), batch.reward[0], batch.discount[0]) == (
        3,
        6,
        3,
        0,
    )


def test_an_obs_that_is_not_the_last_next_obs_starts_a_new_episode():
    memory = ReplayMemory(5, n_step=2, gamma=1)
    for obs in (0, 1, 5):
        memory.add(obs, None, 1, obs + 1)
    assert memory.transitions().reward.tolist() == [2, 1, 1]


def test_held_out_states_outlive_their_rows_and_disturb_no_batch():
    memory, twin = filled(Count(99), 8, capacity=8), filled(Count(99), 8, capacity=8)
    states = memory.held_out_states(4)
    assert twin.held_out_states(3).tolist() != twin.held_out_states(6)[3:].tolist()
    assert memory.sample(9).key.tolist() == twin.sample(9).key.tolist()
    for obs in range(8):
        memory.add(obs, 0, 0, obs + 1)
    assert memory.held_out_states(6)[:4].tolist() == states.tolist()
    assert len(set(states)) == 4 and states.min() >= 100


def moving_dot(steps):
    frames = np.zeros((steps + 1, 84, 84), np.uint8)
    frames[np.arange(steps + 1), np.arange(steps + 1) % 84, np.arange(steps + 1) // 84 % 84] = 255
    return frames


def bytes_per_row(frames, capacity, axis=0, **options):
    memory = ReplayMemory(capacity, **options)
    for t in range(len(frames) - 4):
        memory.add(np.stack(frames[t : t + 4], axis), 0, 0, np.stack(frames[t + 1 : t + 5], axis))
    np.testing.assert_array_equal(memory.transitions(-1).next_obs[0], np.stack(frames[-4:], axis))
    return memory.nbytes / capacity


@pytest.mark.parametrize("axis", [0, -1])
def test_stacks_are_stored_a_frame_at_a_time_and_compressed(axis):
    assert bytes_per_row(moving_dot(1500), 1000, axis, compress=False) < 1.1 * 7056
    assert bytes_per_row(moving_dot(1500), 1000, axis) < 0.1 * 7056


def test_noise_costs_next_to_nothing_more_than_raw_frames():
    noise = np.random.default_rng(0).random((700, 32, 32), np.float32)
    assert bytes_per_row(noise, 500) < 1.02 * bytes_per_row(noise, 500, compress=False)


def test_frames_survive_every_move_of_a_growing_heap():
    noise = np.random.default_rng(0).integers(256, size=(401, 100_000), dtype=np.uint8)
    memory = ReplayMemory(400)
    for obs, next_obs in itertools.pairwise(noise):
        memory.add(obs, None, 0, next_obs)
    assert np.array_equal(memory.transitions().next_obs, noise[1:])
    assert noise.nbytes < memory.nbytes < 1.05 * noise.nbytes


def test_noise_beside_a_small_leaf_wastes_no_space():
    rng, memory = np.random.default_rng(0), ReplayMemory(300)
    obs = rng.random((301, 100, 100), np.float32), rng.random((301, 3))
    memory.add_batch(at(obs, np.s_[:-1]), None, 0, at(obs, np.s_[1:]), rows="consecutive")
    assert memory.nbytes < 1.12 * obs[0].nbytes


def test_the_size_settles_once_the_ring_has_wrapped():
    noise = np.random.default_rng(0).integers(256, size=(2400, 32, 32), dtype=np.uint8)
    assert bytes_per_row(noise, 200) < 1.05 * bytes_per_row(noise[:500], 200)


def test_patches_that_reach_far_and_to_the_last_byte():
    frames = np.zeros((40, 20_001), np.uint8)
    for t in range(1, 40):
        frames[t] = frames[t - 1]
        frames[
            t, [[0], [-1], [4095], [4096], [0, -1], range(-17, 0), range(9000, 9040)][t % 7]
        ] += 1
    memory = ReplayMemory(40)
    memory.add_batch(frames[:-1], None, 0, frames[1:], rows="consecutive")
    np.testing.assert_array_equal(memory.transitions().next_obs, frames[1:])
    assert memory.store.frames.used_bytes < frames.nbytes / 4


def test_repr():
    assert "3 of 10 transitions, 30% full" in repr(filled(Count(9), 3, capacity=10))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"obs": np.zeros(3, np.float32)}, "shape"),
        ({"next_obs": np.zeros(2, np.float64)}, "dtype"),
        ({"obs": {"a": 1}}, "same parts"),
        ({"obs": "text"}, "must hold numbers"),
        ({"action": 0.5}, "dtype"),
        ({"action": None}, "same parts"),
        ({"reward": np.nan}, "finite"),
        ({"reward": 1e39}, "finite"),
        ({"reward": [1, 2]}, "one number"),
        ({"terminated": 0.5}, "True or False"),
        ({"extras": {"new": 1}}, "same parts"),
    ],
)
def test_a_refused_step_changes_nothing(change, message):
    step = {
        "obs": np.zeros(2, np.float32),
        "action": 0,
        "reward": 1,
        "next_obs": np.ones(2, np.float32),
    }
    memory = ReplayMemory(1)
    memory.add(**step)
    before = rows(memory)
    with pytest.raises((ValueError, TypeError), match=message):
        memory.add(**step | change)
    assert rows(memory) == before


def test_one_bad_row_refuses_the_whole_batch():
    memory = ReplayMemory(10)
    with pytest.raises(ValueError, match="finite"):
        memory.add_batch(np.zeros(3), None, np.array([0, 0, np.nan]), np.zeros(3), rows="parallel")
    assert len(memory) == 0


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ReplayMemory(0), "at least 1"),
        (lambda: ReplayMemory(10**13), "would need .* TB"),
        (lambda: ReplayMemory(5, n_step=10**6), "at most 10,000"),
        (lambda: ReplayMemory(5, gamma=2), "from 0 to 1"),
        (lambda: ReplayMemory(5).sample(1), "empty"),
        (lambda: ReplayMemory(5).add(nested(40), 0, 0, nested(40)), "nested more than 16"),
        (lambda: ReplayMemory(10**7).add(0, np.zeros(10**6), 0, 0), "would need"),
        (lambda: filled(Count(9), 3).sample(0), "at least 1"),
        (lambda: filled(Count(9), 3).sample(4, replace=False), "distinct"),
        (lambda: filled(Count(9), 3).forget_last(4), "at most 3"),
        (lambda: filled(Count(9), 3).held_out_states(4), "Add more"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, MemoryError), match=message):
        call()


def test_warns_early_when_the_frames_will_not_fit(monkeypatch):
    monkeypatch.setattr(checks, "free_ram", lambda: 10**9)
    noise, memory = np.random.default_rng(0).random((200, 2**14)), ReplayMemory(10**5)
    with pytest.warns(RuntimeWarning, match="Lower its capacity"):
        memory.add_batch(noise[:-1], None, 0, noise[1:], rows="consecutive")


@pytest.mark.parametrize("free", [2 * 10**7, 10**8])
def test_warns_when_the_frames_stop_compressing_in_a_full_memory(free, monkeypatch):
    monkeypatch.setattr(checks, "free_ram", lambda: free)
    memory = ReplayMemory(1000)
    still = np.zeros((1000, 2**16), np.uint8)
    memory.add_batch(still, None, 0, still, rows="consecutive")
    noise = np.random.default_rng(0).integers(256, size=(301, 2**16), dtype=np.uint8)
    with warnings.catch_warnings(record=True, action="always") as caught:
        memory.add_batch(noise[:-1], None, 0, noise[1:], rows="consecutive")
    # A full memory of noise takes 66 MB, and the forecast comes after the first 17.
    assert ["Lower its capacity" in str(w.message) for w in caught] == [True] * (free < 49e6)


def test_needs_no_torch_and_runs_on_a_processor_without_avx512(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBA_CPU_NAME", "generic")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    program = """
import sys, numpy as np, relive.memory, relive.wrappers
frames, memory = np.tri(30, 200, dtype=np.uint8), relive.memory.ReplayMemory(50)
memory.add_batch(frames[:-1], None, 0, frames[1:], rows="consecutive")
print((memory.transitions().next_obs == frames[1:]).all(), "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True False\n"
