"""An interruption at every point of every public method of the memory and of `capture`.

A tracer counts the bytecode instructions that Relive's own code runs during a call. The call is
then repeated on fresh objects, and interrupted at one instruction after another.
"""

import contextlib
import contextvars
import dis
import io
import itertools
import multiprocessing
import signal
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from envs import Count
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from naive import as_bytes
from numba.core import types
from numba.core.dispatcher import Dispatcher

import relive.memory
import relive.wrappers
from relive.memory import ReplayMemory, codec, frames, priorities, rows, store
from relive.wrappers import capture
from relive.wrappers.base import BaseCapture
from relive.wrappers.capturing import Capture
from relive.wrappers.vector import VectorCapture

OURS = tuple(str(Path(package.__file__).parent) for package in (relive.memory, relive.wrappers))
# These files, like constructors and comprehensions, only make new values. An interruption inside
# them is the same as one at their call.
PURE = ("checks.py", "layout.py", "nest.py", "batch.py", "spaces.py", "segments.py")
# Only these instructions can change an object, so a point is the instruction after one of them.
CHANGING = ("CALL", "STORE_ATTR", "STORE_SUBSCR", "BEFORE_WITH", "BINARY_OP")
CHANGING_CODES = {code for name, code in dis.opmap.items() if name.startswith(CHANGING)}
NOP = dis.opmap["NOP"]


def run_with_handler(call, point, handler):
    """Run `call`, and `handler` at its `point`-th point. Returns whether it has that many."""
    points = itertools.count()
    was_reached = []

    def on_call(frame, event, argument):
        name = frame.f_code.co_filename
        is_building = frame.f_code.co_name in ("__init__", "<listcomp>", "<dictcomp>", "<genexpr>")
        if not name.startswith(OURS) or name.endswith(PURE) or is_building:
            return None
        frame.f_trace_opcodes = True
        frame.f_trace_lines = False
        is_new_state = True

        def on_instruction(frame, event, argument):
            nonlocal is_new_state
            if event == "opcode":
                instruction = frame.f_code.co_code[frame.f_lasti]
                # Python 3.11 leaves the NOP of a `try` outside all the blocks around it.
                if (is_new_state or instruction == NOP) and next(points) == point:
                    sys.settrace(None)
                    was_reached.append(True)
                    handler()
                is_new_state = instruction in CHANGING_CODES
            return on_instruction

        return on_instruction

    tracer = sys.gettrace()
    sys.settrace(on_call)
    try:
        contextvars.copy_context().run(call)  # NumPy keeps its error settings in the context.
    finally:
        sys.settrace(tracer)
    return bool(was_reached)


def press_ctrl_c():
    raise KeyboardInterrupt


def interrupted_everywhere(make, call):
    """For each point of `call`, what `make` made, after a Ctrl-C at that point."""
    for point in itertools.count():
        made = make()
        try:
            was_reached = run_with_handler(partial(call, made), point, press_ctrl_c)
        except KeyboardInterrupt:
            yield made
            continue
        assert not was_reached, "the interruption was swallowed"
        assert point > 0
        return


# The memory

PICTURES = np.tri(40, 70, dtype=np.uint8)


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    """A batch then goes in two rows at a time, as one of large observations would."""
    monkeypatch.setattr(store, "STAGING_BYTES", 700)


def empty():
    return ReplayMemory(5, n_step=2, gamma=0.5, prioritized=True, frame_stack=2, seed=0)


def full():
    """Wrapped around, with two open episodes and rows that have no priority yet."""
    memory = empty()
    memory.add_batch(PICTURES[:5], None, 1, PICTURES[1:6], rows="consecutive")
    memory.update_priorities([3, 4], [2.0, 5.0])
    memory.add_batch(PICTURES[[5, 20]], None, 2, PICTURES[[6, 21]], rows="parallel")
    return memory


def plain():
    memory = ReplayMemory(5, n_step=2, gamma=0.5, seed=0)
    memory.add_batch(PICTURES[2:6], None, 1, PICTURES[3:7], rows="consecutive")
    return memory


def packed(**options):
    """Its next step packs the newest rows, and then continues one that is packed."""
    memory = ReplayMemory(3, n_step=2, gamma=0.5, seed=0, compact=True, **options)
    memory.add_batch(PICTURES[:6], None, 1, PICTURES[1:7], rows="consecutive")
    return memory


def on_disk():
    return packed(directory=tempfile.mkdtemp(dir="."))


def held(memory):
    """What a memory holds, and the batch that it draws next."""
    if not len(memory):
        return None
    batch = memory.transitions()
    columns = (batch.key, batch.obs, batch.reward, batch.next_obs, batch.discount)
    return as_bytes((*columns, memory.probabilities(), memory.sample(6).key))


def saved(memory):
    target = io.BytesIO()
    memory.save(target)
    return target.getvalue()


def loaded(data):
    return ReplayMemory.load(io.BytesIO(data))


def future(memory):
    """What it holds, as a loaded copy does too, and what it becomes when its streams go on."""
    twin = loaded(saved(memory))
    now = held(memory)
    assert held(twin) == now
    # Streams 0 and 1 end in these pictures, either before or after a call that adds.
    memory.add_batch(PICTURES[[6, 21]], None, 3, PICTURES[[30, 31]], rows="parallel")
    return now, held(memory), as_bytes(memory.held_out_states(2))


def add_one(memory):
    memory.add(PICTURES[6], None, 7.0, PICTURES[6])


def add_many(memory):
    memory.add_batch(PICTURES[[6, 7, 8]], None, 7, PICTURES[[7, 8, 6]], rows="consecutive")


CALLS = [
    ("add", empty, add_one),
    ("add", full, add_one),
    ("add", plain, add_one),
    ("add", full, lambda memory: memory.add(PICTURES[6], None, 7.0, PICTURES[6], priority=9)),
    ("add", packed, add_one),
    ("add_batch", full, add_many),
    ("forget_last", packed, lambda memory: memory.forget_last(1)),
    ("clear", packed, lambda memory: memory.clear()),
    ("directory", plain, lambda memory: memory.directory),
    ("end_episode", full, lambda memory: memory.end_episode(1)),
    ("forget_last", full, lambda memory: memory.forget_last(1)),
    ("clear", full, lambda memory: memory.clear()),
    ("update_priorities", full, lambda memory: memory.update_priorities([4, 6], [9.0, 0.5])),
    ("sample", full, lambda memory: memory.sample(3)),
    ("sample", full, lambda memory: memory.sample(3, replace=False)),
    ("sample", plain, lambda memory: memory.sample(3, replace=False)),
    ("sample_sequences", plain, lambda memory: memory.sample_sequences(2, 3)),
    ("transitions", plain, lambda memory: memory.transitions()),
    ("held_out_states", plain, lambda memory: memory.held_out_states(1)),
    ("probabilities", full, lambda memory: memory.probabilities()),
    ("save", full, saved),
    ("capacity", plain, lambda memory: memory.capacity),
    ("prioritized", full, lambda memory: memory.prioritized),
    ("nbytes", full, lambda memory: memory.nbytes),
]
each_call = pytest.mark.parametrize(
    ("make", "call"), [pytest.param(make, call, id=name) for name, make, call in CALLS]
)


def before_and_after(make, call, look):
    done = make()
    call(done)
    return look(make()), look(done)


@each_call
def test_a_call_to_the_memory_happens_wholly_or_not_at_all(make, call):
    allowed = before_and_after(make, call, future)
    with ThreadPoolExecutor(1) as other_thread:
        for memory in interrupted_everywhere(make, call):
            assert other_thread.submit(memory.guard.lock.acquire, False).result()
            other_thread.submit(memory.guard.lock.release).result()
            assert future(memory) in allowed


def test_an_interrupted_checkpoint_leaves_the_old_one_or_the_new_one(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)

    def make():
        memory = on_disk()
        memory.checkpoint()
        add_one(memory)
        return memory

    def last_key(memory):
        return ReplayMemory.load(memory.directory).transitions().key[-1]

    for memory in interrupted_everywhere(make, ReplayMemory.close):
        assert last_key(memory) in (5, 6)
        memory.checkpoint()
        assert held(ReplayMemory.load(memory.directory)) == held(memory)


def test_an_interrupted_load_raises_and_leaves_the_file_alone():
    memory = plain()
    memory.save("memory.relive")
    for path in interrupted_everywhere(lambda: Path("memory.relive"), ReplayMemory.load):
        assert path.read_bytes() == saved(memory)


def test_an_interrupted_save_leaves_the_old_file_or_the_new_one(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    memory = plain()

    def old_file():
        Path("memory.relive").write_bytes(b"old")
        return Path("memory.relive")

    for path in interrupted_everywhere(old_file, memory.save):
        assert path.read_bytes() in (b"old", saved(memory))


@pytest.mark.parametrize("mapped_heap", [2**15, 2**20], ids=["remapped", "copied"])
def test_an_interruption_while_the_heap_moves_loses_no_frame(mapped_heap, monkeypatch):
    monkeypatch.setattr(frames, "SMALL_HEAP", 2**15)
    monkeypatch.setattr(frames, "MAPPED_HEAP", mapped_heap)
    noise = np.random.default_rng(0).integers(256, size=(9, 4000), dtype=np.uint8)

    def about_to_grow():
        memory = ReplayMemory(9)
        memory.add_batch(noise[:4], None, 0, noise[1:5], rows="consecutive")
        return memory

    def add(memory):
        memory.add(noise[len(memory)], None, 0, noise[len(memory) + 1])

    before, after = before_and_after(about_to_grow, add, lambda memory: memory.store.frames.data)
    assert len(before) < 2**15 < len(after)
    for memory in interrupted_everywhere(about_to_grow, add):
        add(memory)
        assert np.array_equal(memory.transitions().next_obs, noise[1 : len(memory) + 1])


@pytest.mark.parametrize(
    ("make", "call", "always_saves"),
    [
        (plain, add_one, True),
        (full, add_one, True),
        (packed, add_one, True),
        (full, lambda memory: memory.sample(3), True),
        (full, lambda memory: memory.update_priorities([4, 6], [9.0, 0.5]), True),
        (full, add_many, False),
        (full, ReplayMemory.clear, False),
    ],
)
def test_a_signal_handler_saves_a_whole_memory_or_is_told_why_not(make, call, always_saves):
    allowed = before_and_after(make, call, held)

    def save(memory):
        try:
            assert held(loaded(saved(memory))) in allowed
        except RuntimeError as error:
            assert "half done" in str(error) and not always_saves

    for point in itertools.count():
        memory = make()
        if not run_with_handler(partial(call, memory), point, partial(save, memory)):
            break
        assert held(memory) == allowed[1]


def test_a_signal_handler_cannot_change_a_memory_in_the_middle_of_a_call():
    memory = full()

    class Clears(io.BytesIO):
        def write(self, data):
            memory.clear()

    with pytest.raises(RuntimeError, match="interrupted another call.*set a flag"):
        memory.save(Clears())
    assert held(memory) == held(full())


def test_a_signal_handler_can_save_to_the_path_that_is_being_saved_to(monkeypatch):
    memory = full()

    def save_again(descriptor):
        monkeypatch.setattr("os.fsync", lambda descriptor: None)
        memory.save("memory.relive")

    monkeypatch.setattr("os.fsync", save_again)
    memory.save("memory.relive")
    assert held(ReplayMemory.load("memory.relive")) == held(memory)


def test_a_batch_that_keeps_failing_leaves_the_memory_usable(monkeypatch):
    memory = full()
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(store.Store, "commit", lambda *_: np.empty(2**60, np.uint8))
        add_many(memory)
    assert future(memory) == future(full())


def test_no_kernel_returns_an_array():
    """Numba runs Python code to return one, and turns a Ctrl-C in it into a SystemError."""
    future(full())
    full().sample_sequences(2, 2, replace=False)
    values = [value for file in (codec, priorities, rows, store) for value in vars(file).values()]
    kernels = [value for value in values if isinstance(value, Dispatcher)]
    called = [k for k in kernels if not k.targetoptions.get("no_cpython_wrapper")]
    returned = {signature.return_type for k in called for signature in k.nopython_signatures}
    assert returned == {types.none, types.boolean}


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer that sends signals")
def test_real_signals_that_save_and_then_interrupt():
    memory = full()
    steps = [add_one, add_many, partial(ReplayMemory.sample, n=4), ReplayMemory.clear, add_one]
    for step in steps:
        step(memory)
    files = []

    def handler(number, frame):
        with contextlib.suppress(RuntimeError):
            files.append(saved(memory))
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, handler)
    try:
        for delay in np.random.default_rng(0).uniform(1e-5, 1e-3, 300):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                for step in itertools.cycle(steps):
                    step(memory)
            future(memory)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert files and all(len(loaded(data)) <= 5 for data in files)


@pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has threads")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_process_forked_while_a_thread_uses_the_memory_does_not_hang():
    memory = full()
    memory.sample(1)
    is_saving = threading.Event()
    has_forked = threading.Event()

    class Slow(io.BytesIO):
        def write(self, data):
            if not is_saving.is_set():
                is_saving.set()
                has_forked.wait(0.2)  # A fork that waits for this call never sets it in time.
            return super().write(data)

    threading.Thread(target=memory.save, args=[Slow()]).start()
    is_saving.wait()
    child = multiprocessing.get_context("fork").Process(target=memory.sample, args=[1])
    child.start()
    has_forked.set()
    child.join(20)
    child.kill()
    assert child.exitcode == 0


# The wrappers


class Counted(Count):
    """Says how often it has been called, whatever the wrappers above it believe."""

    calls = 0

    def observe(self):
        self.calls += 1
        return super().observe()


def never_ending(step):
    """With the flags gone, only the wrapper keeps the episodes apart."""
    return step._replace(terminated=False, truncated=False)


def captured(kind, steps):
    """An env with two copies, or one, that has taken `steps` steps."""
    copies = [Counted(2), Counted(3)]
    if isinstance(kind, AutoresetMode):
        env = SyncVectorEnv([partial(copies.__getitem__, i) for i in (0, 1)], autoreset_mode=kind)
    else:
        env = kind(copies[0])
    memory = ReplayMemory(20, n_step=2, gamma=0.5, seed=0)
    env = capture(env, memory, frame_stack=2, hook=never_ending, state_keys=["k"])
    env.copies = copies
    env.reset(seed=0)
    for _ in range(steps):
        step(env)
    return env


def step(env):
    return env.step(np.zeros(2, int) if isinstance(env, VectorCapture) else 0)


def reset(env):
    return env.reset()


def masked_reset(env):
    return env.reset(options={"reset_mask": np.array([True, False])})


def outcome(env):
    """How often the envs were called, the rows, and the rows and keys after one more step."""
    calls = [copy.calls for copy in env.copies]
    now = held(env.memory)
    try:
        obs = step(env)[0]
    except gym.error.ResetNeeded:
        return calls, now, "needs a reset"
    keys = env.open_episodes() if isinstance(env, VectorCapture) else None
    return calls, now, as_bytes(obs), held(env.memory), keys


def bare(env):
    return env


ENV_CALLS = [
    ("step", bare, 0, step),
    ("step", gym.wrappers.Autoreset, 1, step),
    ("step", gym.wrappers.Autoreset, 2, step),
    ("reset", bare, 1, reset),
    ("close", bare, 1, lambda env: env.close()),
    ("spec", bare, 1, lambda env: env.spec),
    ("step", AutoresetMode.NEXT_STEP, 2, step),
    ("step", AutoresetMode.SAME_STEP, 1, step),
    ("reset", AutoresetMode.DISABLED, 2, masked_reset),
    ("close", AutoresetMode.NEXT_STEP, 1, lambda env: env.close()),
    ("spec", AutoresetMode.NEXT_STEP, 1, lambda env: env.spec),
    ("single_spec", AutoresetMode.NEXT_STEP, 1, lambda env: env.single_spec),
    ("latest_info", AutoresetMode.NEXT_STEP, 1, lambda env: env.latest_info),
    ("open_episodes", AutoresetMode.NEXT_STEP, 1, lambda env: env.open_episodes()),
    ("reopen_episode", AutoresetMode.NEXT_STEP, 1, lambda env: env.reopen_episode(0, 1)),
]


@pytest.mark.parametrize(("name", "kind", "steps", "call"), ENV_CALLS)
def test_a_call_to_a_captured_env_happens_wholly_or_not_at_all(name, kind, steps, call):
    make = partial(captured, kind, steps)
    before, after = before_and_after(make, call, outcome)
    unsure = 0
    for env in interrupted_everywhere(make, call):
        found = outcome(env)
        if found not in (before, after):
            # Just around the env's own call, the wrapper cannot know whether the env has moved.
            assert found[1:] == (before[1], "needs a reset")
            unsure += 1
    assert unsure <= 2


def test_an_interruption_inside_the_env_asks_for_a_reset_and_joins_no_episodes(monkeypatch):
    env = captured(bare, 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(env.unwrapped, "observe", press_ctrl_c)
        step(env)
    with pytest.raises(gym.error.ResetNeeded, match="interrupted"):
        step(env)
    env.reset()
    step(env)
    assert env.memory.transitions().next_obs.tolist() == [[100, 101], [200, 201]]


def test_a_signal_handler_can_close_an_env_in_mid_step_but_not_reset_it():
    refusals = []

    def handler(env):
        env.close()
        try:
            env.reset()
        except RuntimeError as error:
            refusals.append(str(error))

    for point in itertools.count():
        env = captured(bare, 0)
        try:
            if not run_with_handler(partial(step, env), point, partial(handler, env)):
                break
        except RuntimeError as error:  # The reset came after the step had read its observation.
            refusals.append(str(error))
            step(env)
        batch = env.memory.transitions()
        assert batch.next_obs[0, -1] == batch.obs[0, -1] + 1
    assert refusals and all("interrupted a step or a reset" in text for text in refusals)


def test_every_public_method_is_interrupted_above():
    def public(*classes):
        return {name for cls in classes for name in vars(cls) if not name.startswith("_")}

    single = {name for name, kind, _, _ in ENV_CALLS if not isinstance(kind, AutoresetMode)}
    vector = {name for name, kind, _, _ in ENV_CALLS if isinstance(kind, AutoresetMode)}
    names = list(vars(ReplayMemory))
    promised = public(ReplayMemory) & set(names[: names.index("draw")])  # The rest is internal.
    assert promised <= {name for name, _, _ in CALLS} | {"load", "read", "checkpoint", "close"}
    assert public(Capture, BaseCapture) == single
    assert public(VectorCapture, BaseCapture) == vector
