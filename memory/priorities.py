"""Proportional prioritized replay (Schaul et al. 2016), on a sum tree.

Each node has eight children, which fill one cache line. A parent is always recomputed from its
children, so rounding errors never add up.
"""

from dataclasses import dataclass

import numpy as np

from . import checks
from .compiled import helper, kernel
from .rows import Rows

ROOT = 7  # With the root here, every family of eight starts at a multiple of 8.
LARGEST = 0  # This spare node holds the largest priority, so that one kernel updates both.
LARGEST_ERROR = 1e250  # Leaves room to add up a full memory of them.


@dataclass(frozen=True)
class Prioritized:
    """The settings of prioritized experience replay (Schaul et al. 2016).

    A row is drawn in proportion to `(abs(error) + eps) ** alpha`.

    Attributes:
        alpha: How much the errors matter, from 0 for uniform sampling to 1.
        beta: How much of the resulting bias the importance weights undo, from 0 to 1.
        eps: Keeps a row with no error from never being drawn again.

    Examples:
        >>> from relive.memory import ReplayMemory
        >>> ReplayMemory(1_000, prioritized=Prioritized(alpha=0.5)).prioritized
        Prioritized(alpha=0.5, beta=0.4, eps=1e-06)
    """

    alpha: float = 0.6
    beta: float = 0.4
    eps: float = 1e-6

    def __post_init__(self) -> None:
        for name in ("alpha", "beta", "eps"):
            object.__setattr__(self, name, checks.fraction(name, getattr(self, name)))
        if self.eps < 1e-30:
            raise ValueError("eps must be at least 1e-30, so that every row can still be drawn")


class Priorities:
    """The priority of each slot of a table of rows."""

    def __init__(self, settings: Prioritized, rows: Rows) -> None:
        self.settings = settings
        self._rows = rows
        parents = max(1, -(-(rows.capacity - 1) // 7))
        spare = np.zeros(8 * parents + 16)
        self._tree = spare[-spare.ctypes.data % 64 // 8 :][: 8 * parents + 8]
        self._first_leaf = ROOT + parents
        self.largest = 1.0
        self._known_until = 0

    @property
    def largest(self) -> float:
        """The largest priority so far, which new rows get."""
        return self._tree.item(LARGEST)

    @largest.setter
    def largest(self, value: float) -> None:
        self._tree[LARGEST] = value

    @property
    def nbytes(self) -> int:
        """The bytes of RAM in use."""
        return self._tree.nbytes * self._rows.written_slots // self._rows.capacity

    def values(self) -> np.ndarray:
        """Return the priority in each slot."""
        self.catch_up()
        return self._tree[self._first_leaf :][: self._rows.capacity]

    def catch_up(self) -> None:
        """Give new rows the largest priority so far. Done late, it costs `add` nothing."""
        end = self._rows.next_key
        if self._known_until != end:
            start = max(self._known_until, end - self._rows.capacity)
            _fill(self._tree, self._first_leaf, self._rows.capacity, start, end)
            self._known_until = end

    def assign(self, slots: np.ndarray, values: np.ndarray) -> None:
        """Set priorities after the rows were forgotten or loaded."""
        self._known_until = self._rows.next_key
        _assign(self._tree, slots + self._first_leaf, values)

    def update(self, keys: np.ndarray, errors: np.ndarray) -> None:
        """Set the priorities of those `keys` that are still here, all at once or not at all."""
        self.catch_up()
        alpha = self.settings.alpha
        eps = self.settings.eps
        if not _update(self._tree, self._first_leaf, self._rows.table, keys, errors, alpha, eps):
            raise ValueError(
                f"errors must be finite, not {errors[~(abs(errors) <= LARGEST_ERROR)][0]}. "
                "The loss has probably diverged; no priority was changed."
            )

    def draw(
        self, n: int, beta: float, rng: np.random.Generator, skipped: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draw independently from all but the newest `skipped` rows. Return slots and weights."""
        self.catch_up()
        slots = np.empty(n, np.int64)
        weights = np.empty(n, np.float32)
        arguments = self._tree, self._first_leaf, rng.random(n), beta, slots, weights
        if skipped:
            newest = self._rows.slots(np.arange(len(self._rows) - skipped, len(self._rows)))
            _draw_without(newest + self._first_leaf, *arguments)
        else:
            _draw(*arguments)
        return slots, weights

    def draw_distinct(
        self, n: int, beta: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draw slots one by one from those not yet drawn, and weight each by its chance.

        Think of each row as ringing after an exponential time whose rate is its priority. We take
        the first n. Given the time t of the next ring, a row is among them with chance
        1 - exp(-priority * t) (Cohen and Kaplan 2007, bottom-k sketches).
        """
        self.catch_up()
        state = rng.bit_generator.state
        try:
            uniform = rng.random(n)
            waits = rng.exponential(size=n + 1)
        except BaseException:
            rng.bit_generator.state = state  # An interruption must not leave half a draw.
            raise
        slots = np.empty(n, np.int64)
        priorities = np.empty(n)
        totals = np.empty(n + 1)
        _draw_distinct(self._tree, self._first_leaf, uniform, slots, priorities, totals)
        with np.errstate(divide="ignore", over="ignore"):
            chance = -np.expm1(-priorities * np.sum(waits / totals))
        return slots, ((chance.min() / chance) ** beta).astype(np.float32)


@helper
def _refresh_parent(tree: np.ndarray, node: int) -> int:
    a = node & ~7
    left = (tree[a] + tree[a + 1]) + (tree[a + 2] + tree[a + 3])
    right = (tree[a + 4] + tree[a + 5]) + (tree[a + 6] + tree[a + 7])
    tree[(node >> 3) + 6] = left + right
    return (node >> 3) + 6


@helper
def _set(tree: np.ndarray, node: int, value: float) -> None:
    tree[node] = value
    while node != ROOT:
        node = _refresh_parent(tree, node)


@helper
def _descend(tree: np.ndarray, node: int, mass: float) -> tuple[int, float]:
    """Return the child of `node` in whose share `mass` falls, and how far into that share."""
    first = child = (node - 6) << 3
    total = passed = 0.0
    for i in range(7):  # No early exit: the compiler makes this free of branches.
        total += tree[first + i]
        child += total <= mass
        passed = total if total <= mass else passed
    while tree[child] == 0.0:  # Rounding can carry the mass past the last child in use.
        child -= 1
    return child, mass - passed


@kernel
def _assign(tree: np.ndarray, nodes: np.ndarray, values: np.ndarray) -> None:
    for i in range(len(nodes)):
        _set(tree, nodes[i], values[i])


@kernel
def _fill(tree: np.ndarray, first_leaf: int, capacity: int, start: int, end: int) -> None:
    for key in range(start, end):
        _set(tree, first_leaf + key % capacity, tree[LARGEST])


@kernel
def _update(
    tree: np.ndarray, first_leaf: int, table: np.ndarray,
    keys: np.ndarray, errors: np.ndarray, alpha: float, eps: float,
) -> bool:  # fmt: skip
    """Set the priorities of `keys`. Return False, with none changed, if an error is not finite."""
    for error in errors:
        if not abs(error) <= LARGEST_ERROR:
            return False
    for i in range(len(keys)):
        slot = keys[i] % len(table)
        if keys[i] >= 0 and table[slot].key == keys[i]:
            priority = (abs(errors[i]) + eps) ** alpha
            _set(tree, first_leaf + slot, priority)
            tree[LARGEST] = max(tree[LARGEST], priority)
    return True


@kernel
def _draw(
    tree: np.ndarray, first_leaf: int, mass: np.ndarray, beta: float,
    nodes: np.ndarray, weights: np.ndarray,
) -> None:  # fmt: skip
    """Fill `nodes` with slots and `weights` with their weights, from the uniform `mass`."""
    n = len(mass)
    for i in range(n):
        nodes[i], mass[i] = ROOT, mass[i] * tree[ROOT]
    descending = True
    while descending:  # All draws go down a level together, so that their cache misses overlap.
        descending = False
        for i in range(n):
            if nodes[i] < first_leaf:
                nodes[i], mass[i] = _descend(tree, nodes[i], mass[i])
                descending = True
    smallest = np.inf
    for node in nodes:
        smallest = min(smallest, tree[node])
    for i in range(n):
        weights[i] = np.float32(smallest / tree[nodes[i]]) ** np.float32(beta)
        nodes[i] -= first_leaf


@kernel
def _draw_without(
    hidden: np.ndarray, tree: np.ndarray, first_leaf: int, mass: np.ndarray, beta: float,
    nodes: np.ndarray, weights: np.ndarray,
) -> None:  # fmt: skip
    """Run `_draw` while the nodes `hidden` have no priority. No interruption can come between."""
    priorities = np.empty(len(hidden))
    for i in range(len(hidden)):
        priorities[i] = tree[hidden[i]]
        _set(tree, hidden[i], 0.0)
    _draw(tree, first_leaf, mass, beta, nodes, weights)
    _assign(tree, hidden, priorities)


@kernel
def _draw_distinct(
    tree: np.ndarray, first_leaf: int, uniform: np.ndarray,
    slots: np.ndarray, priorities: np.ndarray, totals: np.ndarray,
) -> None:  # fmt: skip
    """Fill the slots, their priorities, and the total left before each draw and after the last."""
    n = len(uniform)
    for i in range(n):
        node, mass = np.int64(ROOT), uniform[i] * tree[ROOT]
        while node < first_leaf:
            node, mass = _descend(tree, node, mass)
        slots[i], priorities[i], totals[i] = node - first_leaf, tree[node], tree[ROOT]
        _set(tree, node, 0.0)
    totals[n] = tree[ROOT]
    for i in range(n):
        _set(tree, first_leaf + slots[i], priorities[i])
