"""Run a command against a throwaway Ray cluster of two nodes, which keeps to the loopback.

python plugins/ray/loopback.py opdock conform ray:1/cpu
"""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

QUIET = {
    # Despite its name it holds on Linux too. Without it, Ray swaps 127.0.0.1 for the address that
    # routes to a public name server, and listens on every interface. It is read on import.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # Or the head would report that its reports are off.
    "RAY_AUTH_MODE": "token",
}
"""The variables that keep Ray on the loopback. Every process that imports Ray needs them."""

_TOKEN = secrets.token_hex()  # Ray reads it once in a process, which may join several clusters.

_HOST = """
import sys
from ray.cluster_utils import Cluster

cluster = Cluster()
for _ in range(2):
    cluster.add_node(
        node_ip_address="127.0.0.1",
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        dashboard_agent_listen_port=0,
        num_cpus=0,
        num_gpus=0,
        resources={"TPU": 0},  # Left to itself, Ray would ask a metadata server about a TPU.
    )
print(cluster.address, flush=True)
sys.stdin.read()  # This returns when the parent ends.
"""


@contextlib.contextmanager
def cluster(**added: str) -> Iterator[dict[str, str]]:
    """Gives the variables with which a driver joins it. Its own processes also get `added`."""
    with tempfile.TemporaryDirectory(prefix="", ignore_cleanup_errors=True) as home:
        # Even with usage reports and the dashboard off, the head asks three clouds' metadata
        # servers where it is, unless this file tells it.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        shared = QUIET | {"RAY_AUTH_TOKEN": _TOKEN, "RAY_TMPDIR": home}
        inherited = {name: x for name, x in os.environ.items() if not name.startswith("RAY_")}
        with subprocess.Popen(
            [sys.executable, "-c", _HOST],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=inherited | added | shared | {"HOME": home},
            cwd=home,
            text=True,
        ) as host:
            try:
                assert host.stdout
                if not (address := host.stdout.readline().strip()).startswith("127.0.0.1:"):
                    raise RuntimeError(f"Ray did not start on the loopback: {address!r}")
                yield shared | {"RAY_ADDRESS": address}
            finally:
                _end(psutil.Process(host.pid))


def _end(host: psutil.Process) -> None:
    """Kill this cluster's processes. `ray stop` would end other clusters too."""
    for process in host, *host.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with cluster() as variables:
        sys.exit(subprocess.call(sys.argv[1:], env=os.environ | variables))
