"""The settings of the run as a whole."""

from pathlib import Path

import numpy as np
import pytest
import torch
from settings.probes import Corridor, logged, logged_at, tiny_run

from relive.agents import DQN
from relive.configs import load
from relive.memory import ReplayMemory
from relive.training.system import FreeCores


@pytest.mark.setting("steps")
def test_steps_sets_the_length_and_stretches_no_schedule(spy):
    short = tiny_run(steps=20, epsilon_steps=50)
    assert short.summary["steps"] == len(short.memory) == spy.step == 20
    long = tiny_run(steps=30, epsilon_steps=50)
    assert long.summary["steps"] == len(long.memory) == 30
    epsilons = [act.epsilon for act in spy.acts]
    assert epsilons[:20] == epsilons[20:40]


@pytest.mark.setting("seed")
def test_the_seed_decides_the_envs_the_memory_and_the_agent(spy):
    samples = spy.on(ReplayMemory, "sample")

    def draws(seed):
        """Each of these depends on one source of randomness alone."""
        samples.clear()
        trained = tiny_run(seed=seed).memory.transitions()
        untrained = tiny_run(seed=seed, steps=1).agent
        return {
            "env": trained.obs,
            "memory": np.concatenate([sample.result.key for sample in samples]),
            "exploration": trained.action[:10],
            "weights": untrained.values(np.float32([1, 1])),
        }

    first = draws(1)
    again = draws(1)
    other = draws(2)
    for source in first:
        assert np.array_equal(first[source], again[source]), source
        assert not np.array_equal(first[source], other[source]), source


@pytest.mark.setting("out")
def test_out_is_the_folder_and_by_default_each_run_gets_a_new_one():
    assert tiny_run(out="here/mine").folder == Path("here/mine")
    for name in ("config.toml", "metrics.jsonl", "summary.json", "checkpoint.zip"):
        assert Path("here/mine", name).is_file()
    assert not Path("runs").exists()
    folders = {tiny_run().folder for _ in range(2)}
    assert folders == set(Path("runs").iterdir())
    assert len(folders) == 2


@pytest.mark.setting("device")
def test_the_agent_is_put_on_the_device():
    # A network this small gains nothing from a GPU, so auto takes the CPU on every machine.
    for device in ("cpu", "auto"):
        assert tiny_run(device=device).summary["device"] == "cpu"
    with pytest.raises(Exception, match="no GPU called cuda:99"):
        tiny_run(device="cuda:99")


@pytest.mark.setting("threads")
@pytest.mark.parametrize(("threads", "expected"), [(3, 3), (0, 1)])
def test_torch_has_that_many_threads_during_the_run(spy, threads, expected, monkeypatch):
    monkeypatch.setattr(FreeCores, "count", lambda cores: 8)
    seen = set()
    spy.on(DQN, "learn", then=lambda call: seen.add(torch.get_num_threads()))
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        result = tiny_run(threads=threads)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
    assert seen == {expected}
    assert load(result.folder / "config.toml").threads == expected


@pytest.mark.setting("checkpoint_every")
@pytest.mark.parametrize(("every", "expected"), [(12, [12, 24, 36]), (0, [])])
def test_checkpoints_are_written_at_their_period(spy, every, expected):
    checkpoint = Path("run/checkpoint.zip")
    first_seen = {}

    def look(call):
        if checkpoint.exists():
            first_seen.setdefault(checkpoint.read_bytes(), call.step)

    spy.on(DQN, "act", then=look)
    tiny_run(out="run", checkpoint_every=every)
    assert list(first_seen.values()) == expected


@pytest.mark.setting("log_every")
def test_loss_epsilon_and_q_are_logged_at_their_period():
    result = tiny_run(log_every=13, held_out_states=4)
    for name in ("loss", "epsilon", "mean_max_q"):
        assert logged_at(result, name) == [13, 26, 39]
        assert None not in logged(result, name)


@pytest.mark.setting("tensorboard")
def test_tensorboard_gets_the_metrics():
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    assert not list(tiny_run().folder.rglob("*tfevents*"))
    result = tiny_run(lambda: Corridor(length=20), tensorboard=True)
    [path] = result.folder.rglob("*tfevents*")
    events = reader.EventAccumulator(str(path)).Reload().Scalars("episode_return")
    assert [(event.step, event.value) for event in events] == [(20, 20), (40, 20)]
