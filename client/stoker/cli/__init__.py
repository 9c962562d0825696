"""The `stoker` command. What is slow to import, rich and prompt_toolkit, waits until it is used."""

import os
import sys

_INTERRUPTED = 130


def main() -> None:
    try:
        import signal

        # A KeyboardInterrupt inside an import or an exit hook can be swallowed, or become another
        # error. Nothing needs cleaning up before or after the command, so Ctrl-C just exits then.
        usual = signal.getsignal(signal.SIGINT)
        at_once = usual if usual == signal.SIG_IGN else lambda *_: os._exit(_INTERRUPTED)
        signal.signal(signal.SIGINT, at_once)
        from stoker.cli.app import run_command

        signal.signal(signal.SIGINT, usual)
        try:
            sys.exit(run_command())
        finally:
            signal.signal(signal.SIGINT, at_once)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
