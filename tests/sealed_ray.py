"""Import this first, in a new network namespace, to run Ray where it can reach nothing."""

import fcntl
import os
import socket
import struct
import tempfile

assert [name for _, name in socket.if_nameindex()] == ["lo"], "this must have nothing but loopback"
with socket.socket() as probe:
    fcntl.ioctl(probe, 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # Sets the interface up.
scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
os.environ |= {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_TMPDIR": scratch.name,
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
os.environ |= {"RAY_health_check_period_ms": "300", "RAY_health_check_initial_delay_ms": "0"}
NODE = {"num_cpus": 1, "object_store_memory": 10**8, "node_ip_address": "127.0.0.1"}


def new_cluster():
    """One with only a head. `add_node(**NODE)` adds to it."""
    from ray.cluster_utils import Cluster

    return Cluster(initialize_head=True, head_node_args=NODE | {"include_dashboard": False})
