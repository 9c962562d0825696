"""Notices when the thread that computes has stopped making progress. Runs on the event loop."""

from stoker_engine.decoding.loop import DecodeLoop

_STALLED_AFTER_SECONDS = 2.0
# Embeddings and images have no cost model, and on a GPU they report only once for each batch.
_ENCODING_FACTOR = 30


class Watchdog:
    """Watches whichever thread holds the compute lock. Waiting for that lock is never a hang.

    Time is counted in ticks and not read from a clock, so that a suspended machine has not hung.
    """

    def __init__(self, decode_loop: DecodeLoop, hang_seconds: float) -> None:
        self._decode_loop, self._hang_seconds = decode_loop, hang_seconds
        self._progress = 0
        self.quiet_seconds = 0.0
        """How long the holder has shown no progress."""
        self.stalled = False
        """Whether the holder is overdue, so that the worker should not be given new work."""
        self.hung = False

    def tick(self, seconds: float) -> None:
        lock, step = self._decode_loop.compute_lock, self._decode_loop.step
        stuck = lock.held and lock.progress == self._progress
        self._progress = lock.progress
        self.quiet_seconds = self.quiet_seconds + seconds if stuck else 0.0
        if step:
            overdue = self.quiet_seconds - step.quiet_seconds
        else:
            overdue = self.quiet_seconds / _ENCODING_FACTOR
        self.stalled = overdue > min(_STALLED_AFTER_SECONDS, self._hang_seconds / 2)
        self.hung = overdue > self._hang_seconds
