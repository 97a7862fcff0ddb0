"""Acting while learning: timing changes nothing, and nothing is lost when either side fails."""

import copy
import os
import random
import shutil
import signal
import threading
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from envs import Drift, Masked
from helpers import (
    EVERYTHING,
    FIXTURES,
    QUICK,
    assert_same_run,
    in_legs,
    summary,
    weights,
    with_dropout,
)
from pieces import At, Cautious, Stateful, interrupt

from relive.agents import DQN
from relive.agents.networks import QNetwork
from relive.agents.rules import Mean
from relive.configs import ConfigError, load
from relive.training import Callback, overlap, schedules, train, trainer
from relive.training.envs.player import Player
from relive.training.errors import RunError, Stopped
from relive.training.pieces import UserObjects, new_memory
from relive.training.protocols import protocol_of
from relive.training.schedules import ACTING, generator
from relive.training.settings import for_new_run

OVERLAP = QUICK | {"overlap": True, "threads": 2, "update_every": 4}
PICTURES = partial(Drift, gym.spaces.Box(0, 255, (2, 36, 36), np.uint8), 9)
SMALL_CNN = {"convolutions": [(16, 4, 4)], "steps": 160, "validate_every": 80}
CASES = {
    "fused": ("CartPole-v1", {"dueling": False, "layer_norm": False, "updates_per_burst": 3}),
    "everything": (Masked, EVERYTHING | {"num_envs": 3, "update_every": 2, "steps": 201}),
    "pictures": (PICTURES, SMALL_CNN | {"prioritized": True}),
    "pictures, four threads": (PICTURES, SMALL_CNN | {"threads": 4, "update_every": 16}),
    "dropout": ("CartPole-v1", {"network": with_dropout, "learning_rate_steps": 300}),
}


def delay(monkeypatch, owner, name, longest):
    """Make each call wait at random, before and after."""
    function = getattr(owner, name)
    rng = random.Random(name)

    def delayed(*arguments, **options):
        time.sleep(rng.choice([0, 0, longest * rng.random()]))
        result = function(*arguments, **options)
        time.sleep(rng.choice([0, 0, longest * rng.random()]))
        return result

    monkeypatch.setattr(owner, name, delayed)


def learners():
    return [thread for thread in threading.enumerate() if thread.name.startswith("learner")]


@pytest.mark.setting("overlap")
def test_it_equals_its_order_of_events_written_plainly():
    settings = OVERLAP | EVERYTHING | {"validate_every": 0, "score": "last", "target_every": 6}
    result = train(**settings)
    config = load(result.folder / "config.toml", overlap=False, threads=1)
    with ExitStack() as stack:
        run = trainer.new_loop(config, UserObjects(), new_memory(config), stack)
        run.player.start()
        rng = generator(config, ACTING)
        actor = run.agent
        late = None
        for before in range(0, 400, 2):
            after = before + 2
            epsilon = schedules.epsilon(config, before)
            run.player.step(actor.act(run.player.obs, epsilon, noise=True, rng=rng))
            if after % 6 == 0:
                run.agent.update_target()
            if after > 50 and after % 4 == 0:
                batch = run.sampler.sample(1, after)
                if late:
                    run.memory.update_priorities(*late)
                actor = copy.deepcopy(run.agent)
                late = batch.key, run.agent.learn(batch)
    assert torch.equal(weights(result.agent), weights(run.agent))
    torch.testing.assert_close(
        result.agent.target.tensors, run.agent.target.tensors, atol=0, rtol=0
    )
    np.testing.assert_array_equal(result.memory.probabilities(), run.memory.probabilities())


def test_both_sides_work_at_once(monkeypatch):
    """Neither gets past the barrier unless the other is in the middle of its own call."""
    barrier = threading.Barrier(2, timeout=20)
    step = Player.step

    def meeting_step(player, actions):
        if 26 <= player.clock < 30:  # A burst falls due at each step from the 26th.
            barrier.wait()
        return step(player, actions)

    class Meeting(Cautious):
        def loss(self, online, target, batch):
            if len(meetings) < 4:
                meetings.append(barrier.wait())
            return super().loss(online, target, batch)

    meetings = []
    monkeypatch.setattr(Player, "step", meeting_step)
    settings = {"update_every": 2, "steps": 70, "eval_episodes": 0}
    train(**OVERLAP | settings, rule=Meeting(), callbacks=[At(0, None)])
    assert len(meetings) == 4


@pytest.mark.parametrize("case", CASES)
def test_timing_changes_nothing(case, monkeypatch):
    env, settings = CASES[case]
    settings = OVERLAP | settings
    calm = train(env, **settings)
    in_turn = train(env, **settings | {"overlap": False, "threads": 1})
    for count in ("steps", "updates", "target_updates"):
        assert calm.summary[count] == in_turn.summary[count]
    assert not torch.equal(weights(calm.agent), weights(in_turn.agent))
    if settings["threads"] == 2:
        assert_same_run(calm.folder, train(env, **settings | {"threads": 1}).folder)
    for acting, learning in ((0.003, 0.0005), (0.0005, 0.004)):
        with monkeypatch.context() as patch:
            delay(patch, Player, "step", acting)
            delay(patch, DQN, "act", acting)
            delay(patch, DQN, "learn", learning)
            delay(patch, overlap.SharedPass, "result", 0.001)
            assert_same_run(calm.folder, train(env, **settings).folder)
    assert not learners()


@pytest.mark.parametrize("case", CASES)
def test_a_run_in_legs_equals_one_that_never_stopped(case):
    env, settings = CASES[case]
    settings = OVERLAP | settings
    in_legs(env, settings, [36, 54, 78, 132, settings["steps"]])
    assert_same_run("legs", train(env, **settings).folder)


@pytest.mark.parametrize("case", CASES)
def test_a_killed_run_resumes_with_a_burst_waiting_or_under_way(case):
    env, settings = CASES[case]
    settings = OVERLAP | settings
    # Each copy is what a kill would leave, of a checkpoint at one of two neighbouring steps.
    kills = [At(step, lambda run: shutil.copytree("run", f"{run.step}")) for step in (102, 120)]
    whole = train(env, **settings, checkpoint_every=6, callbacks=kills, out="run")
    assert_same_run("run", train(env, **settings).folder)
    for step in (102, 120):
        resumed = train(env, out=str(step), resume=True, callbacks=[])
        assert resumed.summary["resumed_from_step"] == step - 6
        assert_same_run(resumed.folder, whole.folder)


def test_a_rule_with_state_resumes():
    for steps in (102, 200):
        legs = train(**OVERLAP | {"steps": steps}, rule=Stateful(), out="legs", resume=True)
    assert_same_run(legs.folder, train(**OVERLAP | {"steps": 200}, rule=Stateful()).folder)


@pytest.mark.parametrize(
    ("error", "threads"), [(ZeroDivisionError, 1), (ZeroDivisionError, 2), (KeyboardInterrupt, 2)]
)
@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [(Masked, "step", 141), (DQN, "act", 70), (Mean, "loss", 42), (Mean, "loss", 76)],
    ids=["env", "acting", "learning", "the last update"],
)
def test_an_error_on_either_side_stops_both_and_saves(
    owner, name, call, error, threads, monkeypatch
):
    settings = OVERLAP | EVERYTHING | {"steps": 200, "validate_every": 0, "score": "last"}
    settings |= {"threads": threads, "log_every": 1000, "updates_per_burst": 2}
    settings |= {"distribution": "none", "learning_rate_steps": 300}
    function = getattr(owner, name)
    calls = []

    def failing(*arguments, **options):
        calls.extend(Path().glob("run"))  # Those before the run has begun do not count.
        if len(calls) == call:
            raise error("it broke")
        return function(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, failing)
        with pytest.raises((RunError, KeyboardInterrupt), match="it broke") as raised:
            train(Masked, **settings, out="run")
    assert isinstance(raised.value, RunError) == (error is ZeroDivisionError)
    assert not learners() and not Path("run/summary.json").exists()
    assert train(Masked, out="run", resume=True).summary["resumed_from_step"] >= 130
    assert_same_run("run", train(Masked, **settings).folder)


def test_an_error_after_a_step_was_stored_keeps_the_earlier_checkpoint(monkeypatch):
    reset = Player.reset

    def failing(player, seeds):
        assert player.clock < 60, "it broke"
        reset(player, seeds)

    monkeypatch.setattr(Player, "reset", failing)
    with pytest.raises(RunError, match="checkpoint of step 100 is kept"):
        train(Masked, **OVERLAP, checkpoint_every=100)


def test_a_signal_in_the_middle_of_an_update_and_a_callbacks_error_both_save(monkeypatch):
    learn = DQN.learn
    calls = []

    def signalling(agent, *arguments):
        calls.append(None)
        if len(calls) == 10:
            os.kill(os.getpid(), signal.SIGINT)
        return learn(agent, *arguments)

    monkeypatch.setattr(DQN, "learn", signalling)
    with pytest.raises(Stopped, match="Stopped and saved"):
        train(**OVERLAP, out="run")
    with pytest.raises(KeyboardInterrupt):
        train(out="run", resume=True, callbacks=[At(200, interrupt)])
    assert not learners()
    assert train(out="run", resume=True, callbacks=[]).summary["resumed_from_step"] == 200
    assert_same_run("run", train(**OVERLAP).folder)


def test_a_loss_that_is_not_finite_replaces_no_checkpoint():
    def poison(run):
        torch.nn.init.constant_(run.agent.online.advantage[-1].bias, torch.nan)

    with pytest.raises(RunError, match=r"(?s)diverged.*checkpoint of step 100 is kept"):
        train(**OVERLAP, prioritized=True, checkpoint_every=100, callbacks=[At(150, poison)])


def test_a_callback_never_meets_an_update_under_way(monkeypatch):
    delay(monkeypatch, DQN, "learn", 0.002)

    class Staring(Callback):
        def on_start(self, run):
            self.agent = run.agent

        def on_step(self, run):
            before = weights(self.agent)
            time.sleep(0.001)
            assert torch.equal(before, weights(self.agent))

    assert_same_run(train(**OVERLAP, callbacks=[Staring()]).folder, train(**OVERLAP).folder)


@pytest.mark.parametrize("change", ["weights", "hook", "layer"])
def test_what_a_callback_does_to_the_network_reaches_the_acting_side(change):
    class Steering(Callback):
        def on_step(self, run):
            self.run = run  # No copy of the hook's owner can be made.
            head = run.agent.online.advantage
            if run.step != 200:
                return
            if change == "hook":
                head[-1].register_forward_hook(self.favour_one)
                return
            if change == "layer":
                head[-1] = copy.deepcopy(head[-1])
            head[-1].bias.data[1] = 1e4

        def favour_one(self, layer, inputs, values):
            return values + torch.tensor([0, 1e4])

    greedy = {"epsilon_end": 0, "epsilon_steps": 1}
    actions = train(**OVERLAP | greedy, callbacks=[Steering()]).memory.transitions().action
    assert actions[204:].all() and not actions[100:200].all()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_network_may_keep_activations_hook_itself_and_hold_a_scripted_part():
    class Keeping(torch.nn.Module):
        def __init__(self, space):
            super().__init__()
            self.scripted = torch.jit.script(torch.nn.Tanh())
            self.layer = torch.nn.Linear(4, 8)
            self.layer.register_forward_hook(self.keep)

        def keep(self, layer, inputs, outputs):
            self.kept = [outputs]

        def forward(self, obs):
            self.layer(self.scripted(obs))
            return self.kept[0]

    def plain(space):
        return torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Linear(4, 8))

    one, other = (train(**OVERLAP | {"steps": 120}, network=make) for make in (Keeping, plain))
    assert torch.equal(weights(one.agent), weights(other.agent))


@pytest.mark.parametrize("threads", [1, 2])
def test_a_hook_inside_an_update_may_use_the_agent_but_not_log(threads):
    def watch(run):
        def hook(*_):
            seen.append(run.agent.learning_rate)
            if len(seen) >= 20:
                run.log({"rate": seen[-1]})

        run.agent.target.register_forward_hook(hook)

    seen = []
    with pytest.raises(RunError, match="log them in on_step"):
        train(**OVERLAP | {"threads": threads}, callbacks=[At(2, watch)])


def test_a_large_burst_is_held_in_parts(monkeypatch):
    monkeypatch.setattr(overlap, "MOST_BYTES", 600)  # Room for three batches.
    begin = overlap.Learner.begin
    sizes = []
    monkeypatch.setattr(
        overlap.Learner, "begin", lambda *a: (sizes.append(len(a[1].batches)), begin(*a))
    )
    settings = OVERLAP | {"steps": 80, "updates_per_burst": 7, "prioritized": True}
    whole = train(**settings)
    assert sizes == [3, 3, 1] * 8 and whole.summary["updates"] == 56
    assert_same_run(in_legs("CartPole-v1", settings, [64, 80]).folder, whole.folder)


def test_a_preset_overlaps_only_where_nothing_older_is_disturbed():
    Path("old.toml").write_text('env = "ALE/Pong-v5"')
    Path("asks.toml").write_text('extends = "atari"\noverlap = true')
    own = {"network": "my.py:make"}
    assert for_new_run(None, {"env": "ALE/Pong-v5"}).overlap
    assert for_new_run("asks.toml", own).overlap
    assert for_new_run("atari", own | {"overlap": True}).overlap
    assert not for_new_run("old.toml", {}).overlap
    assert not for_new_run("pong-fast", own).overlap
    assert not for_new_run("sb3-atari", {}).overlap


@pytest.mark.parametrize(("rule", "is_shared"), [(None, True), (Cautious, False)])
def test_the_acting_side_runs_the_target_network_for_a_slow_learner(rule, is_shared, monkeypatch):
    forward = QNetwork.forward
    threads = []

    def noting(network, *arguments):
        if not next(network.parameters()).requires_grad:
            threads.append(threading.current_thread())
        elif torch.is_grad_enabled():
            time.sleep(0.05)
        return forward(network, *arguments)

    monkeypatch.setattr(QNetwork, "forward", noting)
    train(**OVERLAP | {"steps": 90}, rule=rule and rule())
    assert len(threads) == 10 and (threading.current_thread() in threads) == is_shared


def test_a_run_keeps_its_own_order_of_events_though_its_preset_has_changed():
    shutil.copytree(FIXTURES / "release-1/cartpole", "run")
    Path("new.toml").write_text("overlap = true\n" + Path("run/config.toml").read_text())
    for steps in (240, 280):
        train(preset="new.toml", out="run", resume=True, steps=steps)
        assert not load("run/config.toml").overlap and summary("run")["steps"] == steps
    with pytest.raises(ConfigError, match="overlap is False"):
        train(out="run", resume=True, overlap=True)


def test_a_published_protocol_is_marked_if_it_overlaps():
    assert protocol_of(load("sb3-atari", overlap=True)) == "sb3-atari overlap=true"
    assert {protocol_of(load("pong-fast", overlap=on)) for on in (True, False)} == {"pong-fast"}
