"""Joining a Ray cluster, or starting one on this machine."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .errors import RunError

LOCAL = "local"  # Ray's own word for a new cluster on this machine.
LOCAL_STORE_BYTES = 2**30


@contextmanager
def connected(address: str, local_cpus: int | None = None) -> Iterator[Any]:
    """The module `ray`, connected to `address`. An earlier connection is used, and kept."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        import ray
    except ModuleNotFoundError:
        raise RunError("--actors and --ray need a package: pip install 'relive-rl[ray]'") from None
    if ray.is_initialized():
        yield ray
        return
    options: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
    if address == LOCAL:
        options |= {"num_cpus": local_cpus, "object_store_memory": LOCAL_STORE_BYTES}
        options |= {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    ours = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address=address, **options)
    except (ConnectionError, ValueError) as error:
        raise RunError(f"cannot reach a Ray cluster at {address}: {error}") from None
    try:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, ours)  # Ray's handler would exit with no checkpoint.
        yield ray
    finally:
        ray.shutdown()
