"""Runs a sweep file on a Ray cluster of two nodes, kills one and terminates the other's worker.

Its test starts it in a network namespace. The runs have the wrapper `Held` of
training/studies/study_parts.py, which keeps them in mid-run and names their processes.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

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

from ray.cluster_utils import Cluster  # noqa: E402

node = {"num_cpus": 1, "object_store_memory": 10**8, "node_ip_address": "127.0.0.1"}
cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
try:
    doomed = cluster.add_node(**node)
    Path("hold").touch()
    command = [sys.executable, "-m", "relive.training.cli", "sweep", sys.argv[1], "--out=out"]
    with subprocess.Popen([*command, f"--ray={cluster.address}"]) as sweep:
        while len(list(Path().glob("*.held"))) < 2:
            assert sweep.poll() is None
            time.sleep(0.05)
        Path("hold").unlink()
        [raylet] = cluster.head_node.all_processes["raylet"]
        on_head = psutil.Process(raylet.process.pid).children(recursive=True)
        [worker] = [process for process in on_head if Path(f"{process.pid}.held").exists()]
        worker.terminate()
        cluster.remove_node(doomed, allow_graceful=False)
finally:
    cluster.shutdown()
sys.exit(sweep.returncode)
