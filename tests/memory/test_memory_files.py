import copy
import errno
import io
import json
import multiprocessing
import struct
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from envs import Count, Drift
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from helpers import FIXTURES, filled, rows
from naive import as_bytes, at, contents, contents_of_file

from relive.memory import MemoryFileError, ReplayMemory, file


def busy_memory(compact=False):
    """Wrapped around, prioritized, stacked and 3-step, from two envs."""
    space = spaces.Dict(image=spaces.Box(0, 255, (10, 10), np.uint8), place=spaces.Discrete(9))
    env = SyncVectorEnv([partial(Drift, space, 9)] * 2)
    memory = filled(
        env, 14, capacity=12, frame_stack=2, n_step=3, prioritized=True, compact=compact
    )
    memory.update_priorities(memory.transitions().key, np.arange(12.0))
    memory.held_out_states(2)
    return memory


def saved(memory):
    target = io.BytesIO()
    memory.save(target)
    return target.getvalue()


def test_a_new_process_gets_the_same_rows_and_next_batch():
    memory = busy_memory()
    memory.save("memory.relive")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        from_file, sent = (
            pool.apply(contents_of_file, [Path("memory.relive")]),
            pool.apply(contents, [memory]),
        )
    assert from_file == sent == contents(copy.deepcopy(memory)) == contents(memory)


def test_new_steps_never_continue_a_saved_episode():
    memory = ReplayMemory(5, n_step=2, gamma=1)
    memory.add(0, None, 1, 1)
    memory = ReplayMemory.load(io.BytesIO(saved(memory)))
    memory.add(1, None, 1, 2)
    assert memory.transitions().reward.tolist() == [1, 1]


def test_an_empty_memory_keeps_its_settings():
    memory = copy.deepcopy(ReplayMemory(7, n_step=2, prioritized=True))
    assert (len(memory), memory.capacity, memory.n_step, memory.prioritized.alpha) == (0, 7, 2, 0.6)


def test_version_1_still_opens():
    memory = ReplayMemory.load(FIXTURES / "memory-v1.relive")
    expected = json.loads((FIXTURES / "memory-v1.json").read_text())
    assert zlib.crc32(repr(contents(memory)).encode()) == expected["contents"]
    assert memory.transitions().reward.tolist() == expected["rewards"]


def test_a_full_disk_leaves_the_last_file_whole(monkeypatch):
    filled(Count(9), 2).save("memory.relive")

    def write_a_part(target, *contents):
        target.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(file, "write", write_a_part)
    with pytest.raises(OSError, match="No space"):
        filled(Count(9), 5).save("memory.relive")
    assert len(rows(ReplayMemory.load("memory.relive"))) == 2
    assert [path.name for path in Path().iterdir()] == ["memory.relive"]


@pytest.mark.parametrize("compact", [False, True])
def test_says_what_is_wrong_with_a_file(compact):
    data = saved(busy_memory(compact))
    cases = [(data[:size], "truncated") for size in range(0, len(data), 97)]
    cases += [
        (b"\x80\x04pickle" * 9, "not a Relive memory"),
        (data[:8] + b"\x03" + data[9:], "newer"),
    ]
    for i in range(16, len(data), 53):
        cases.append((data[:i] + bytes([data[i] ^ 4]) + data[i + 1 :], "altered"))
    for content, message in cases:
        with pytest.raises(MemoryFileError, match=message):
            ReplayMemory.load(io.BytesIO(content))


def with_checksums(header, body):
    start = struct.pack("<8sII", file.MAGIC, 1, len(header)) + header
    return b"".join(part + struct.pack("<I", zlib.crc32(part)) for part in (start, body))


def mutated_header(header, rng):
    data = parent = json.loads(header)
    while True:
        key = (
            rng.choice(list(parent)).item()
            if isinstance(parent, dict)
            else rng.integers(len(parent))
        )
        if not (parent[key] and isinstance(parent[key], dict | list)) or rng.random() < 0.1:
            break
        parent = parent[key]
    values = [None, -1, 0, 1, 3, 13, 2**31, 2**70, 0.5, "x", "object", [], {}, True, float("nan")]
    parent[key] = values[rng.integers(len(values))]
    return json.dumps(data).encode()


@pytest.mark.parametrize(("compact", "trials"), [(False, 2500), (True, 900)])
def test_mutations_with_repaired_checksums_are_refused_or_harmless(compact, trials):
    data, rng, outcomes = saved(busy_memory(compact)), np.random.default_rng(0), []
    end = 16 + struct.unpack_from("<I", data, 12)[0]
    for trial in range(trials):
        header, body = data[16:end], np.frombuffer(data[end + 4 : -4], np.uint8).copy()
        if trial % 3:
            body[rng.integers(len(body), size=3)] = rng.integers(256, size=3)
        else:
            header = mutated_header(header, rng)
        try:
            memory = ReplayMemory.load(io.BytesIO(with_checksums(header, body.tobytes())))
            if compact:  # Its frames are unpacked only when they are read.
                memory.transitions()
        except MemoryFileError:
            outcomes.append("refused")
            continue
        batch = memory.sample(20)
        assert np.isfinite(batch.weight).all() and set(batch.key) <= set(memory.transitions().key)
        memory.add_batch(
            batch.obs, batch.action, 0, batch.next_obs, rows="consecutive", stacked=True
        )
        assert as_bytes(at(memory.transitions(-1).obs, 0)) == as_bytes(at(batch.obs, -1))
        outcomes.append("loaded")
    assert min(map(outcomes.count, ("refused", "loaded"))) > trials / 9
