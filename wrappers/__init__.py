"""How experience gets into a memory: capture, frame stacking and the Atari pipeline."""

from .atari_pipeline import atari
from .entry import capture
from .recording import Step

__all__ = ["Step", "atari", "capture"]
