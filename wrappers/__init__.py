"""How experience gets into a memory: capture, frame stacking and the Atari pipeline."""

from .atari_pipeline import atari
from .base import Step
from .capturing import capture

__all__ = ["Step", "atari", "capture"]
