"""Decides which sequences run, and which of their tokens go into the next step."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple, get_args

from stoker_engine.scheduling.cache import Match, Memory, PrefixCache, Slot, cells_of, common_prefix
from stoker_protocol.options import Priority

_RANKS = {priority: rank for rank, priority in enumerate(get_args(Priority))}
_HEADROOM = 32  # Cells kept for each running sequence to grow into, or admission would thrash.
_WORTH_WAITING = 8  # Tokens that another's prefill must save a sequence, for it to wait.
_PATIENCE = 16  # Times that smaller sequences may be admitted past one that does not fit.
_OLDEST_FIRST_EVERY = 4  # Steps. In the others, the shortest prompt goes first.


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]
    client: object
    priority: Priority = "normal"
    checkpoints: set[int] = field(default_factory=set)
    arrival: int = field(default_factory=count().__next__)
    slot: Slot | None = None
    reused: int | None = None
    """How many tokens the cache had when this was first admitted."""
    overtaken: int = 0

    @property
    def computed(self) -> int:
        return len(self.slot.tokens) if self.slot else 0

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed


class Slice(NamedTuple):
    sequence: Sequence
    slot: Slot
    tokens: list[int]
    samples: bool


class Scheduler:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._cache = PrefixCache(memory)
        # The other slots are for the cache, which needs more where it must keep checkpoints.
        self._max_running = memory.slots * 2 // 3 if memory.rewinds else memory.slots // 2
        self._steps = 0
        self._changed = False
        self.waiting: set[Sequence] = set()
        self.running: list[Sequence] = []
        self.preemptions = 0

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)
        self._changed = True

    def remove(self, sequence: Sequence, *, keep_cached: bool = True) -> None:
        """Safe to repeat. A sequence that is added again picks up whatever the cache has kept."""
        self.waiting.discard(sequence)
        if sequence.slot:
            self.running.remove(sequence)
            self._cache.release(sequence.slot, keep=keep_cached)
            sequence.slot = None
        self._changed = True

    def plan(self, budget: int) -> list[Slice]:
        """A token for each sequence that is decoding, and up to `budget` tokens of prompts."""
        self._steps += 1
        if self._changed:
            self._changed = False
            self._admit()
        while True:
            slices = self._slices(budget)
            if self._cache.make_room(sum(len(each.tokens) for each in slices)):
                # Recurrent memory batches only slots whose ids ascend.
                return sorted(slices, key=lambda each: each.slot.id)
            self._preempt(self._least_deserving())

    def commit(self, slices: list[Slice]) -> None:
        """Record that these were decoded."""
        for sequence, slot, tokens, samples in slices:
            self._cache.extend(slot, tokens)
            if not self._memory.rewinds and len(slot.tokens) in sequence.checkpoints:
                self._cache.checkpoint(slot)
            if len(tokens) > 1 or not samples:
                self._changed = True  # Someone may be waiting for this prefix.

    def _slices(self, budget: int) -> list[Slice]:
        if self._steps % _OLDEST_FIRST_EVERY:
            order = sorted(self.running, key=lambda each: (_RANKS[each.priority], each.pending))
        else:
            order = sorted(self.running, key=lambda each: each.arrival)
        slices = []
        for sequence in order:
            assert sequence.slot
            start, end = sequence.computed, len(sequence.tokens)
            if end - start > 1:
                stops = () if self._memory.rewinds else sequence.checkpoints
                end = min(end, start + budget, *(stop for stop in stops if stop > start))
                budget -= end - start
            if end > start:
                tokens = sequence.tokens[start:end]
                slices.append(Slice(sequence, sequence.slot, tokens, end == len(sequence.tokens)))
        return slices

    def _admit(self) -> None:
        passed: list[Sequence] = []
        for sequence in self._in_fair_order():
            if len(self.running) >= self._max_running and not self._displace_for(sequence):
                return
            match = self._cache.match(sequence.tokens)
            if self._waits_for_prefix(sequence, match):
                continue
            while not (fits := self._fits(sequence, match)) and self._displace_for(sequence):
                pass
            if not fits:
                if sequence.overtaken >= _PATIENCE or len(passed) >= _PATIENCE:
                    return
                passed.append(sequence)
                continue
            for other in passed:
                other.overtaken += 1
            self.waiting.remove(sequence)
            self.running.append(sequence)
            sequence.slot = self._cache.acquire(match)
            if sequence.reused is None:
                sequence.reused = sequence.computed

    def _in_fair_order(self) -> list[Sequence]:
        """By priority, and then one from each client in turn, starting with who has least."""
        share = Counter(each.client for each in self.running)
        places = {}
        for sequence in sorted(self.waiting, key=lambda each: each.arrival):
            places[sequence] = (_RANKS[sequence.priority], share[sequence.client])
            share[sequence.client] += 1
        return sorted(places, key=places.__getitem__)

    def _waits_for_prefix(self, sequence: Sequence, match: Match) -> bool:
        """Whether a running sequence is about to compute much more of this one's prefix."""
        for other in self.running:
            if other.pending > 1 and _RANKS[other.priority] <= _RANKS[sequence.priority]:
                shared = min(common_prefix(other.tokens, sequence.tokens), len(sequence.tokens) - 1)
                if shared > other.computed and shared >= match.length + _WORTH_WAITING:
                    other.checkpoints.add(shared)
                    return True
        return False

    def _fits(self, sequence: Sequence, match: Match) -> bool:
        shared = match.length if match.slot in self._cache.active else 0
        promised = sum(each.pending + _HEADROOM for each in self.running)
        needed = cells_of(self._cache.active) + promised + len(sequence.tokens) - shared
        return needed <= self._memory.cells

    def _displace_for(self, sequence: Sequence) -> bool:
        """Preempt one sequence of a lower priority, or of a client with more than its share."""
        victim = self._least_deserving()
        share = Counter(each.client for each in self.running)
        theirs = (_RANKS[victim.priority], share[victim.client])
        if theirs <= (_RANKS[sequence.priority], share[sequence.client] + 1):
            return False
        self._preempt(victim)
        return True

    def _least_deserving(self) -> Sequence:
        share = Counter(each.client for each in self.running)
        return max(
            self.running, key=lambda each: (_RANKS[each.priority], share[each.client], each.arrival)
        )

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.add(sequence)
        self.preemptions += 1
