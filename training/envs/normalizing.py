"""One set of statistics for Gymnasium's normalising wrappers, across all copies of an env.

Each copy updates its own statistics at every step, as Gymnasium wrote it. Whenever the run has
grown by a hundredth, what they have seen is pooled and handed back to all of them. That works the
same when the copies are in other processes.
"""

from itertools import takewhile
from typing import Any

import gymnasium as gym
import numpy as np

from ..errors import EnvError
from .layers import layers_of

ATTRIBUTES: dict[Any, str] = {
    gym.wrappers.NormalizeObservation: "obs_rms",
    gym.wrappers.NormalizeReward: "return_rms",
}
STEPS_PER_POOLING = 100  # Divides the steps so far.
# A table for each normalising wrapper, outermost first: its attribute, mean, var and count.
Statistics = list[dict[str, Any]]


class Normalizers:
    """The normalising wrappers of one copy of an env.

    A resume replays the copy's open episode, which has to be normalised as it was the first time.
    So this keeps a `history`: the statistics as the episode began, and each pooled set since.
    """

    def __init__(self, env: gym.Env) -> None:
        self._layers = [
            (layer, attribute)
            for layer in layers_of(env)
            for kind, attribute in ATTRIBUTES.items()
            if isinstance(layer, kind)
        ]
        outer = takewhile(lambda layer: not _normalizes(layer), layers_of(env))
        is_last = not any(_changes_observations(layer) for layer in outer)
        self._epsilons = [
            layer.epsilon for layer in layers_of(env) if _normalizes(layer) and is_last
        ]
        self._were_updating = [layer.update_running_mean for layer, _ in self._layers]
        self._reward_layers = [layer for layer, name in self._layers if name == "return_rms"]
        self._history: dict[str, Any] = {"pooled": {}}
        self._script: dict[str, Any] | None = None
        self._steps = 0

    def __bool__(self) -> bool:
        return bool(self._layers)

    def statistics(self) -> Statistics:
        """Return this copy's own."""
        return [{"of": name} | vars(getattr(layer, name)) for layer, name in self._layers]

    def epsilons(self) -> list[float]:
        """Return that of each `NormalizeObservation`, or none if a wrapper follows them."""
        return self._epsilons

    def pass_through(self) -> None:
        """Leave observations as the env gave them, for a user's own rule."""
        self.freeze()
        for layer, name in self._layers:
            if name == "obs_rms":
                ones = np.ones_like(layer.obs_rms.mean)
                _fill(layer.obs_rms, {"mean": 0 * ones, "var": ones - layer.epsilon, "count": 1})

    def take(self, statistics: Statistics) -> None:
        """Replace this copy's statistics."""
        self._history["pooled"][self._steps] = statistics
        self._set(statistics)

    def freeze(self, statistics: Statistics | None = None) -> None:
        """Normalise observations by these statistics, or by the copy's own, and update none."""
        statistics = self.statistics() if statistics is None else statistics
        theirs = [table for table in statistics if table["of"] == "obs_rms"]
        ours = [layer.obs_rms for layer, name in self._layers if name == "obs_rms"]
        if [np.shape(table["mean"]) for table in theirs] != [rms.mean.shape for rms in ours]:
            raise EnvError(_unlike_training(len(theirs), len(ours)))
        for rms, table in zip(ours, theirs, strict=True):
            _fill(rms, table)
        for layer, _ in self._layers:
            layer.update_running_mean = False

    def thaw(self) -> None:
        """Undo the freezing."""
        for (layer, _), was_updating in zip(self._layers, self._were_updating, strict=True):
            layer.update_running_mean = was_updating

    def history(self) -> dict[str, Any]:
        """Return what `follow` needs to repeat the open episode."""
        return self._history

    def follow(self, history: dict[str, Any] | None) -> None:
        """Repeat `history` in the episode that has its seed, until this is called with None."""
        self._script = history

    def before_reset(self, seed: int | None) -> None:
        """Begin the history of a new episode."""
        if self._script and self._script["seed"] == seed:
            self._set(self._script["start"])
            for layer, total in zip(self._reward_layers, self._script["returns"], strict=True):
                layer.discounted_reward = total
        returns = [np.copy(layer.discounted_reward) for layer in self._reward_layers]
        self._history = {"seed": seed, "start": self.statistics(), "returns": returns, "pooled": {}}
        self._steps = -1

    def after_call(self) -> None:
        """Count a reset or a step, and repeat a pooling that followed it the first time."""
        self._steps += 1
        is_replaying = self._script and self._script["seed"] == self._history["seed"]
        if self._script and is_replaying and self._steps in self._script["pooled"]:
            self.take(self._script["pooled"][self._steps])

    def _set(self, statistics: Statistics) -> None:
        for (layer, name), table in zip(self._layers, statistics, strict=True):
            _fill(getattr(layer, name), table)


def _normalizes(layer: Any) -> bool:
    return isinstance(layer, gym.wrappers.NormalizeObservation)


def _changes_observations(layer: Any) -> bool:
    return isinstance(layer, gym.ObservationWrapper | gym.wrappers.FrameStackObservation)


def _unlike_training(then: int, now: int) -> str:
    return (
        f"the agent was trained behind {then} NormalizeObservation wrappers, and this env has "
        f"{now}, or has them on other shapes. Wrap it as in training."
    )


def _fill(rms: Any, table: dict[str, Any]) -> None:
    rms.mean = np.array(table["mean"], np.float64)
    rms.var = np.array(table["var"], np.float64)
    rms.count = float(table["count"])


class SharedStatistics:
    """Pools the statistics of all copies in a vector env of `Adapter`s, or of none."""

    def __init__(self, copies: Any) -> None:
        self._copies = copies
        self._pooled: Statistics = self._call("statistics")[0] if copies else []
        self._next_clock = 0
        self.pooled_at = -1  # The clock of the last pooling.
        if self._pooled:
            self.replace(self._pooled)

    def __bool__(self) -> bool:
        return bool(self._pooled)

    def _call(self, method: str, *arguments: Any) -> Any:
        return self._copies.call("call_normalizers", method, *arguments)

    def current(self) -> Statistics:
        """Return what all copies have seen so far, as JSON holds it. Asking changes nothing."""
        pooled = self._pool() if self._pooled else []
        return [{key: np.asarray(value).tolist() for key, value in t.items()} for t in pooled]

    def replace(self, statistics: Statistics) -> None:
        """Give every copy these statistics."""
        self._pooled = statistics
        self._call("take", statistics)

    def adopt(self, statistics: Statistics) -> None:
        """Go on from those of an earlier run's observations, which its weights depend on."""
        theirs = [table for table in statistics if table["of"] == "obs_rms"]
        ours = [table for table in self._pooled if table["of"] == "obs_rms"]
        if [np.shape(t["mean"]) for t in theirs] != [np.shape(t["mean"]) for t in ours]:
            raise EnvError(_unlike_training(len(theirs), len(ours)))
        if theirs:
            self.replace([theirs.pop(0) if t["of"] == "obs_rms" else t for t in self._pooled])

    def share_if_due(self, clock: int) -> None:
        """Pool the statistics, if it is time.

        `clock` counts the steps of the whole vector.
        """
        if self._pooled and clock >= self._next_clock:
            self._next_clock = clock + 1 + clock // STEPS_PER_POOLING
            self.replace(self._pool())
            self.pooled_at = clock

    def _pool(self) -> Statistics:
        by_wrapper = zip(self._pooled, *self._call("statistics"), strict=True)
        return [_pooled(common, copies) for common, *copies in by_wrapper]

    def state_dict(self) -> dict[str, Any] | None:
        """Return what a resume needs, or None if there are no normalising wrappers."""
        if not self._pooled:
            return None
        histories = list(self._call("history"))
        return {"pooled": self._pooled, "next_clock": self._next_clock, "histories": histories}

    def begin_replay(self, state: dict[str, Any] | None) -> None:
        """Let each copy repeat its history, as the player replays its actions."""
        if state:
            self._pooled = state["pooled"]
            self._next_clock = state["next_clock"]
            self._call("take", self._pooled)
            self._copies.set_attr("history_to_follow", state["histories"])

    def end_replay(self) -> None:
        """Let the copies see new steps from here on."""
        if self._pooled:
            self._call("follow", None)


def _pooled(common: dict[str, Any], copies: list[dict[str, Any]]) -> dict[str, Any]:
    """Join the statistics of all copies.

    Every copy began with `common`, which must count once. Sums are taken about its mean.
    """
    extra = len(copies) - 1
    centre = np.asarray(common["mean"], np.float64)
    count = sum(copy["count"] for copy in copies) - extra * common["count"]
    shift = sum(copy["count"] * (copy["mean"] - centre) for copy in copies) / count
    squares = sum(copy["count"] * (copy["var"] + (copy["mean"] - centre) ** 2) for copy in copies)
    squares = squares - extra * common["count"] * np.asarray(common["var"], np.float64)
    variance = np.maximum(squares / count - shift**2, 0)
    return {"of": common["of"], "mean": centre + shift, "var": variance, "count": count}
