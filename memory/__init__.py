"""What is remembered: rows, frames, priorities and the file format. Importable without torch."""

from .batch import Batch
from .file import MemoryFileError
from .hindsight import Hindsight
from .priorities import Prioritized
from .replay import ReplayMemory
from .sequences import Sequences

__all__ = ["Batch", "Hindsight", "MemoryFileError", "Prioritized", "ReplayMemory", "Sequences"]
