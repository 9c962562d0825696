"""Decides which sequences hold the context's memory, and which wait or are set aside."""

from collections import Counter

from stoker_engine.scheduling.batcher import Batcher, Budget
from stoker_engine.scheduling.cache import Match, Memory, PrefixCache, cells_of, common_prefix
from stoker_engine.scheduling.sequence import Sequence, Slice, places

_HEADROOM = 32  # Cells kept for each running sequence to grow into, or admission would thrash.
_WORTH_WAITING = 8  # Tokens that another's prefill must save a sequence, for it to wait.
_PATIENCE = 16  # Times that smaller sequences may be admitted past one that does not fit.
_PROMOTED_AFTER = 512  # Steps of waiting behind a higher priority.


class Scheduler:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._batcher = Batcher()
        # The other slots are for the cache, which needs more where it must keep checkpoints.
        self._max_running = memory.slots * 2 // 3 if memory.rewinds else memory.slots // 2
        self._steps = 0
        self._changed = False
        self.cache = PrefixCache(memory)
        self.waiting: set[Sequence] = set()
        self.running: list[Sequence] = []
        self.preemptions = 0

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)
        sequence.served_at = self._steps
        self._changed = True

    def remove(self, sequence: Sequence, *, keep_cached: bool = True) -> None:
        """Safe to repeat. A sequence that is added again picks up whatever the cache has kept."""
        self.waiting.discard(sequence)
        if sequence.slot:
            self.running.remove(sequence)
            self.cache.release(sequence.slot, keep=keep_cached)
            sequence.slot = None
        self._changed = True

    def plan(self, budget: Budget, seats: int) -> list[Slice]:
        """A token for each stream that has a seat, and a budget's worth of prompts."""
        self._steps += 1
        if self._steps % _PROMOTED_AFTER == 0:
            self._promote()
        if self._changed:
            self._changed = False
            self._admit()
        while True:
            slices = self._batcher.fill(self.running, budget, seats)
            if self.cache.make_room(sum(each.size for each in slices)):
                # Recurrent memory batches only slots whose ids ascend.
                return sorted(slices, key=lambda each: each.slot.id)
            self._preempt(self._least_deserving())

    def commit(self, part: Slice, guessed: int = 0) -> None:
        """Record that a slice was decoded, and that this many of its draft's tokens were right."""
        sequence, slot = part.sequence, part.slot
        sequence.served_at = self._steps
        self.cache.extend(slot, part.tokens + part.draft[:guessed])
        if guessed < len(part.draft):
            self._memory.cut(slot.id, slot.position)
        if not self._memory.rewinds and len(slot.tokens) in sequence.stops:
            self.cache.checkpoint(slot)
        if len(part.tokens) > 1 or not part.samples:
            self._changed = True  # Someone may be waiting for this prefix.

    def _promote(self) -> None:
        best = min((each.rank for each in self.running), default=0)
        for sequence in self.waiting:
            if sequence.rank > best and self._steps - sequence.served_at >= _PROMOTED_AFTER:
                sequence.rank -= 1
                self._changed = True

    def _admit(self) -> None:
        passed: list[Sequence] = []
        place = places(sorted(self.waiting, key=lambda each: each.arrival), self.running)
        for sequence in sorted(place, key=lambda each: (each.rank, place[each])):
            if len(self.running) >= self._max_running and not self._displace_for(sequence):
                return
            match = self.cache.match(sequence.tokens, sequence.scope)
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
            sequence.slot = self.cache.acquire(match, sequence.scope)
            if sequence.reused is None:
                sequence.reused = sequence.computed

    def _waits_for_prefix(self, sequence: Sequence, match: Match) -> bool:
        """Whether a running sequence is about to compute much more of this one's prefix."""
        for other in self.running:
            if other.pending > 1 and other.rank <= sequence.rank and other.scope == sequence.scope:
                shared = min(common_prefix(other.tokens, sequence.tokens), len(sequence.tokens) - 1)
                if shared > other.computed and shared >= match.length + _WORTH_WAITING:
                    if not other.computed < other.branch < shared:
                        other.branch = shared
                    return True
        return False

    def _fits(self, sequence: Sequence, match: Match) -> bool:
        shared = match.length if match.slot in self.cache.active else 0
        promised = sum(each.pending + _HEADROOM for each in self.running)
        needed = cells_of(self.cache.active) + promised + len(sequence.tokens) - shared
        return needed <= self._memory.cells

    def _displace_for(self, sequence: Sequence) -> bool:
        """Preempt one sequence of a lower priority, or of a client with more than its share."""
        victim = self._least_deserving()
        share = Counter(each.client for each in self.running)
        if (victim.rank, share[victim.client]) <= (sequence.rank, share[sequence.client] + 1):
            return False
        self._preempt(victim)
        return True

    def _least_deserving(self) -> Sequence:
        share = Counter(each.client for each in self.running)
        return max(self.running, key=lambda each: (each.rank, share[each.client], each.arrival))

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.add(sequence)
        self.preemptions += 1
