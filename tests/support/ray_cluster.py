"""Ray nodes on 127.0.0.1 that talk to nothing else.

`ray start --head` will not do: even with the dashboard and usage reporting off, it starts a process that asks the
cloud metadata addresses which cloud it is on. So each node is started here, without that process.
"""

import os
import secrets
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: be 127.0.0.1, and look for no public address
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(16),
}
_SYSTEM_CONFIG = {
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    # A dead node is noticed in seconds.
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 3,
}
_AGENT_PORTS = ("dashboard_agent_listen_port", "metrics_agent_port", "metrics_export_port", "runtime_env_agent_port")


class LocalNode:
    """The head, or with `address` a node that joins it. It has one core, and a cache folder of its own."""

    def __init__(self, folder, address=""):
        self.cache = Path(folder) / ("joined" if address else "head")
        root = str(Path(__file__).parents[2])
        for _ in range(3):  # another program can take a port between its choice and its use
            self.process = subprocess.Popen(
                [sys.executable, __file__, str(folder), address],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env={**os.environ, **ENVIRONMENT, "LLMC_CACHE": str(self.cache), "PYTHONPATH": root},
            )
            if line := self.process.stdout.readline():
                break
            self.process.communicate()
        self.address = line.strip()
        assert self.address.startswith("127.0.0.1:")

    @property
    def family(self):
        own = psutil.Process(self.process.pid)
        return [own, *own.children(recursive=True)]

    def kill(self):
        """As a power cut would."""
        if self.process.poll() is None:
            for process in self.family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.communicate()


def _free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _serve(folder, address):
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class QuietNode(Node):
        def start_api_server(self, **_):
            pass

    settings = {"gcs_address": address} if address else {"_system_config": _SYSTEM_CONFIG}
    parameters = RayParams(
        node_ip_address="127.0.0.1",
        num_cpus=1,
        num_gpus=0,
        resources={"TPU": 0},  # looking for one can ask Google's metadata server
        memory=4 * 2**30,
        object_store_memory=100 * 2**20,
        temp_dir=folder,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        # Left to choose their own ports, Ray's agents must report them within 15 s, which a busy machine can miss.
        **dict(zip(_AGENT_PORTS, _free_ports(len(_AGENT_PORTS)), strict=True)),
        **settings,
    )
    print(QuietNode(parameters, head=not address).gcs_address, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _serve(*sys.argv[1:])
