"""The worker's entry point. `stoker.spawn()`, `stoker serve` and `stoker worker` all run this."""

import gc
import os
import sys
import threading

from stoker_engine.process.supervisor_pipe import SupervisorPipe
from stoker_engine.runtime.logs import start_logging
from stoker_protocol.settings import SETTINGS_VARIABLE, WorkerSettings

_STANDBY_NICENESS = 10


def _import_at_low_priority() -> None:
    """Imports are most of a standby's start, which must not slow the active worker's streams."""
    if sys.platform != "win32":
        os.nice(_STANDBY_NICENESS)
    import filelock  # noqa: F401  Otherwise the take-over would import it.

    import stoker_engine.process.worker  # noqa: F401


def main() -> None:
    if SETTINGS_VARIABLE not in os.environ:
        sys.exit("Start the worker with `stoker worker`.")
    settings = WorkerSettings.pop_from(os.environ)
    if settings.check_only:
        from stoker_engine.process.check import check_settings

        sys.exit(check_settings(settings))
    supervisor_pipe = SupervisorPipe() if settings.supervised else None
    start_logging(settings.log_level, settings.log_format)
    # numpy's BLAS is never used, and its idle threads would compete with llama.cpp's.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # The decode thread takes the GIL back after each native call. While another thread is busy
    # in Python, each of those waits lasts this long.
    sys.setswitchinterval(0.0002)

    gc.disable()  # What the imports create lives as long as the process.
    if settings.standby and sys.platform == "linux":
        # A priority cannot be raised again, but on Linux it belongs to one thread.
        (importer := threading.Thread(target=_import_at_low_priority)).start()
        importer.join()
    import asyncio

    import anyio

    from stoker_engine.process.worker import run

    gc.freeze()
    gc.enable()
    # Windows' default loop cannot watch a ZeroMQ socket.
    anyio.run(
        run, settings, supervisor_pipe, backend_options={"loop_factory": asyncio.SelectorEventLoop}
    )


if __name__ == "__main__":
    main()
