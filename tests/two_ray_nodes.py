"""Runs a sweep file on a Ray cluster of two nodes, kills one and terminates the other's worker.

Its test starts it in a network namespace. The runs have the wrapper `Held` of
training/studies/study_parts.py, which keeps them in mid-run and names their processes.
"""

import subprocess
import sys
import time
from pathlib import Path

import psutil
from sealed_ray import NODE, new_cluster

cluster = new_cluster()
try:
    doomed = cluster.add_node(**NODE)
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
