"""Decides when a prefix goes to disk, and when one comes back. Runs on the decode thread."""

import hashlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from stoker_engine.decoding.disk_cache import DiskCache, DiskEntry, State
from stoker_engine.models.model import GenerativeModel
from stoker_engine.scheduling.prefix_cache import Slot
from stoker_engine.scheduling.sequence import Sequence

_WORTH_READING = 32
_WORTH_WRITING = 64
_WORTH_WRITING_IN_MID_ANSWER = 128
_SECONDS_AT_RISK = 0.6  # An answer is written once replaying its new tokens would take this long.
_SHARE = 16  # A state is moved whole, so at least one part in this many must be of use.


class DiskHit(NamedTuple):
    """A state on disk that holds the first `length` tokens of a sequence."""

    sequence: Sequence
    entry: DiskEntry
    length: int


class KVOffloader:
    def __init__(self, disk: DiskCache, command: Callable[[Callable[[], object]], None]) -> None:
        """`command` runs a function on the decode thread, between steps."""
        self._disk = disk
        self._command = command
        self._reading: dict[tuple[GenerativeModel, DiskEntry], list[Callable[[], object]]] = {}

    def search(self, model: GenerativeModel, sequences: list[Sequence]) -> list[DiskHit]:
        """Find the states that may be worth reading. Any thread may call this."""
        hits: dict[DiskEntry, DiskHit] = {}
        for sequence in sequences:
            length, entry = self._disk.find(_key(model, sequence), sequence.reusable_tokens[:-1])
            sequence.saved = length
            if entry and length >= max(_WORTH_READING, len(entry.tokens) // _SHARE):
                hit = DiskHit(sequence, entry, length)
                hits[entry] = max(hit, hits.get(entry, hit), key=lambda each: each.length)
        return list(hits.values())

    def recall(self, model: GenerativeModel, hit: DiskHit, then: Callable[[], object]) -> bool:
        """If the disk has more of a prefix than memory does, start to read it, and call `then`."""
        sequence, entry, length = hit
        gain = length - model.scheduler.cache.match(sequence.tokens, sequence.scope).length
        if gain < max(_WORTH_READING, len(entry.tokens) // (4 * _SHARE)):
            return False
        waiting = self._reading.setdefault((model, entry), [])
        waiting.append(then)
        if len(waiting) == 1:
            adopt = partial(self._adopt, model, entry, sequence.scope)
            self._disk.read(entry, lambda state: self._command(partial(adopt, state)))
        return True

    def keep(
        self, model: GenerativeModel, sequence: Sequence, slot: Slot, *, landmark: bool
    ) -> None:
        """A landmark is where a later prompt may branch off, such as the end of a message."""
        length = len(slot.tokens)
        least = max(_WORTH_WRITING if landmark else _WORTH_WRITING_IN_MID_ANSWER, length // _SHARE)
        if (unsaved := length - sequence.saved) < least:
            return
        if not landmark and model.cost_model.expected_seconds(unsaved, length) < _SECONDS_AT_RISK:
            return
        key, context = _key(model, sequence), model.context
        sequence.saved, _ = self._disk.find(key, slot.tokens)
        if length - sequence.saved >= least:
            sequence.saved = length
            if self._disk.accepts(context.state_size(slot.id)):
                shortest = context.shortest_prefix(slot.id, length)
                self._disk.write(key, slot.tokens, shortest, context.save(slot.id))

    def forget(self, model: object) -> None:
        """The model is about to be freed, so nothing may be restored into it."""
        self._reading = {key: each for key, each in self._reading.items() if key[0] is not model}

    def _adopt(
        self, model: GenerativeModel, entry: DiskEntry, scope: str, state: State | None
    ) -> None:
        waiting = self._reading.pop((model, entry), [])
        if waiting and state is not None:
            restore = partial(model.context.restore, state=state)
            model.scheduler.cache.adopt(entry.tokens.tolist(), scope, restore)
        for then in waiting:
            then()


def _key(model: GenerativeModel, sequence: Sequence) -> bytes:
    return hashlib.sha256(f"{model.state_format} {sequence.scope}".encode()).digest()
