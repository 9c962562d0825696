"""Runs another program in a command's place, with the same terminal."""

import signal
import subprocess
from collections.abc import Mapping


def run_in_foreground(arguments: list[str], environment: Mapping[str, str] | None = None) -> int:
    """Return the program's exit code, which for a signal is 128 plus its number, as in a shell."""
    # The terminal sends Ctrl-C to the program too, which decides whether to end.
    signal.signal(signal.SIGINT, lambda *_: None)
    with subprocess.Popen(arguments, env=environment) as child:
        signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    return child.returncode if child.returncode >= 0 else 128 - child.returncode
