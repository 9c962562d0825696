"""Continuous batching: decides which sequences run, which wait, and which are preempted."""

from collections import Counter

from stoker_engine.scheduling.batch_builder import BatchBuilder, TokenBudget
from stoker_engine.scheduling.drafting import DraftCostModel, Verification, suffix_draft
from stoker_engine.scheduling.model_proposer import ModelProposer
from stoker_engine.scheduling.prefix_cache import (
    KVCache,
    PrefixCache,
    PrefixMatch,
    agree_at,
    cells_used,
    common_prefix,
)
from stoker_engine.scheduling.sequence import Sequence, Slice, client_queue_positions

# Each running sequence has this many cells to grow into, or it would soon be preempted again.
_HEADROOM = 32
# A sequence waits for another's prefill only if that saves it this many tokens.
_MIN_SHARED_TOKENS = 8
# How often smaller sequences may be admitted past one that does not fit.
_MAX_OVERTAKES = 16
# Admitting a sequence compares its tokens with the cache. This bounds that work in one step.
_TOKENS_ADMITTED_PER_STEP = 2**18
# A sequence that waits this long behind a higher priority is raised by one rank.
_STEPS_TO_PROMOTE = 512


class Scheduler:
    """Admits one model's sequences to its KV cache, and plans each step."""

    def __init__(self, kv: KVCache, model_proposer: ModelProposer | None = None) -> None:
        self._kv, self._model_proposer = kv, model_proposer
        self._batch_builder = BatchBuilder()
        # The other slots are for the cache, which needs more where it must keep checkpoints.
        self._max_running = kv.slots * 2 // 3 if kv.can_truncate else kv.slots // 2
        self._steps = 0
        self._needs_admission = False
        self.cache = PrefixCache(kv)
        self.waiting: set[Sequence] = set()
        self.running: list[Sequence] = []
        self.preemptions = 0

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)
        sequence.last_step = self._steps
        self._needs_admission = True

    def remove(self, sequence: Sequence, *, keep_cached: bool = True) -> None:
        """This can be repeated. A sequence that is added again reuses what is still cached."""
        self.waiting.discard(sequence)
        if sequence.slot:
            if self._model_proposer:
                self._model_proposer.release(sequence)
            self.running.remove(sequence)
            self.cache.release(sequence.slot, keep=keep_cached)
            sequence.slot, sequence.rolled_back = None, 0
        sequence.waits_for = None
        self._needs_admission = True

    def plan(self, budget: TokenBudget, max_streams: int) -> list[Slice]:
        """Plan a step: one token for each stream, and prompt tokens up to the budget."""
        self._steps += 1
        if self._steps % _STEPS_TO_PROMOTE == 0:
            self._promote()
        if self._needs_admission:
            self._needs_admission = False
            self._admit()
        # A batch has one row of logits for each slot, and each running sequence may need one.
        spare_rows = self._kv.slots - self._max_running
        while True:
            slices = self._batch_builder.build(self.running, budget, max_streams, spare_rows)
            if self.cache.make_room(sum(each.size for each in slices)):
                # Recurrent memory batches only slots whose ids ascend.
                return sorted(slices, key=lambda each: each.slot.id)
            self._preempt(self._preemption_victim())

    def add_drafts(self, slices: list[Slice], costs: DraftCostModel) -> list[Slice]:
        """Add draft tokens to a plan that holds only streams, if they fit without a preemption."""
        # A checkpoint could take window cells that a rejected draft's sequence would need again.
        if any(not each.sequence.is_stream or self._ends_at_checkpoint(each) for each in slices):
            return slices
        drafts, proposer = [suffix_draft(each.sequence) for each in slices], self._model_proposer
        if not proposer and not any(each.tokens for each in drafts):
            return slices
        step = Verification(slices, costs, self._kv.max_outputs)
        drafted = proposer.propose(step, drafts) if proposer else step.with_drafts(drafts)
        if drafted is slices or not self.cache.make_room(sum(each.size for each in drafted)):
            return slices
        return [
            with_draft if with_draft.draft and self.cache.begin_draft(plain.slot) else plain
            for plain, with_draft in zip(slices, drafted, strict=True)
        ]

    def commit(self, slices: list[Slice]) -> None:
        """Record that a step was decoded. Each slice with a draft then needs `accept_draft`."""
        for part in slices:
            sequence, slot = part.sequence, part.slot
            if not sequence.is_stream:
                self._needs_admission = True  # Another sequence may be waiting for this prefix.
            sequence.last_step, sequence.rolled_back = self._steps, 0
            self.cache.extend(slot, part.tokens)
            if self._ends_at_checkpoint(part):
                self.cache.checkpoint(slot)

    def accept_draft(self, part: Slice, count: int) -> None:
        """Keep the first `count` draft tokens in the KV cache, and remove the others."""
        self.cache.end_draft(part.slot, part.draft, count)
        if len(part.slot.tokens) < part.end:
            part.sequence.rolled_back = len(part.tokens) + count

    def _ends_at_checkpoint(self, part: Slice) -> bool:
        return not self._kv.can_truncate and part.end in part.sequence.boundaries

    def _promote(self) -> None:
        best = min((each.rank for each in self.running), default=0)
        for sequence in self.waiting:
            if sequence.rank > best and self._steps - sequence.last_step >= _STEPS_TO_PROMOTE:
                sequence.rank -= 1
                self._needs_admission = True

    def _admit(self) -> None:
        skipped: list[Sequence] = []
        tokens_left = _TOKENS_ADMITTED_PER_STEP
        position = client_queue_positions(
            sorted(self.waiting, key=lambda each: each.arrival), self.running
        )
        for sequence in sorted(position, key=lambda each: (each.rank, position[each])):
            if _still_waits(sequence):
                continue
            if tokens_left <= 0:
                self._needs_admission = True
                return
            if len(self.running) >= self._max_running and not self._preempt_for(sequence):
                return
            match = self.cache.match(sequence.reusable_tokens, sequence.scope)
            if self._waits_for_prefix(sequence, match):
                tokens_left -= len(sequence.tokens)
                continue
            while not (fits := self._fits(sequence, match)) and self._preempt_for(sequence):
                pass
            if not fits:
                if sequence.times_overtaken >= _MAX_OVERTAKES or len(skipped) >= _MAX_OVERTAKES:
                    return
                skipped.append(sequence)
                continue
            for other in skipped:
                other.times_overtaken += 1
            tokens_left -= len(sequence.tokens)
            self.waiting.remove(sequence)
            self.running.append(sequence)
            sequence.slot = self.cache.acquire(match, sequence.scope)
            if sequence.cached_tokens is None:
                sequence.cached_tokens = sequence.computed

    def _waits_for_prefix(self, sequence: Sequence, match: PrefixMatch) -> bool:
        """Whether a running sequence is about to compute much more of this one's prefix."""
        tokens = sequence.tokens
        for other in self.running:
            if other.is_stream or other.rank > sequence.rank or other.scope != sequence.scope:
                continue
            if sequence.scorer not in (None, other.scorer) and sequence.is_scoring:
                continue  # It needs the logits of that prefix too, so it must compute them itself.
            minimum = max(other.computed + 1, match.length + _MIN_SHARED_TOKENS)
            if minimum < len(tokens) and agree_at(other.tokens, tokens, minimum - 1):
                shared = min(common_prefix(other.tokens, tokens), len(tokens) - 1)
                if shared >= minimum:
                    if not other.computed < other.fork_length < shared:
                        other.fork_length = shared
                    sequence.waits_for = (other, other.fork_length)
                    return True
        return False

    def _fits(self, sequence: Sequence, match: PrefixMatch) -> bool:
        shared = match.length if match.slot in self.cache.active else 0
        reserved = sum(each.pending + _HEADROOM for each in self.running)
        needed = cells_used(self.cache.active) + reserved + len(sequence.tokens) - shared
        return needed <= self._kv.cells

    def _preempt_for(self, sequence: Sequence) -> bool:
        """Preempt one sequence of a lower priority, or of a client with more than its share."""
        victim = self._preemption_victim()
        share = Counter(each.client for each in self.running)
        if (victim.rank, share[victim.client]) <= (sequence.rank, share[sequence.client] + 1):
            return False
        self._preempt(victim)
        return True

    def _preemption_victim(self) -> Sequence:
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
        if other.slot and other.computed < other.fork_length == length:
            return True
        sequence.waits_for = None
    return False
