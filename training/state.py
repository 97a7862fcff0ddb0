"""A run's whole state: a walk over its pieces, each of which has a `state_dict`."""

import functools
import operator
import warnings
from contextlib import suppress
from typing import Any

import torch

from ..agents import inside
from .run import Counters, Run
from .runs import checkpoint


def state_of(run: Run) -> dict[str, Any]:
    """All but the config and the memory."""
    device = run.agent.device
    on_gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    return {
        "seconds": run.seconds,
        "counters": vars(run.counters) | {"loss_sum": float(run.counters.loss_sum)},
        "agent": inside.state_dict(run.agent),
        "torch": {"cpu": torch.get_rng_state(), "cuda": on_gpu},  # For dropout and the like.
        "source": run.source.state_dict(),
        "loop": run.loop.state_dict(),
        "player": run.player.state_dict(),
        "callbacks": {type(callback).__name__: callback.state_dict() for callback in run.callbacks},
    }


def restore(run: Run, saved: checkpoint.Checkpoint) -> None:
    """Bring a new run to where the checkpoint left off."""
    state = saved.state
    for *way, last in saved.lost:
        warnings.warn(f"The checkpoint could not hold {last!r}, so that starts anew.", stacklevel=1)
        with suppress(LookupError, TypeError):
            then, now = (functools.reduce(operator.getitem, way, s) for s in (state, state_of(run)))
            then[last] = now[last]
    with checkpoint.reading(saved.path):
        run.clock_zero -= state["seconds"]
        run.counters = Counters(**state["counters"])
        inside.load_state_dict(run.agent, state["agent"])
        run.source.load_state_dict(state["source"])
        run.loop.load_state_dict(state["loop"])
    for callback in run.callbacks:
        if type(callback).__name__ in state["callbacks"]:
            callback.load_state_dict(state["callbacks"][type(callback).__name__])
    # The envs come after the callbacks, which may own something that they use, such as an opponent.
    run.player.load_state_dict(state["player"])
    torch.set_rng_state(state["torch"]["cpu"])
    if run.agent.device.type == "cuda" and state["torch"]["cuda"] is not None:
        torch.cuda.set_rng_state(state["torch"]["cuda"], run.agent.device)
