"""When models do not fit together, they take turns: long enough that loading is a small part."""

import time

from stoker_engine.pool.entry import PoolEntry

_SHORTEST_TURN = 2.0
_LOADS_IN_A_TURN = 5
_LINGER = 0.25  # A client's next request often follows its last within this time.
_FIRST_PATIENCE, _MOST_PATIENCE = 5.0, 30.0


class Claim:
    """One load's wait for other models' memory."""

    def __init__(self, owner: object) -> None:
        self._owner = owner
        self._closed: list[PoolEntry] = []
        self._patience = _FIRST_PATIENCE
        self._pressed_at = time.monotonic()

    def press(self, victims: list[PoolEntry]) -> bool:
        """Whether they can all leave now. Those whose turn is over take no new requests."""
        now = time.monotonic()
        self.close()
        if now - self._pressed_at > self._patience:
            # An answer that goes on and on must not keep other requests off its model for ever.
            self._pressed_at, self._patience = now, min(2 * self._patience, _MOST_PATIENCE)
            return False
        self._closed = [each for each in victims if _had_its_turn(each, now)]
        for entry in self._closed:
            entry.closed_by.add(self)
            for ask in list(entry.yielders):
                ask()
        return all(not each.users and self._is_done(each, now) for each in victims)

    def close(self) -> None:
        for entry in self._closed:
            entry.closed_by.discard(self)

    def _is_done(self, entry: PoolEntry, now: float) -> bool:
        resting = now - entry.used_at > _LINGER
        return resting or entry in self._closed or entry.last_user is self._owner


def _had_its_turn(entry: PoolEntry, now: float) -> bool:
    return now - entry.loaded_at > max(_SHORTEST_TURN, _LOADS_IN_A_TURN * entry.load_seconds)
