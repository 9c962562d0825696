"""Decides when a load may evict the models whose memory it needs.

Models that do not fit together share the memory in time slices, which are long enough that loading
takes a small part of the time. When a model's slice is over, it is drained: it finishes its running
requests and admits no new ones.
"""

import time

from stoker_engine.pool.entry import PoolEntry

_MIN_SLICE_SECONDS = 2.0
_SLICE_PER_LOAD_SECOND = 5
# An idle model is kept this long, because a client's next request often follows closely.
_LINGER_SECONDS = 0.25
# A request releases its model just after its reply, so the release can come this long after the
# same client's next request has arrived.
_RELEASE_SECONDS = 0.05
_FIRST_DRAIN_TIMEOUT, _MAX_DRAIN_TIMEOUT = 5.0, 30.0


class PendingEviction:
    """One load's wait for the memory of other models, which are called its victims."""

    def __init__(self, owner: object) -> None:
        """`owner` is the client that asked for the load."""
        self._owner = owner
        self._started_at = time.monotonic()
        self._draining: list[PoolEntry] = []
        self._drain_timeout = _FIRST_DRAIN_TIMEOUT
        self._drain_deadline = self._started_at + self._drain_timeout
        self.next_deadline = self._drain_deadline
        """When `update` must be called again, even if nothing in the pool has changed."""

    def update(self, victims: list[PoolEntry]) -> bool:
        """Drain the victims whose slice is over, and return whether all can be evicted now."""
        now = time.monotonic()
        self._drain([entry for entry in victims if _slice_end(entry) <= now])
        times = [self._evictable_at(entry) for entry in victims if not entry.users]
        if len(times) == len(victims) and max(times, default=now) <= now:
            return True
        if now >= self._drain_deadline:
            # A very long answer must not keep other requests off its model indefinitely.
            for entry in self._draining:
                entry.admit_waiting()
            self._drain_timeout = min(2 * self._drain_timeout, _MAX_DRAIN_TIMEOUT)
            self._drain_deadline = now + self._drain_timeout
        times += [*map(_slice_end, victims), self._drain_deadline]
        self.next_deadline = min(each for each in times if each > now)
        return False

    def preempt_users(self) -> None:
        """Ask the requests on the draining models to release them, where they can."""
        for entry in self._draining:
            for preempt in list(entry.preempt_callbacks):
                preempt()

    def close(self) -> None:
        self._drain([])

    def _drain(self, entries: list[PoolEntry]) -> None:
        """Drain exactly these entries, and let the others admit requests again."""
        for entry in entries:
            entry.drained_by.add(self)
        for entry in set(self._draining).difference(entries):
            entry.drained_by.remove(self)
            if not entry.drained_by:
                entry.admit_waiting()
        self._draining = entries

    def _evictable_at(self, idle: PoolEntry) -> float:
        # Do not linger if the model's last user is the client that now asks for another model.
        switched_models = (
            idle.last_user is self._owner and idle.used_at < self._started_at + _RELEASE_SECONDS
        )
        return min(idle.used_at + (0 if switched_models else _LINGER_SECONDS), _slice_end(idle))


def _slice_end(entry: PoolEntry) -> float:
    return entry.loaded_at + max(_MIN_SLICE_SECONDS, _SLICE_PER_LOAD_SECOND * entry.load_seconds)
