"""The `stoker` command. What is slow to import, rich and prompt_toolkit, waits until it is used."""

import signal
import sys


def main() -> None:
    try:
        from stoker.cli.app import run_command

        sys.exit(run_command())
    except KeyboardInterrupt:  # This can come while the commands are still being imported.
        sys.exit(128 + signal.SIGINT)
