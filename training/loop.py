"""The training loop: act, remember, learn. All else that happens in a run is a callback."""

from . import schedules
from .envs.player import Episode
from .run import Run
from .schedules import times_due


def train_until_over(run: Run) -> None:
    """Take steps until the run has had all of them, or something stops it."""
    run.notify("on_start")
    while not run.is_over:
        for episode in take_step(run):
            run.notify("on_episode", episode)
        run.notify("on_step")


def take_step(run: Run) -> list[Episode]:
    """Step every copy of the env once, and do what falls due. Returns the episodes that ended."""
    config = run.config
    before = run.step
    after = before + config.num_envs

    epsilon = schedules.epsilon(config, before)
    actions = run.agent.act(run.player.obs, epsilon, mask=run.player.mask, noise=True)
    episodes = run.player.step(actions)  # The env's wrapper puts the transitions in the memory.
    run.counters.step = after

    for _ in range(times_due(config.target_every, before, after)):
        run.agent.update_target()
        run.counters.target_updates += 1

    bursts = times_due(config.update_every, max(before, config.learning_starts), after)
    learn(run, bursts * config.updates_per_burst)
    return episodes


def learn(run: Run, updates: int) -> None:
    """Make that many updates, drawing as many of their batches at once as the source allows."""
    while updates:
        together = min(updates, run.source.most_updates())
        batch = run.source.sample(together, run.step)
        errors = run.agent.learn(batch, together)
        run.source.report(batch, errors)
        run.counters.count_updates(together, run.agent.loss)
        updates -= together
