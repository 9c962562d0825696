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

from tests.http_kit import Site
from tests.kit import eventually


@contextmanager
def cluster(arguments, deployments=(), **variables):
    """Yield Ray's proxy, with the ingress's own port as `direct`. All stays on loopback."""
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
        served = {"proxy_location": "HeadOnly", "http_options": {"host": "127.0.0.1", "port": port}}
        (config := home / "serve.yaml").write_text(
            json.dumps(served | {"applications": [application]})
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
                site = Site(f"http://127.0.0.1:{port}/v1")
                site.direct = Site(f"http://127.0.0.1:{own_port}/v1")
                eventually(lambda: _is_ready(site), 180)
                yield site
            finally:
                ray.shutdown()
                nodes.shutdown()


def _free_ports(count):
    """Below the range that the system hands out, as Ray opens many before it takes these."""
    free = []
    while len(free) < count:
        port = random.randrange(20_000, 30_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            free += {port} - set(free)
    return free


def _is_ready(site):
    with suppress(ConnectionError):
        return site.fetch("/ready").status == 200


def replica_states():
    from ray import serve

    application = serve.status().applications.get("default")
    replicas = application and application.deployments.get("Replica")
    return {state: n for state, n in replicas.replica_states.items() if n} if replicas else {}
