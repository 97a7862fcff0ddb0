"""A compact memory, and one in a directory. The naive model runs on both too."""

import copy
import errno
import io
import os
import resource
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from envs import Drift
from gymnasium import spaces
from helpers import FIXTURES, QUICK, TESTS, assert_same_run, in_legs
from pieces import At

from relive.memory import MemoryFileError, ReplayMemory, compact, directory, saving, segments
from relive.training import train
from relive.training.errors import RunError
from relive.training.studies import plan, sweep

PICTURES = partial(Drift, spaces.Box(0, 255, (12, 12), np.uint8), 30)


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(compact, "SEGMENT_ROWS", 8)
    monkeypatch.setattr(directory, "SMALLEST_FILE", 2_000)


def noise(step):
    return np.random.default_rng(step).integers(256, size=500, dtype=np.uint8)


def add(memory, steps):
    for step in steps:
        memory.add(noise(step), step, 1.0, noise(step + 1))


def steps_in(memory):
    """Checks that every row is the one that `add` gave."""
    rows = memory.transitions(n_step=1)
    assert np.array_equal(rows.obs, [noise(step) for step in rows.action])
    assert np.array_equal(rows.next_obs, [noise(step + 1) for step in rows.action])
    return rows.action.tolist()


def sizes(folder):
    return {path.name: path.stat().st_size for path in Path(folder).glob("*.frames")}


def test_frames_that_recur_take_far_less_room_and_two_envs_do_not_spoil_that():
    scenes = np.random.default_rng(0).integers(256, size=(2, 24, 2_000), dtype=np.uint8)
    both = [ReplayMemory(5_000, compact=packs) for packs in (False, True)]
    for memory in both:
        for step in range(2_500):
            memory.add_batch(
                scenes[:, step % 24], None, 0, scenes[:, (step + 1) % 24], rows="parallel"
            )
    assert both[1].store.levels.packed.nbytes < both[0].nbytes / 15
    assert np.array_equal(both[0].transitions().next_obs, both[1].transitions().next_obs)


def test_a_checkpoint_writes_only_what_is_new_and_old_files_go(small):
    memory = ReplayMemory(80, directory="m")
    add(memory, range(60))
    memory.checkpoint()
    before = sizes("m")
    add(memory, range(60, 62))
    memory.checkpoint()
    assert 1_000 < sum(sizes("m").values()) - sum(before.values()) < 2_500
    assert Path("m/memory.relive").stat().st_size < 2_500
    add(memory, range(62, 800))
    assert sum(sizes("m").values()) < 4 * sum(before.values())
    assert steps_in(ReplayMemory.load("m")) == list(range(62))
    memory.checkpoint()
    assert not before.keys() & sizes("m").keys()
    assert steps_in(memory) == steps_in(ReplayMemory.load("m")) == list(range(720, 800))


def test_readers_keep_their_view_and_only_one_memory_writes(small):
    writer = ReplayMemory(20, directory="m")
    add(writer, range(20))
    writer.checkpoint()
    reader, twin = ReplayMemory.load("m"), copy.deepcopy(writer)
    with pytest.raises(PermissionError, match="another memory is writing"):
        add(reader, [0])
    add(writer, range(20, 90))
    writer.close()
    assert steps_in(reader) == steps_in(twin) == list(range(20))
    with pytest.raises(PermissionError, match="newer checkpoint.*load it again"):
        add(reader, [0])
    with pytest.raises(FileExistsError, match="already holds a memory"):
        ReplayMemory(5, directory="m")
    Path("m").rename("moved")
    successor = ReplayMemory.load("moved")
    add(successor, range(90, 100))
    successor.save("whole.relive")
    whole = ReplayMemory.load("whole.relive")
    assert (whole.directory, steps_in(whole)) == (None, list(range(80, 100)))
    with pytest.raises(ValueError, match="only a memory with a directory"):
        whole.checkpoint()


def test_a_disk_that_takes_no_more_loses_nothing(small):
    memory = ReplayMemory(99, directory="m")
    add(memory, range(10))
    memory.checkpoint()
    add(memory, range(10, 18))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000, limits[1]))
    try:
        for call in (partial(add, memory, [18]), memory.checkpoint):
            with pytest.raises(OSError, match="cannot write frames.*Make room") as raised:
                call()
            assert raised.value.errno == errno.EFBIG
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert steps_in(ReplayMemory.load("m")) == list(range(10))
    add(memory, range(18, 30))
    memory.checkpoint()
    assert steps_in(ReplayMemory.load("m")) == list(range(30))
    assert memory.transitions(17, 18, n_step=3).reward > 2.9


def test_a_kill_between_any_two_writes_leaves_a_checkpoint(small, monkeypatch):
    memory = ReplayMemory(12, directory="m")
    add(memory, range(12))
    memory.checkpoint()
    seen = set()

    def then_look(function):
        def call(*arguments):
            result = function(*arguments)
            seen.add(steps_in(ReplayMemory.load("m"))[-1])
            return result

        return call

    for name in ("pwrite", "replace", "unlink"):
        monkeypatch.setattr(os, name, then_look(getattr(os, name)))
    for start in (12, 42):
        add(memory, range(start, start + 30))
        memory.checkpoint()
    assert seen == {11, 41, 71}


WRITER = """
import numpy as np
from relive.memory import ReplayMemory, directory
directory.SMALLEST_FILE = 2_000
noise = lambda step: np.random.default_rng(step).integers(256, size=500, dtype=np.uint8)
memory = ReplayMemory(30, directory="m")
for step in range(10**9):
    memory.add(noise(step), step, 1.0, noise(step + 1))
    if step % 10 == 9:
        memory.checkpoint()
        print(step, flush=True)
"""


def test_a_real_kill_frees_the_directory_at_its_last_checkpoint():
    with subprocess.Popen([sys.executable, "-c", WRITER], stdout=subprocess.PIPE) as process:
        for _ in range(8):
            saved = int(process.stdout.readline())
        time.sleep(0.013)
        process.kill()
    memory = ReplayMemory.load("m")
    last = steps_in(memory)[-1]
    assert last >= saved and last % 10 == 9
    add(memory, [last + 1])


@pytest.mark.parametrize("damage", ["flipped", "truncated", "missing"])
def test_a_damaged_file_of_frames_is_named(damage):
    memory = ReplayMemory(20, directory="m")
    add(memory, range(20))
    memory.close()
    [path] = Path("m").glob("*.frames")
    data = path.read_bytes()
    for at in range(0, len(data), 997):
        flipped = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
        path.write_bytes(flipped if damage == "flipped" else data[:at])
        if damage == "missing":
            path.unlink()
        with pytest.raises(MemoryFileError, match=path.name):
            ReplayMemory.load("m").transitions()


def test_only_a_compact_memory_needs_version_2_and_its_fixtures_open():
    for packs, version in ((False, 1), (True, 2)):
        file = io.BytesIO()
        ReplayMemory(5, compact=packs).save(file)
        assert file.getvalue()[8] == version
    for name in ("memory-v2.relive", "memory-v2"):
        rows = ReplayMemory.load(FIXTURES / name).transitions()
        assert rows.action.tolist() == list(range(500, 4_700))
        assert np.array_equal(rows.obs, np.tri(40, 128, dtype=np.uint8)[rows.action % 40])
        assert rows.reward[:-1].tolist() == [1.5] * 4_199


@pytest.mark.setting("compact", "memory_directory")
def test_a_run_is_the_same_wherever_its_frames_are_and_resumes_exactly(small):
    settings = QUICK | {"frame_stack": 2, "capacity": 60, "prioritized": True, "n_step": 3}
    plain = train(PICTURES, **settings)
    packed = train(PICTURES, **settings, compact=True)
    assert packed.memory.compact and not plain.memory.compact
    assert_same_run(packed.folder, plain.folder)
    in_legs(PICTURES, settings | {"memory_directory": "m"}, [130])
    Path("m").rename("moved")
    in_legs(PICTURES, settings | {"memory_directory": "moved"}, [270, 400])
    assert_same_run("legs", plain.folder)
    assert len(ReplayMemory.load("moved")) == 60
    for source in ("legs", "moved"):
        assert len(train(PICTURES, **settings | {"steps": 52}, preload=source).memory) == 60


def test_a_callbacks_checkpoint_does_not_take_the_files_of_the_runs_own(small):
    def crash(run):
        run.memory.checkpoint()
        run.memory.clear()
        run.memory.checkpoint()
        run.agent.online.trunk = None  # No step can follow, and so no save.

    settings = QUICK | {"memory_directory": "m", "checkpoint_every": 100, "out": "run"}
    with pytest.raises(Exception, match="checkpoint of step 100 is kept"):
        train(PICTURES, **settings, callbacks=[At(150, crash)])
    assert len(train(PICTURES, **settings, resume=True, callbacks=[]).memory) == 400


def test_only_its_own_run_writes_to_a_runs_directory_and_a_copy_is_free(small):
    settings = QUICK | {"capacity": 60, "steps": 100}
    train(PICTURES, **settings, out="run", memory_directory="run/memory")
    shutil.copytree("run", "copy")
    with pytest.raises(RunError, match="only that run may write.*--memory-directory"):
        train(PICTURES, out="copy", resume=True, steps=300, quiet=True)
    with pytest.raises(PermissionError, match="only that run may write"):
        ReplayMemory.load("run/memory").clear()
    with pytest.raises(RunError, match="already holds a memory. Give --memory-directory"):
        train(PICTURES, "run/config.toml", out="again")
    train(PICTURES, out="copy", resume=True, steps=300, memory_directory="copy/memory", quiet=True)
    Path("run").rename("moved")
    with pytest.raises(RunError, match="has moved, resume with --memory-directory"):
        train(PICTURES, out="moved", resume=True, steps=300)
    train(PICTURES, out="moved", resume=True, steps=300, memory_directory="moved/memory")
    assert_same_run("moved", "copy")


def test_frames_without_a_checkpoint_are_refused_unless_their_run_starts_again(small):
    settings = QUICK | {"steps": 100, "memory_directory": "m", "out": "run"}
    train(PICTURES, **settings)
    for name in (
        "m/memory.relive",
        "run/checkpoint.zip",
        "run/summary.json",
        "run/model.safetensors",
    ):
        Path(name).unlink()
    before = sizes("m")
    with pytest.raises(FileExistsError, match="may still need"):
        ReplayMemory(5, directory="m")
    assert sizes("m") == before
    assert len(train(PICTURES, **settings, resume=True).memory) == 100
    assert not before.keys() & sizes("m").keys()


def test_a_copy_that_becomes_the_writer_spares_the_last_checkpoint(small):
    memory = ReplayMemory(16, directory="m")
    add(memory, range(16))
    memory.checkpoint()
    add(memory, range(16, 80))
    twin = copy.deepcopy(memory)
    memory.disk.unlock()
    add(twin, range(80, 160))
    assert steps_in(ReplayMemory.load("m")) == list(range(16))


def test_short_visits_keep_their_changes_and_share_a_file():
    ReplayMemory(99, directory="m").close()
    for step in range(0, 20, 2):
        memory = ReplayMemory.load("m")
        add(memory, [step, step + 1])
        memory.close()
    memory = ReplayMemory.load("m")
    memory.forget_last(3)
    memory.close()
    with open("m/memory.relive", "rb") as file:
        assert steps_in(ReplayMemory.load(file)) == list(range(17))
    assert len(sizes("m")) == 1


def test_a_load_that_a_checkpoint_overtakes_opens_the_newer_one(small, monkeypatch):
    memory = ReplayMemory(16, directory="m")
    add(memory, range(16))
    memory.checkpoint()
    open_files = saving._in_files

    def overtaken(*arguments):
        monkeypatch.setattr(saving, "_in_files", open_files)
        add(memory, range(16, 80))
        memory.checkpoint()
        return open_files(*arguments)

    monkeypatch.setattr(saving, "_in_files", overtaken)
    assert steps_in(ReplayMemory.load("m")) == list(range(64, 80))


@pytest.mark.parametrize(("size", "stored"), [(6, 0), (20, 4)])
def test_a_full_disk_refuses_a_batch_or_says_how_much_it_took(small, monkeypatch, size, stored):
    memory = ReplayMemory(99, directory="m")
    add(memory, range(4))
    memory.store.rows_at_once = 2
    frames = np.array([noise(step) for step in range(4, 5 + size)])
    monkeypatch.setattr(os, "pwrite", Mock(side_effect=OSError(errno.ENOSPC, "full")))
    with pytest.raises(OSError, match=f"first {stored} steps" if stored else "try again.$"):
        memory.add_batch(frames[:-1], np.arange(4, 4 + size), 1, frames[1:], rows="consecutive")
    assert steps_in(memory) == list(range(4 + stored))


def test_each_run_of_a_sweep_has_a_directory_of_its_own():
    jobs = plan.jobs(seeds=[0, 1], settings={"memory_directory": "m"})
    paths = {
        sweep._with_resources(job, TESTS, sweep.Where()).config.memory_directory for job in jobs
    }
    assert {Path(path).parent for path in paths} == {Path("m").resolve()} and len(paths) == 2


def test_a_new_dictionary_is_trained_when_the_scenes_change_and_seldom_otherwise(monkeypatch):
    monkeypatch.setattr(segments, "PERIOD_ROWS", 2_048)
    scenes = np.random.default_rng(0).integers(256, size=(2, 20, 300), dtype=np.uint8)
    memory = ReplayMemory(40_000, compact=True)
    counts = []
    for scene, rows in ((0, 28_000), (1, 5_000)):
        frames = scenes[scene, np.arange(rows + 1) % 20]
        frames[:, :4] = np.arange(rows + 1, dtype=np.uint32)[:, None].view(np.uint8)
        memory.add_batch(frames[:-1], None, 0, frames[1:], rows="consecutive")
        packed = memory.store.levels.packed.list
        counts.append(len({segment.groups[0].dictionary for segment in packed}))
    assert counts[0] <= 5 and packed[-1].body.size < 1.5 * packed[20].body.size
