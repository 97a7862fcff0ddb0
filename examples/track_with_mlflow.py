"""Sends a run's settings and metrics to MLflow, in the local folder mlruns.

Needs: pip install mlflow-skinny. The comments give the same for Weights & Biases.
"""

import dataclasses
import os
from pathlib import Path

import mlflow

from relive.training import Callback, train


class Track(Callback):
    """Sends each line of metrics to MLflow, and keeps the same MLflow run on a resume."""

    def __init__(self):
        self.run_id = None

    def on_start(self, run):
        settings = dataclasses.asdict(run.config)
        # wandb.init(project="relive", config=settings)
        is_new = self.run_id is None
        self.run_id = mlflow.start_run(self.run_id).info.run_id
        if is_new:
            mlflow.log_params(settings)

    def on_log(self, run, line):
        numbers = {name: value for name, value in line.items() if isinstance(value, int | float)}
        # wandb.log(numbers, step=run.step)
        mlflow.log_metrics(numbers, step=run.step)

    def on_end(self, run):
        mlflow.log_metric("score", run.summary["score"])
        mlflow.end_run()

    def state_dict(self):
        return {"run_id": self.run_id}  # So a resumed run goes on in the same MLflow run.

    def load_state_dict(self, state):
        self.run_id = state["run_id"]


if __name__ == "__main__":
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"  # MLflow would otherwise want a database.
    mlflow.set_tracking_uri(Path("mlruns").resolve().as_uri())
    train("CartPole-v1", steps=4_000, eval_episodes=10, callbacks=[Track()])
