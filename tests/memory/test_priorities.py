import numpy as np
import pytest
import torch

from relive.memory import Prioritized, ReplayMemory


def add(memory, count, stream=0, start=0):
    for obs in range(start, start + count):
        memory.add(obs, None, 1, obs + 1, stream=stream)


def with_errors(errors, capacity=5, alpha=1.0, **options):
    memory = ReplayMemory(
        capacity, prioritized=Prioritized(alpha, beta=1, eps=1e-12), seed=0, **options
    )
    add(memory, len(errors))
    memory.update_priorities(memory.transitions().key, errors)
    return memory


def assert_drawn_with(memory, shares):
    np.testing.assert_allclose(memory.probabilities(), shares, atol=1e-6)
    drawn, keys = memory.sample(50_000).key, memory.transitions().key
    np.testing.assert_allclose([np.mean(drawn == key) for key in keys], shares, atol=0.01)


@pytest.mark.parametrize("capacity", [3, 5, 9, 70])
@pytest.mark.parametrize(("alpha", "shares"), [(1, [0.1, 0.2, 0.7]), (0, [1 / 3] * 3)])
def test_shares(capacity, alpha, shares):
    assert_drawn_with(with_errors([1, 2, 7], capacity, alpha), shares)


def test_a_new_row_gets_the_largest_priority():
    memory = with_errors([1, 16], alpha=0.5)
    add(memory, 1)
    assert_drawn_with(memory, [1 / 9, 4 / 9, 4 / 9])


def test_weights_are_divided_by_the_largest_in_the_batch():
    memory = with_errors([1, 2, 4])
    batch = next(b for b in (memory.sample(2) for _ in range(99)) if b.key.tolist() == [1, 2])
    np.testing.assert_allclose(batch.weight, [1, 0.5])
    assert set(memory.sample(99, beta=0).weight) == {1}


def test_an_error_counts_by_its_size_and_may_be_a_tensor_or_a_scalar():
    memory = with_errors(torch.tensor([[-3.0], [1.0]], requires_grad=True))
    assert_drawn_with(memory, [0.75, 0.25])
    memory.update_priorities(torch.tensor([0, 1]), 2)
    assert_drawn_with(memory, [0.5, 0.5])


def test_rounding_errors_never_add_up():
    memory, rng = with_errors(np.ones(100), capacity=500), np.random.default_rng(0)
    memory.update_priorities(rng.integers(100, size=100_000), 10 ** rng.uniform(-6, 6, 100_000))
    memory.update_priorities(np.arange(100), 1)
    assert_drawn_with(memory, [0.01] * 100)
    assert set(memory.sample(1000).weight) == {1}


def test_a_row_with_no_error_can_still_be_drawn():
    assert_drawn_with(with_errors([0, 0]), [0.5, 0.5])


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_an_error_that_is_not_finite_changes_nothing(bad):
    memory = with_errors([1, 3])
    with pytest.raises(ValueError, match="finite"):
        memory.update_priorities([0, 1], [9, bad])
    assert_drawn_with(memory, [0.25, 0.75])


def test_a_late_update_is_dropped():
    memory = with_errors([1] * 4, capacity=4)
    old_keys = memory.sample(3).key
    add(memory, 4)
    memory.update_priorities([*old_keys, -1, 2**62], 1000)
    assert_drawn_with(memory, [0.25] * 4)


def test_forgotten_keys_reach_no_new_row():
    memory = with_errors([1] * 5, n_step=3, gamma=1)
    add(memory, 2, start=5)
    forgotten = memory.transitions(-2).key
    memory.forget_last(2)
    add(memory, 2, stream=1, start=5)
    memory.update_priorities(forgotten, 1000)
    assert_drawn_with(memory, [0.2] * 5)
    assert memory.transitions().reward.tolist() == [3, 2, 1, 2, 1]


def test_distinct_draws_and_their_weights():
    memory = with_errors([1, 2, 7])
    batches = [memory.sample(2, replace=False) for _ in range(4000)]
    assert all(batch.key[0] != batch.key[1] for batch in batches)
    # Row 0 is drawn first, or second after row 1 or row 2.
    assert np.mean([0 in b.key for b in batches]) == pytest.approx(
        0.1 + 0.2 / 8 + 0.7 / 3, abs=0.03
    )
    assert all(b.weight[b.key.argmin()] == 1 for b in batches)
    assert memory.sample(3, replace=False).weight.tolist() == [1, 1, 1]
