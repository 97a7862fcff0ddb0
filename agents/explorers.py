"""Explorers, which turn Q-values into actions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Question(NamedTuple):
    """The choice that an explorer has to make. Its values are worked out only on request."""

    get_values: Callable[..., np.ndarray]  # It may be given an ensemble's member for each env.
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
            values: The Q-values, of shape (envs, actions). If each part of an action has its own
                head, they are (envs, parts, choices), and the result is (envs, parts).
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
        explores = rng.random(shape[:-1]) < epsilon
        count = np.count_nonzero(explores)
        if count == explores.size and not needs_values:
            return random_legal(shape, legal, rng)
        greedy = best_legal(get_values(), legal)
        if not count:
            return greedy
        return np.where(explores, random_legal(shape, legal, rng), greedy)


class Persistent(Explorer):
    """Holds each random action for n steps, with odds of 1/n² (Dabney et al. 2021).

    Only every other env does so, since some tasks need many different actions in a row.
    Each part of an action explores by itself. With an ensemble, one member plays each episode
    (Osband et al. 2016).
    """

    def __init__(self, epsilon: Callable[[int], float], longest: int, ensemble: int) -> None:
        self.epsilon = epsilon
        self._ensemble = ensemble
        odds = 1 / np.arange(1, longest + 1) ** 2
        self._chances = np.cumsum(odds / odds.sum())[:-1]
        # For each env: its held choices, the steps left for each, and its member or -1.
        self._state: dict[str, np.ndarray] = {}

    def explore(self, question: Question, step: int, rng: np.random.Generator) -> np.ndarray:
        """Go on with the held actions, begin some new ones, and otherwise act greedily."""
        get_values, shape, legal, _ = question
        if not self._state:
            self._state = {name: np.zeros(shape[:-1], np.int64) for name in ("held", "left")}
            self._state["members"] = np.full(shape[0], -1)
        held, left, members = (self._state[name] for name in ("held", "left", "members"))
        if legal is not None:
            left *= np.take_along_axis(legal, held[..., None], -1)[..., 0]
        begins = (rng.random(left.shape) < self.epsilon(step)) & (left == 0)
        if count := np.count_nonzero(begins):
            held[begins] = random_legal(shape, legal, rng)[begins]
            left[begins] = 1 + self._chances.searchsorted(rng.random(count))
            left[1::2] = begins[1::2]
        if self._ensemble and (is_new := members < 0).any():
            members[is_new] = rng.integers(self._ensemble, size=is_new.sum())
        is_held = left > 0
        left -= is_held
        values = get_values(members) if self._ensemble else get_values()
        return np.where(is_held, held, best_legal(values, legal))

    def reset(self, ended: np.ndarray) -> None:
        if self._state:
            self._state["left"][ended] = 0
            self._state["members"][ended] = -1

    def state_dict(self) -> dict[str, Any]:
        return {name: array.copy() for name, array in self._state.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = state


class RandomOpenings(EpsilonGreedy):
    """Also begins each episode with up to `longest` random actions, for varied positions."""

    def __init__(self, epsilon: Callable[[int], float], longest: int) -> None:
        super().__init__(epsilon, uses_noise=True)
        self._longest = longest
        self._left = np.zeros(0, np.int64)  # For each env, or -1 until its next episode's is drawn.

    def explore(self, question: Question, step: int, rng: np.random.Generator) -> np.ndarray:
        """Act at random in the envs that are still in their openings."""
        is_new = self._left < 0
        self._left[is_new] = rng.integers(self._longest + 1, size=is_new.sum())
        is_opening = self._left > 0
        self._left -= is_opening
        choices = super().explore(question, step, rng)
        choices[is_opening] = random_legal(question.shape, question.legal, rng)[is_opening]
        return choices

    def reset(self, ended: np.ndarray) -> None:
        self._left = np.where(ended, -1, self._left if len(self._left) else 0)

    def state_dict(self) -> dict[str, Any]:
        return {"left": self._left.copy()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._left = state["left"]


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
