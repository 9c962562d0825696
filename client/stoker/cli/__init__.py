"""The `stoker` command line.

Slow imports (rich, prompt_toolkit, gguf and the HTTP server) happen inside the functions that need
them, so that every other command starts quickly.
"""

import os
import sys

_INTERRUPTED = 130  # `ExitCode.INTERRUPTED`, which cannot be imported before Ctrl-C is handled.


def main() -> None:
    try:
        import signal

        # A KeyboardInterrupt inside an import or an exit hook can be swallowed, or become another
        # error. Nothing needs cleaning up before or after the command, so Ctrl-C just exits then.
        original = signal.getsignal(signal.SIGINT)
        exit_now = original if original == signal.SIG_IGN else lambda *_: os._exit(_INTERRUPTED)
        signal.signal(signal.SIGINT, exit_now)
        from stoker.cli.app import run_command

        signal.signal(signal.SIGINT, original)
        try:
            sys.exit(run_command())
        finally:
            signal.signal(signal.SIGINT, exit_now)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
