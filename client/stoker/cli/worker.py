"""`stoker worker`: the bare worker."""

import os
import subprocess
import sys

from stoker import places
from stoker.cli import options
from stoker.supervision.process import worker_command


def worker(
    models: options.Models = None,
    bind: options.Bind = None,
    config: options.ConfigFile = None,
    key: options.WorkerKey = None,
    allow: options.Allow = None,
    insecure: options.Insecure = False,
    offline: options.Offline = False,
    log_level: options.Level = None,
    plugin: options.Plugins = None,
) -> None:
    """Run one worker and no supervisor, for systemd and the like."""
    chosen, endpoint = options.worker_config(
        config, models, bind, key, allow, log_level, plugin, insecure=insecure, offline=offline
    )
    settings = chosen.for_worker(endpoint, places.find_home(), supervised=False)
    arguments, environment = worker_command(settings)
    if os.name == "nt":  # Windows cannot replace a process.
        sys.exit(subprocess.call(arguments, env=environment))
    os.execve(arguments[0], arguments, environment)
