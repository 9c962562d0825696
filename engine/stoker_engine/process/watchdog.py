"""Notices when the thread that computes has stopped making progress. Runs on the event loop."""

from stoker_engine.decoding.loop import DecodeLoop
from stoker_engine.decoding.step import Step
from stoker_engine.runtime.host import other_threads_sleep

_STALLED_AFTER_SECONDS = 2.0
# Embeddings and images have no cost model, and on a GPU they report only once for each batch.
_ENCODING_FACTOR = 30
# A step on the CPU in which nothing runs has hung after this many times its expected duration, plus
# this part of `hang_seconds`, which allows for a plugin's blocking calls.
_BLOCKED_FACTOR, _BLOCKED_SHARE = 3, 0.2


class Watchdog:
    """Watches whichever thread holds the compute lock. Waiting for that lock is never a hang.

    Time is counted in ticks and not read from a clock, so that a suspended machine has not hung.
    """

    def __init__(self, decode_loop: DecodeLoop, hang_seconds: float) -> None:
        self._decode_loop, self._hang_seconds = decode_loop, hang_seconds
        self._progress = 0
        self._blocked_seconds = 0.0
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
        is_deadlocked = self._is_deadlocked(step if stuck else None, seconds)
        self.hung = is_deadlocked or overdue > self._hang_seconds

    def _is_deadlocked(self, step: Step | None, seconds: float) -> bool:
        """A step that is only slow, on a loaded or swapping machine, has a thread that is awake.

        That does not hold on a GPU, whose driver sleeps while it waits or compiles a shader.
        """
        if not (step and step.model.context.on_cpu and other_threads_sleep()):
            self._blocked_seconds = 0.0
            return False
        self._blocked_seconds += seconds
        allowance = max(_BLOCKED_SHARE * self._hang_seconds, _STALLED_AFTER_SECONDS)
        return self._blocked_seconds > _BLOCKED_FACTOR * step.expected_seconds + allowance
