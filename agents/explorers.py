"""Explorers, which turn Q-values into actions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Question(NamedTuple):
    """The choice that an explorer has to make. Its values are worked out only on request."""

    get_values: Callable[[], np.ndarray]
    shape: tuple[int, ...]  # That of the values.
    legal: np.ndarray | None
    needs_values: bool  # Whether `get_values` must be called in any case.


class Explorer:
    """Chooses a run's training actions. Subclass it, write `choose`, and give it to `train`.

    It replaces epsilon-greedy and the random warm-up. Validation and scoring do not use it.

    Examples:
        >>> class Softmax(Explorer):
        ...     def choose(self, values, legal, step, rng):
        ...         return best_legal(values + rng.gumbel(size=values.shape), legal)
    """

    uses_noise = True  # Whether noisy layers draw their noise for the values that it is given.

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        explorer = super().__new__(cls)
        vars(explorer)["made_with"] = (arguments, options)  # A config names it with these.
        return explorer

    def choose(
        self, values: np.ndarray, legal: np.ndarray | None, step: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return the number of an action for each env, counted from 0.

        Args:
            values: The Q-values, of shape (envs, actions).
            legal: Bools of that shape that mark the legal actions, or None if all are legal.
            step: The run's steps so far.
            rng: The generator to draw from, so that a seed repeats the run.
        """
        raise NotImplementedError(f"{type(self).__name__} must define choose")

    def reset(self, ended: np.ndarray) -> None:
        """Forget what belongs to an episode. `ended` has a bool for each env."""

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint should keep: numbers, text, arrays, and lists or dicts."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned, on a resume."""

    def explore(self, question: Question, step: int, rng: np.random.Generator) -> np.ndarray:
        """Call `choose` and check its answer. A built-in explorer may do without the values."""
        get_values, shape, legal, _ = question
        choices = np.asarray(self.choose(get_values(), legal, step, rng))
        is_integer = choices.dtype.kind in "iu" and choices.shape == shape[:-1]
        if not (is_integer and choices.min() >= 0 and choices.max() < shape[-1]):
            raise ValueError(
                f"{type(self).__name__}.choose must return whole numbers below {shape[-1]}, of "
                f"shape {shape[:-1]}, not {choices!r:.80}"
            )
        if legal is not None and not np.take_along_axis(legal, choices[..., None], -1).all():
            raise ValueError(
                f"{type(self).__name__}.choose returned an illegal action. Choose only among "
                "those that `legal` marks."
            )
        return choices


class EpsilonGreedy(Explorer):
    """Acts at random with a chance that may follow the step, and otherwise greedily."""

    def __init__(self, epsilon: float | Callable[[int], float], uses_noise: bool = False) -> None:
        self.epsilon = epsilon
        self.uses_noise = uses_noise

    def explore(self, question: Question, step: int, rng: np.random.Generator) -> np.ndarray:
        """Toss a coin for each env. The network is not asked if all of them act at random."""
        get_values, shape, legal, needs_values = question
        epsilon = self.epsilon(step) if callable(self.epsilon) else self.epsilon
        explores = [draw < epsilon for draw in rng.random(shape[0]).tolist()]
        if all(explores) and not needs_values:
            return random_legal(shape, legal, rng)
        greedy = best_legal(get_values(), legal)
        return (
            np.where(explores, random_legal(shape, legal, rng), greedy) if any(explores) else greedy
        )


def best_legal(values: np.ndarray, legal: np.ndarray | None) -> np.ndarray:
    """Return the number of the legal action with the highest value, along the last axis."""
    return (values if legal is None else np.where(legal, values, -np.inf)).argmax(axis=-1)


def random_legal(
    shape: tuple[int, ...], legal: np.ndarray | None, rng: np.random.Generator
) -> np.ndarray:
    """Return the number of a random legal action, for values of that shape."""
    if legal is None:
        return (rng.random(shape[:-1]) * shape[-1]).astype(np.int64)
    return ((1 + rng.random(legal.shape)) * legal).argmax(axis=-1)
