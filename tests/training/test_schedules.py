import numpy as np
import pytest

from relive.configs import Config
from relive.training import schedules


def test_schedules():
    def epsilons(steps, **settings):
        config = Config(epsilon_end=0.2, epsilon_steps=100, **{"learning_starts": 0} | settings)
        return [schedules.epsilon(config, step) for step in steps]

    assert epsilons([0, 50, 100, 999]) == pytest.approx([1, 0.6, 0.2, 0.2])
    assert epsilons([0, 100], epsilon_decay="exponential") == pytest.approx([1, 0.2 + 0.8 / np.e])
    assert epsilons([50, 100], epsilon_delay=50) == pytest.approx([1, 0.6])
    assert epsilons([49, 50], learning_starts=50) == pytest.approx([1, 0.6])
    assert epsilons([0, 50], learning_starts=99, random_warmup=False, epsilon_start=0.6) == (
        pytest.approx([0.6, 0.4])
    )
    assert [schedules.times_due(10, 25, after) for after in (3, 29, 30, 50)] == [0, 0, 1, 3]
    config = Config(learning_starts=100, beta_steps=300)
    assert [schedules.beta(config, step) for step in (0, 200, 999)] == pytest.approx([0.4, 0.7, 1])
