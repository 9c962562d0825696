"""Decides when a sequence's KV state is saved to disk, and when it is restored."""

import hashlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from stoker_engine.decoding.disk_cache import DiskCache, DiskEntry, State
from stoker_engine.models.model import GenerativeModel
from stoker_engine.scheduling.prefix_cache import Slot
from stoker_engine.scheduling.sequence import Sequence

_MIN_TOKENS_TO_RESTORE = 32
_MIN_TOKENS_TO_SAVE = 64
_MIN_TOKENS_TO_SAVE_IN_MID_ANSWER = 128
# An unfinished answer is saved once computing its unsaved tokens again would take this long.
_MAX_REPLAY_SECONDS = 0.6
# A state is copied whole, so it may be at most this many times as long as the part that is of use.
_MAX_COPY_RATIO = 16
# An agent repeats its whole chat in each request. This is the most of it that a restart may lose.
_MAX_UNSAVED_SHARE_AT_BOUNDARY = 0.04


class DiskHit(NamedTuple):
    """A state on disk that holds the first `length` tokens of a sequence."""

    sequence: Sequence
    entry: DiskEntry
    length: int


class KVOffloader:
    """Moves KV state between a model's context and the disk cache. Runs on the decode thread."""

    def __init__(self, disk: DiskCache, post: Callable[[Callable[[], object]], None]) -> None:
        """`post` runs a function on the decode thread, between steps."""
        self._disk = disk
        self._post = post
        self._restoring: dict[tuple[GenerativeModel, DiskEntry], list[Callable[[], object]]] = {}

    def search(self, model: GenerativeModel, sequences: list[Sequence]) -> list[DiskHit]:
        """Find the states that may be worth restoring. Any thread may call this."""
        hits: dict[DiskEntry, DiskHit] = {}
        for sequence in sequences:
            length, entry = self._disk.find(_key(model, sequence), sequence.reusable_tokens[:-1])
            sequence.saved_tokens = length
            if entry and length >= max(
                _MIN_TOKENS_TO_RESTORE, len(entry.tokens) // _MAX_COPY_RATIO
            ):
                hit = DiskHit(sequence, entry, length)
                hits[entry] = max(hit, hits.get(entry, hit), key=lambda each: each.length)
        return list(hits.values())

    def start_restore(
        self, model: GenerativeModel, hit: DiskHit, on_done: Callable[[], object]
    ) -> bool:
        """Start to read a state. Returns False if it adds too little to what is in memory."""
        sequence, entry, length = hit
        gain = length - model.scheduler.cache.match(sequence.tokens, sequence.scope).length
        if gain < max(_MIN_TOKENS_TO_RESTORE, len(entry.tokens) // (4 * _MAX_COPY_RATIO)):
            return False
        waiting = self._restoring.setdefault((model, entry), [])
        waiting.append(on_done)
        if len(waiting) == 1:
            finish = partial(self._finish_restore, model, entry, sequence.scope)
            self._disk.read(entry, lambda state: self._post(partial(finish, state)))
        return True

    def save(
        self, model: GenerativeModel, sequence: Sequence, slot: Slot, *, at_boundary: bool
    ) -> None:
        """Save the slot's state if enough of it is new.

        A boundary is a place from which a later prompt may continue, such as the end of a message.
        """
        length = len(slot.tokens)
        if at_boundary:
            minimum = max(_MIN_TOKENS_TO_SAVE, int(length * _MAX_UNSAVED_SHARE_AT_BOUNDARY))
        else:
            minimum = max(_MIN_TOKENS_TO_SAVE_IN_MID_ANSWER, length // _MAX_COPY_RATIO)
        if (unsaved := length - sequence.saved_tokens) < minimum:
            return
        replay_seconds = model.cost_model.expected_seconds(unsaved, length)
        if not at_boundary and replay_seconds < _MAX_REPLAY_SECONDS:
            return
        key, context = _key(model, sequence), model.context
        sequence.saved_tokens, _ = self._disk.find(key, slot.tokens)
        if length - sequence.saved_tokens >= minimum:
            sequence.saved_tokens = length
            if self._disk.accepts(context.state_size(slot.id)):
                shortest = context.shortest_saved_prefix(length)
                self._disk.write(key, slot.tokens, shortest, context.save(slot.id))

    def cancel_restores(self, model: object) -> None:
        """The model is about to be freed, so nothing may be restored into it."""
        self._restoring = {
            key: waiting for key, waiting in self._restoring.items() if key[0] is not model
        }

    def _finish_restore(
        self, model: GenerativeModel, entry: DiskEntry, scope: str, state: State | None
    ) -> None:
        waiting = self._restoring.pop((model, entry), [])
        if waiting and state is not None:
            restore = partial(model.context.restore, state=state)
            model.scheduler.cache.insert(entry.tokens.tolist(), scope, restore)
        for on_done in waiting:
            on_done()


def _key(model: GenerativeModel, sequence: Sequence) -> bytes:
    return hashlib.sha256(f"{model.state_format} {sequence.scope}".encode()).digest()
