"""A real Ray cluster of two nodes on this machine, with Stoker deployed by `serve run`."""

import json
import os
import random
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

from tests.http_kit import GatewayClient
from tests.kit import eventually


@contextmanager
def cluster(arguments, deployments=(), **variables):
    """Yield a client of Ray's HTTP proxy. Its `direct` is a client of the ingress's own port."""
    with tempfile.TemporaryDirectory(prefix="ray") as folder:
        home, (port, own_port) = Path(folder), _free_ports(2)
        http = {"http": {"address": f"127.0.0.1:{own_port}"}}
        arguments = arguments | {"config": arguments.get("config", {}) | http}
        # Without this file, Ray asks the clouds' metadata services where it runs.
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        variables |= {"HOME": folder, "STOKER_HOME": folder, "RAY_TMPDIR": folder}
        variables |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        application = {
            "import_path": "stoker.ray:build",
            "args": arguments,
            "deployments": [*deployments],
        }
        proxy = {"proxy_location": "HeadOnly", "http_options": {"host": "127.0.0.1", "port": port}}
        (config := home / "serve.yaml").write_text(
            json.dumps(proxy | {"applications": [application]})
        )
        with patch.dict(os.environ, variables):
            import ray
            from ray.cluster_utils import Cluster

            nodes = Cluster()
            try:
                for _ in range(2):
                    nodes.add_node(num_cpus=1, object_store_memory=10**8, include_dashboard=False)
                ray.init(nodes.address, log_to_driver=False)
                command = [Path(sys.executable).with_name("serve"), "run", config, "--non-blocking"]
                subprocess.run([*command, "--address", nodes.address], check=True)
                ingress = GatewayClient(f"http://127.0.0.1:{port}/v1")
                ingress.direct = GatewayClient(f"http://127.0.0.1:{own_port}/v1")
                eventually(lambda: _is_ready(ingress), 180)
                yield ingress
            finally:
                ray.shutdown()
                nodes.shutdown()


def _free_ports(count):
    """Pick ports below the ephemeral range, so that Ray cannot take them before they are bound."""
    free = []
    while len(free) < count:
        port = random.randrange(20_000, 30_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            free += {port} - set(free)
    return free


def _is_ready(ingress):
    with suppress(ConnectionError):
        return ingress.fetch("/ready").status == 200


def replica_states():
    from ray import serve

    application = serve.status().applications.get("default")
    replicas = application and application.deployments.get("Replica")
    return {state: n for state, n in replicas.replica_states.items() if n} if replicas else {}
