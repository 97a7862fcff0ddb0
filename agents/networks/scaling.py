"""The statistics that make a network blind to its env's units. They are buffers of the network."""

import numpy as np
import torch
from torch import Tensor, nn

LARGEST_INPUT = 10.0  # In standard deviations.
# Each fit moves the statistics at least this share of the way to those of its batch.
INPUT_RATE = 0.02
VALUE_RATE = 0.1
LEAST_DEVIATION = 0.02  # Of the values, as a share of the largest reward.


# An ensemble's priors have that deviation too, and must outweigh what this many steps cost.
STEPS_OF_COST = 100


class InputScaling(nn.Module):
    """Standardises features. One that has never moved is read as 0, whatever it shows later.

    It works in float64, so that a large offset costs no precision.
    """

    mean: Tensor
    gain: Tensor
    variance: Tensor
    fits: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        for name, value in {"mean": 0, "gain": 1, "variance": 0}.items():
            self.register_buffer(name, torch.full((width,), value, dtype=torch.float64))
        self.register_buffer("fits", torch.zeros((), dtype=torch.int64))

    def forward(self, x: Tensor) -> Tensor:
        return ((x.double() - self.mean) * self.gain).float().clamp(-LARGEST_INPUT, LARGEST_INPUT)

    def is_outdated_by(self, rows: np.ndarray) -> bool:
        """Return whether a feature moves in these rows for the first time."""
        gain = self.gain.numpy(force=True)
        if gain.all():
            return False
        return bool(((rows != self.mean.numpy(force=True)).any(axis=0) & (gain == 0)).any())

    def fit(self, rows: np.ndarray) -> None:
        """Move the statistics towards those of these rows."""
        fits = int(self.fits)
        rate = max(INPUT_RATE, 1 / (fits + 1))
        mean = self.mean.numpy(force=True) if fits else rows[0].astype(np.float64)
        offsets = rows - mean  # They are exactly 0 for a constant feature.
        shift = offsets.mean(axis=0)
        variance = (1 - rate) * (self.variance.numpy(force=True) + rate * shift**2)
        variance += rate * offsets.var(axis=0)
        gain = np.divide(1, np.sqrt(variance), out=np.zeros_like(variance), where=variance > 0)
        for name, value in {
            "mean": mean + rate * shift,
            "variance": variance,
            "gain": gain,
        }.items():
            getattr(self, name).copy_(torch.from_numpy(value))
        self.fits += 1


class ValueScaling(nn.Module):
    """Turns a network's standardised outputs into the user's units (van Hasselt et al. 2016).

    This is Pop-Art: as the statistics move, the last layers are rescaled to keep every value.
    """

    statistics: Tensor  # The mean and deviation of the TD targets, and the largest reward so far.

    def __init__(self, has_priors: bool) -> None:
        super().__init__()
        self._steps_of_cost = STEPS_OF_COST * has_priors
        self.register_buffer("statistics", torch.tensor([0.0, 1.0, 0.0]))

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs * self.statistics[1] + self.statistics[0]

    def standardized(self, outputs: Tensor) -> Tensor:
        """Undo `forward`."""
        return (outputs - self.statistics[0]) / self.statistics[1]

    def standardized_rewards(self, reward: np.ndarray, discount: np.ndarray) -> np.ndarray:
        """Return the rewards that give standardised TD targets from standardised values."""
        mean, deviation, _ = self.statistics.tolist()
        return (reward + (discount - 1) * mean) / deviation

    def is_outdated_by(self, reward: np.ndarray) -> bool:
        """Return whether a reward is far larger than any before."""
        return bool(np.abs(reward).max() > 2 * self.statistics.tolist()[2])

    def fit(self, reward: np.ndarray, td_targets: np.ndarray) -> tuple[float, float]:
        """Move the statistics. Returns the factor and the shift that keep the values."""
        mean, deviation, largest = self.statistics.tolist()
        new_largest = max(largest, np.abs(reward).max().item())
        if not largest:  # Until the first reward, the values have no unit, so none are kept.
            self.statistics.copy_(torch.tensor([0, new_largest or 1, new_largest]))
            return 1.0, 0.0
        offsets = td_targets.astype(np.float64) - mean
        shift = VALUE_RATE * offsets.mean()
        variance = (1 - VALUE_RATE) * deviation**2 + VALUE_RATE * (offsets**2).mean() - shift**2
        costs = -self._steps_of_cost * np.minimum(reward, 0).mean().item()
        new_deviation = max(variance**0.5, LEAST_DEVIATION * new_largest, costs)
        self.statistics.copy_(torch.tensor([mean + shift, new_deviation, new_largest]))
        return deviation / new_deviation, -shift / new_deviation
