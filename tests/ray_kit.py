"""A real Ray cluster of two nodes on this machine, with Stoker deployed by `serve run`."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from tests.http_kit import Site


@contextmanager
def cluster(arguments, deployments=(), **variables):
    """Yield the gateway. Nothing here may reach past loopback."""
    with tempfile.TemporaryDirectory(prefix="ray") as folder, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port, home = probe.getsockname()[1], Path(folder)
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
                probe.close()
                command = [Path(sys.executable).with_name("serve"), "run", config, "--non-blocking"]
                subprocess.run([*command, "--address", nodes.address], check=True)
                yield Site(f"http://127.0.0.1:{port}/v1")
            finally:
                ray.shutdown()
                nodes.shutdown()


def replica_states():
    from ray import serve

    application = serve.status().applications.get("default")
    replicas = application and application.deployments.get("Replica")
    return {state: n for state, n in replicas.replica_states.items() if n} if replicas else {}
