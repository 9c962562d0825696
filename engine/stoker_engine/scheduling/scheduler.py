"""Decides which sequences hold the context's memory, and which wait or are set aside."""

from collections import Counter

from stoker_engine.scheduling.batch_builder import BatchBuilder, TokenBudget, with_drafts
from stoker_engine.scheduling.prefix_cache import (
    KVCache,
    PrefixCache,
    PrefixMatch,
    agree_at,
    cells_used,
    common_prefix,
)
from stoker_engine.scheduling.sequence import Sequence, Slice, client_queue_positions

_HEADROOM = 32  # Cells kept for each running sequence to grow into, or admission would thrash.
_WORTH_WAITING = 8  # Tokens that another's prefill must save a sequence, for it to wait.
_PATIENCE = 16  # Times that smaller sequences may be admitted past one that does not fit.
# Admitting a sequence compares its tokens with the cache. This bounds that work in one step.
_TOKENS_ADMITTED_PER_STEP = 2**18
_PROMOTED_AFTER = 512  # Steps of waiting behind a higher priority.


class Scheduler:
    def __init__(self, memory: KVCache) -> None:
        self._memory = memory
        self._batcher = BatchBuilder()
        # The other slots are for the cache, which needs more where it must keep checkpoints.
        self._max_running = memory.slots * 2 // 3 if memory.can_truncate else memory.slots // 2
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
        sequence.waits_for = None
        self._changed = True

    def plan(self, budget: TokenBudget, seats: int) -> list[Slice]:
        """A token for each stream that has a seat, and a budget's worth of prompts."""
        self._steps += 1
        if self._steps % _PROMOTED_AFTER == 0:
            self._promote()
        if self._changed:
            self._changed = False
            self._admit()
        # A batch has one row of logits for each slot, and each running sequence may need one.
        spare_rows = self._memory.slots - self._max_running
        while True:
            slices = self._batcher.fill(self.running, budget, seats, spare_rows)
            if self.cache.make_room(sum(each.size for each in slices)):
                # Recurrent memory batches only slots whose ids ascend.
                return sorted(slices, key=lambda each: each.slot.id)
            self._preempt(self._least_deserving())

    def add_drafts(self, slices: list[Slice]) -> list[Slice]:
        """Add draft tokens to a plan, if they fit without preempting a sequence."""
        drafted = with_drafts(slices)
        if not any(each.draft for each in drafted):
            return slices
        return drafted if self.cache.make_room(sum(each.size for each in drafted)) else slices

    def commit(self, slices: list[Slice]) -> None:
        """Record that a step was decoded. Each slice with a draft then needs `accept_draft`."""
        for part in slices:
            sequence, slot = part.sequence, part.slot
            sequence.served_at = self._steps
            self.cache.extend(slot, part.tokens)
            if not self._memory.can_truncate and not part.draft and part.end in sequence.stops:
                self.cache.checkpoint(slot)
            if len(part.tokens) > 1 or not part.samples:
                self._changed = True  # Another sequence may be waiting for this prefix.

    def accept_draft(self, part: Slice, count: int) -> None:
        """Keep the first `count` draft tokens in the KV cache, and remove the others."""
        self.cache.extend(part.slot, part.draft[:count])
        if count < len(part.draft):
            self._memory.truncate(part.slot.id, part.slot.position)

    def _promote(self) -> None:
        best = min((each.rank for each in self.running), default=0)
        for sequence in self.waiting:
            if sequence.rank > best and self._steps - sequence.served_at >= _PROMOTED_AFTER:
                sequence.rank -= 1
                self._changed = True

    def _admit(self) -> None:
        passed: list[Sequence] = []
        allowance = _TOKENS_ADMITTED_PER_STEP
        place = client_queue_positions(
            sorted(self.waiting, key=lambda each: each.arrival), self.running
        )
        for sequence in sorted(place, key=lambda each: (each.rank, place[each])):
            if _still_waits(sequence):
                continue
            if allowance <= 0:
                self._changed = True
                return
            if len(self.running) >= self._max_running and not self._displace_for(sequence):
                return
            match = self.cache.match(sequence.reusable_tokens, sequence.scope)
            if self._waits_for_prefix(sequence, match):
                allowance -= len(sequence.tokens)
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
            allowance -= len(sequence.tokens)
            self.waiting.remove(sequence)
            self.running.append(sequence)
            sequence.slot = self.cache.acquire(match, sequence.scope)
            if sequence.reused is None:
                sequence.reused = sequence.computed

    def _waits_for_prefix(self, sequence: Sequence, match: PrefixMatch) -> bool:
        """Whether a running sequence is about to compute much more of this one's prefix."""
        tokens = sequence.tokens
        for other in self.running:
            if other.pending <= 1 or other.rank > sequence.rank or other.scope != sequence.scope:
                continue
            if sequence.scorer not in (None, other.scorer) and sequence.is_scoring:
                continue  # It needs the logits of that prefix too, so it must compute them itself.
            least = max(other.computed + 1, match.length + _WORTH_WAITING)
            if least < len(tokens) and agree_at(other.tokens, tokens, least - 1):
                shared = min(common_prefix(other.tokens, tokens), len(tokens) - 1)
                if shared >= least:
                    if not other.computed < other.branch < shared:
                        other.branch = shared
                    sequence.waits_for = (other, other.branch)
                    return True
        return False

    def _fits(self, sequence: Sequence, match: PrefixMatch) -> bool:
        shared = match.length if match.slot in self.cache.active else 0
        promised = sum(each.pending + _HEADROOM for each in self.running)
        needed = cells_used(self.cache.active) + promised + len(sequence.tokens) - shared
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


def _still_waits(sequence: Sequence) -> bool:
    """Whether the prefix that a sequence waits for is still being computed."""
    if sequence.waits_for:
        other, length = sequence.waits_for
        if other.slot and other.computed < other.branch == length:
            return True
        sequence.waits_for = None
    return False
