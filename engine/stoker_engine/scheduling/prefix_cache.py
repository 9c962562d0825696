"""Tracks which tokens each of a context's slots holds, so that no prefix is computed twice."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import compress, count
from operator import ne
from typing import NamedTuple, Protocol

from stoker_engine.scheduling import placeholders


class KVCache(Protocol):
    """What the cache needs of a llama.cpp context."""

    slots: int
    cells: int
    can_truncate: bool

    def shortest_prefix(self, slot: int, length: int) -> int: ...
    def copy(self, source: int, target: int) -> None: ...
    def truncate(self, slot: int, position: int) -> bool: ...


@dataclass(eq=False, slots=True)
class Slot:
    id: int
    scope: str
    tokens: list[int] = field(default_factory=list)
    runs: dict[object, int] = field(default_factory=dict)
    """How many cells it holds of each run, in order. A copy shares its source's cells."""
    is_checkpoint: bool = False
    position: int = 0
    """The next token's. An image can take fewer positions than it has tokens."""


class PrefixMatch(NamedTuple):
    length: int = 0
    slot: Slot | None = None


def common_prefix(a: list[int], b: list[int]) -> int:
    return next(compress(count(), map(ne, a, b)), min(len(a), len(b)))


def agree_at(a: list[int], b: list[int], index: int) -> bool:
    """A test in constant time that `common_prefix` can be longer than `index`."""
    return index < min(len(a), len(b)) and a[index] == b[index]


def cells_used(slots: Iterable[Slot]) -> int:
    longest: dict[object, int] = {}
    for slot in slots:
        for run, length in slot.runs.items():
            longest[run] = max(longest.get(run, 0), length)
    return sum(longest.values())


class PrefixCache:
    def __init__(self, memory: KVCache) -> None:
        self._memory = memory
        self._free = list(reversed(range(memory.slots)))
        self._idle: list[Slot] = []  # The least recently used comes first.
        self.active: list[Slot] = []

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
            if length >= self._memory.shortest_prefix(slot.id, len(slot.tokens)):
                best = PrefixMatch(length, slot)
        return best

    def acquire(self, match: PrefixMatch, scope: str) -> Slot:
        """Give a sequence a slot of its own that holds the match, or at worst nothing."""
        length, source = match
        if source in self._idle and length == len(source.tokens) and not source.is_checkpoint:
            self._idle.remove(source)
            slot = source
        else:
            slot = self._copy(source, length, scope)
            slot.runs[object()] = 0
        self.active.append(slot)
        return slot

    def extend(self, slot: Slot, tokens: list[int]) -> None:
        slot.tokens += tokens
        slot.position += placeholders.count_positions(tokens)
        slot.runs[next(reversed(slot.runs))] += len(tokens)

    def checkpoint(self, slot: Slot) -> None:
        """Keep the slot's present state, for memory that cannot be cut back to it later."""
        if not any((each.scope, each.tokens) == (slot.scope, slot.tokens) for each in self._idle):
            kept = self._copy(slot, len(slot.tokens), slot.scope)
            kept.is_checkpoint = True
            self._idle.append(kept)

    def adopt(self, tokens: list[int], scope: str, restore: Callable[[int], bool]) -> None:
        """Take in a state from elsewhere, if it fits. `restore` puts it in a slot, by id."""
        could_fit = cells_used(self.active) + len(tokens) <= self._memory.cells
        if could_fit and self.make_room(len(tokens)):
            self._idle.append(slot := self._copy(None, 0, scope))
            slot.tokens, slot.runs = tokens, {object(): len(tokens)}
            slot.position = placeholders.count_positions(tokens)
            slot.is_checkpoint = not self._memory.can_truncate
            if not restore(slot.id):
                self._evict(slot)

    def release(self, slot: Slot, *, keep: bool = True) -> None:
        self.active.remove(slot)
        self._idle.append(slot)
        if not keep or not slot.tokens:
            self._evict(slot)

    def make_room(self, cells: int) -> bool:
        """Evict idle slots until `cells` more fit. False if the active ones leave no room."""
        while cells_used((*self._idle, *self.active)) + cells > self._memory.cells:
            if not self._idle:
                return False
            self._evict(self._idle[0])
        return True

    def _copy(self, source: Slot | None, length: int, scope: str) -> Slot:
        if not self._free:
            self._evict(next(slot for slot in self._idle if slot is not source))
        slot = Slot(self._free.pop(), scope)
        if source is None:
            return slot
        self._memory.copy(source.id, slot.id)
        position = source.position - placeholders.count_positions(source.tokens[length:])
        if length < len(source.tokens) and not self._memory.truncate(slot.id, position):
            self._memory.truncate(slot.id, 0)
            return slot
        if source in self._idle and 2 * length >= len(source.tokens):
            # Sharing a few opening tokens is no use of the rest.
            self._idle.remove(source)
            self._idle.append(source)
        slot.tokens, slot.position = source.tokens[:length], position
        for run, held in source.runs.items():
            if taken := min(held, length):
                slot.runs[run] = taken
                length -= taken
        return slot

    def _evict(self, slot: Slot) -> None:
        self._idle.remove(slot)
        self._memory.truncate(slot.id, 0)
        self._free.append(slot.id)
        slot.tokens = []
