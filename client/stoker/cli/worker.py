"""`stoker worker`: the bare worker."""

import os
import signal
import subprocess
import sys
from typing import Annotated

import msgspec
from typer import Option

from stoker.cli import options
from stoker.config import paths
from stoker.supervision.process import module_command, worker_command


def worker(
    models: options.Models = None,
    bind: options.Bind = None,
    config: options.ConfigFile = None,
    key: options.WorkerKey = None,
    allow: options.Allow = None,
    insecure: options.Insecure = False,
    offline: options.Offline = False,
    log_level: options.Level = None,
    log_format: options.Format = None,
    plugin: options.Plugins = None,
    print_settings: Annotated[bool, Option("--print-settings", hidden=True)] = False,
) -> None:
    """Run one worker and no supervisor, for systemd and the like."""
    chosen = options.worker_config(
        config, models, bind, key, allow, plugin, insecure=insecure, offline=offline
    )
    options.apply_logging(chosen, log_level, log_format)
    settings = chosen.for_worker(
        chosen.endpoint, paths.find_home(), supervised=False, reloading=print_settings
    )
    if print_settings:
        sys.stdout.buffer.write(msgspec.json.encode(settings))
        return
    again = [*module_command("stoker")[0], *sys.argv[1:], "--print-settings"]
    settings = msgspec.structs.replace(settings, print_settings=again)
    arguments, environment = worker_command(settings)
    if sys.platform == "win32":  # Windows cannot replace a process.
        sys.exit(subprocess.call(arguments, env=environment))
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Until the worker has its own handler.
    os.execve(arguments[0], arguments, environment)
