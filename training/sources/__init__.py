"""Where the next batch comes from. Each kind of source extends or wraps the plain one."""

from functools import partial
from typing import Any

from ...configs import Config
from ...memory import ReplayMemory
from .annealed import Annealed
from .augmented import Augmented
from .demonstrations import WithDemonstrations
from .plain import HindsightSource, MemorySource, SequenceSource, Source

__all__ = ["Source", "new_source"]


def new_source(
    config: Config, memories: list[ReplayMemory], space: Any, goal_functions: Any
) -> Source:
    """The source that the settings ask for. A second memory is for demonstrations."""
    make: Any = partial(SequenceSource if config.recurrent else MemorySource, config=config)
    if config.hindsight:
        make = partial(HindsightSource, config=config, functions=goal_functions)
    source = make(memories[0])
    if config.demonstration_share:
        source = WithDemonstrations(source, memories[1], config, make)
    if config.anneal_steps:
        source = Annealed(source, config)
    if config.augment_shift or config.augment_intensity:
        source = Augmented(source, config, space)
    return source
