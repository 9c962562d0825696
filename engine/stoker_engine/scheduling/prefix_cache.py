"""Tracks which tokens each of a context's slots holds, so that no prefix is computed twice."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import compress, count
from operator import ne
from typing import NamedTuple, Protocol

from stoker_engine.scheduling import placeholders


class KVCache(Protocol):
    """What the cache needs of a llama.cpp context."""

    slots: int
    cells: int
    max_outputs: int
    can_truncate: bool
    can_roll_back: bool
    """Whether the last batch's tokens can be removed, which recurrent state does not allow."""

    def shortest_prefix(self, slot: int, length: int) -> int: ...
    def copy(self, source: int, target: int, position: int | None) -> bool: ...
    def truncate(self, slot: int, position: int) -> bool: ...


@dataclass(eq=False, slots=True)
class Slot:
    """One of llama.cpp's sequence ids, and the tokens whose KV state it holds."""

    id: int
    scope: str
    tokens: list[int] = field(default_factory=list)
    segments: dict[object, int] = field(default_factory=dict)
    """How many cells it holds of each segment, in order.

    A segment is the cells that one slot computed. A copy of that slot shares those cells.
    """
    is_checkpoint: bool = False
    """A checkpoint is only ever copied, because its state could not be recovered once extended."""
    position: int = 0
    """The position of the next token. An image can take fewer positions than it has tokens."""
    backup: tuple[int, int] | None = None
    """While it holds a draft: the id of a copy of its recurrent state, and that copy's length."""


class PrefixMatch(NamedTuple):
    """The slot that holds the first `length` tokens of a sequence."""

    length: int = 0
    slot: Slot | None = None


def common_prefix(a: list[int], b: list[int]) -> int:
    return next(compress(count(), map(ne, a, b)), min(len(a), len(b)))


def agree_at(a: list[int], b: list[int], index: int) -> bool:
    """A constant-time check. If it fails, `common_prefix` is at most `index`."""
    return index < min(len(a), len(b)) and a[index] == b[index]


def cells_used(slots: Iterable[Slot]) -> int:
    """Count the cells that these slots hold, each shared cell once."""
    longest: dict[object, int] = {}
    for slot in slots:
        for segment, length in slot.segments.items():
            longest[segment] = max(longest.get(segment, 0), length)
    return sum(longest.values())


class PrefixCache:
    """Hands out slots, and keeps released ones until their cells are needed."""

    def __init__(self, kv: KVCache) -> None:
        self._kv = kv
        self._free = list(reversed(range(kv.slots)))
        self._idle: list[Slot] = []  # The least recently used comes first.
        self.active: list[Slot] = []
        self._cells_used = 0
        """Every step needs this, and counting would take time for each cached prefix."""

    def match(self, tokens: list[int], scope: str) -> PrefixMatch:
        """The longest usable prefix. The last token is never in it: its logits are needed."""
        best = PrefixMatch()
        for slot in (*self._idle, *self.active):
            if best.length == len(tokens) - 1:
                break
            if slot.scope != scope or not agree_at(slot.tokens, tokens, best.length):
                continue
            length = min(common_prefix(slot.tokens, tokens), len(tokens) - 1)
            length = placeholders.prefix_outside_tiles(tokens, length)
            if length <= best.length:
                continue
            if length >= self._kv.shortest_prefix(slot.id, len(slot.tokens)):
                best = PrefixMatch(length, slot)
        return best

    def acquire(self, match: PrefixMatch, scope: str) -> Slot:
        """Return a slot for one sequence. It holds the match, or is empty if that copy fails."""
        length, source = match
        if source in self._idle and length == len(source.tokens) and not source.is_checkpoint:
            self._idle.remove(source)
            slot = source
        else:
            slot = self._copy(source, length, scope)
            slot.segments[object()] = 0
        self.active.append(slot)
        return slot

    def extend(self, slot: Slot, tokens: list[int]) -> None:
        self._cells_used += len(tokens)
        slot.tokens += tokens
        slot.position += placeholders.count_positions(tokens)
        slot.segments[next(reversed(slot.segments))] += len(tokens)

    def begin_draft(self, slot: Slot) -> bool:
        """Prepare to decode tokens that may be rejected. Returns false if that is not possible.

        Recurrent state is backed up in a spare slot, which shares it until the next decode.
        llama.cpp's own snapshots would multiply every slot's memory, and few models have them.
        """
        if not self._kv.can_roll_back:
            slot.backup = (spare := self._take_id(), len(slot.tokens))
            if not self._kv.copy(slot.id, spare, None):
                self._drop_backup(slot)
                return False
        return True

    def end_draft(self, slot: Slot, draft: list[int], accepted: int) -> None:
        """Keep the accepted tokens. If any was rejected, recurrent state returns to its backup."""
        if accepted < len(draft) and slot.backup:
            spare, length = slot.backup
            self._kv.truncate(slot.id, 0)
            self._shorten(slot, length if self._kv.copy(spare, slot.id, None) else 0)
        else:
            self.extend(slot, draft[:accepted])
            if accepted < len(draft):
                self._kv.truncate(slot.id, slot.position)
        self._drop_backup(slot)

    def checkpoint(self, slot: Slot) -> None:
        """Keep a copy of the slot, for a KV cache that cannot be truncated to here later."""
        if not any((each.scope, each.tokens) == (slot.scope, slot.tokens) for each in self._idle):
            kept = self._copy(slot, len(slot.tokens), slot.scope)
            kept.is_checkpoint = True
            self._idle.append(kept)
            if not kept.tokens:
                self._evict(kept)

    def insert(self, tokens: list[int], scope: str, restore: Callable[[int], bool]) -> None:
        """Add a saved state if it fits. `restore` loads it into the slot with the given id."""
        could_fit = cells_used(self.active) + len(tokens) <= self._kv.cells
        if could_fit and self.make_room(len(tokens)):
            self._idle.append(slot := self._copy(None, 0, scope))
            slot.tokens, slot.segments = tokens, {object(): len(tokens)}
            self._cells_used += len(tokens)
            slot.position = placeholders.count_positions(tokens)
            slot.is_checkpoint = not self._kv.can_truncate
            if not restore(slot.id):
                self._evict(slot)

    @contextmanager
    def spare_id(self, keep: Slot | None = None) -> Iterator[int]:
        """Lend an empty slot's id, to be returned empty. `keep` is not evicted for it."""
        spare = self._take_id(keep)
        try:
            yield spare
        finally:
            self._free.append(spare)

    def release(self, slot: Slot, *, keep: bool = True) -> None:
        self._drop_backup(slot)
        self.active.remove(slot)
        self._idle.append(slot)
        if not keep or not slot.tokens:
            self._evict(slot)

    def make_room(self, cells: int) -> bool:
        """Evict idle slots until `cells` more fit. False if the active ones leave no room."""
        while self._cells_used + cells > self._kv.cells:
            if not self._idle:
                return False
            self._evict(self._idle[0])
        return True

    def _take_id(self, keep: Slot | None = None) -> int:
        if not self._free:
            self._evict(next(slot for slot in self._idle if slot is not keep))
        return self._free.pop()

    def _drop_backup(self, slot: Slot) -> None:
        if slot.backup:
            self._kv.truncate(slot.backup[0], 0)
            self._free.append(slot.backup[0])
            slot.backup = None

    def _shorten(self, slot: Slot, length: int) -> None:
        slot.position -= placeholders.count_positions(slot.tokens[length:])
        del slot.tokens[length:]
        for segment, held in slot.segments.items():
            slot.segments[segment] = min(held, length)
            length -= slot.segments[segment]
        self._cells_used = cells_used((*self._idle, *self.active))

    def _copy(self, source: Slot | None, length: int, scope: str) -> Slot:
        slot = Slot(self._take_id(keep=source), scope)
        if source is None:
            return slot
        position = source.position - placeholders.count_positions(source.tokens[length:])
        if not self._kv.copy(source.id, slot.id, position if length < len(source.tokens) else None):
            return slot
        if source in self._idle and 2 * length >= len(source.tokens):
            # The source counts as recently used only if at least half of it was copied.
            self._idle.remove(source)
            self._idle.append(source)
        slot.tokens, slot.position = source.tokens[:length], position
        for segment, held in source.segments.items():
            if taken := min(held, length):
                slot.segments[segment] = taken
                length -= taken
        return slot

    def _evict(self, slot: Slot) -> None:
        self._idle.remove(slot)
        self._kv.truncate(slot.id, 0)
        self._free.append(slot.id)
        slot.tokens = []
        self._cells_used = cells_used((*self._idle, *self.active))
