import numba
import numpy as np

from relive.memory.compiled import helper, vectorized


def test_a_helper_adds_in_order_whoever_compiles_it_first():
    @helper
    def in_order(values):
        total = np.float32(0)
        for i in range(len(values)):
            total += values[i]
        return total

    @vectorized
    def in_any_order(values):
        return in_order(values)

    values = np.array([2**24] + [1] * 999, np.float32)  # Added in order, each 1 is rounded away.
    assert numba.njit(lambda values: in_any_order(values))(values) == 2**24
