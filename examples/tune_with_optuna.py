"""Tunes the learning rate with Optuna, which prunes a trial whose validations fall behind.

Needs: pip install optuna
"""

import optuna

from relive.training import Callback, train


class Prune(Callback):
    """Reports each validation to Optuna, and ends a trial that falls behind."""

    def __init__(self, trial):
        self.trial = trial

    def on_validation(self, run, score):
        self.trial.report(score, run.step)
        if self.trial.should_prune():
            raise optuna.TrialPruned  # It reaches Optuna unchanged, after a checkpoint.


def objective(trial, steps=8_000):
    result = train(
        "CartPole-v1",
        learning_rate=trial.suggest_float("learning_rate", 1e-5, 1e-1, log=True),
        steps=steps,
        validate_every=steps // 4,
        validation_episodes=10,
        eval_episodes=10,
        callbacks=[Prune(trial)],
        label=f"trial {trial.number}",
        quiet=True,
    )
    return result.summary["score"]


def new_study():
    sampler = optuna.samplers.TPESampler(seed=0)
    pruner = optuna.pruners.MedianPruner(n_startup_trials=2)
    return optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)


if __name__ == "__main__":
    study = new_study()
    study.optimize(objective, n_trials=10)
    print(f"The best was {study.best_params}, with a score of {study.best_value:.1f}.")
