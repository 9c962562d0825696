"""Drafts with a smaller model that has the same vocabulary. This runs on the decode thread."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from stoker_engine.backend.context import BatchEntry, LlamaContext, Logits
from stoker_engine.scheduling.model_proposer import MAX_BACKLOG, MAX_PASSES
from stoker_engine.scheduling.prefix_cache import PrefixCache, Slot, common_prefix
from stoker_engine.scheduling.sequence import Sequence


@dataclass(eq=False, slots=True)
class _Stream:
    """One sequence as the draft model sees it."""

    tokens: list[int] = field(default_factory=list)
    """The sequence's tokens, without images and without any that the draft model lacks."""
    seen: int = 0
    """How many of the sequence's tokens those come from."""
    slot: Slot | None = None
    draft: list[int] = field(default_factory=list)
    """The tokens that the KV cache holds after the slot's, and that are not yet confirmed."""


class DraftModel:
    """A `Drafter` with a prefix cache of its own, so that it reads a conversation only once."""

    def __init__(
        self,
        context: LlamaContext,
        target: LlamaContext,
        *,
        vocabulary_size: int,
        target_vocabulary_size: int,
        trained_context: int,
    ) -> None:
        self._context, self._target, self._max_threads = context, target, context.threads
        self._cache = PrefixCache(context)
        self._streams: dict[Sequence, _Stream] = {}
        self._size, self._target_size = vocabulary_size, target_vocabulary_size
        self._max_length = min(trained_context or context.cells, context.cells) - MAX_PASSES
        self.max_batch = context.max_batch
        # The other slots hold cached prefixes, and the backups of recurrent state.
        self.max_streams = min(context.slots // 2, self.max_batch // MAX_BACKLOG)

    def warm_up(self) -> None:
        self._context.decode([BatchEntry(0, 0, [0], 1)])
        self._context.truncate(0, 0)

    def backlog(self, sequence: Sequence) -> int:
        stream = self._update(sequence)
        if len(stream.tokens) > self._max_length:
            return 0
        if stream.slot:
            return len(stream.tokens) - len(stream.slot.tokens)
        if len(self._cache.active) == self.max_streams or not stream.tokens:
            return 0
        return len(stream.tokens) - self._cache.match(stream.tokens, sequence.scope).length

    def read(self, sequence: Sequence, count: int) -> None:
        self._read([sequence], count)

    def begin(self, sequences: list[Sequence]) -> dict[Sequence, Logits]:
        return self._read(sequences, MAX_BACKLOG)

    def extend(self, tokens: Mapping[Sequence, int]) -> dict[Sequence, Logits]:
        entries = {}
        for sequence, token in tokens.items():
            stream = self._streams[sequence]
            if (slot := stream.slot) and (stream.draft or self._cache.begin_draft(slot)):
                position = slot.position + len(stream.draft)
                entries[sequence] = BatchEntry(slot.id, position, [token], 1)
                stream.draft.append(token)
        return self._decode(entries)

    def settle(self) -> None:
        for sequence, stream in self._streams.items():
            if stream.draft and stream.slot:
                # The sequence's last token stays unread, because the next draft needs its logits.
                confirmed = self._update(sequence).tokens[len(stream.slot.tokens) : -1]
                accepted = common_prefix(stream.draft, confirmed)
                self._cache.end_draft(stream.slot, stream.draft, accepted)
                stream.draft = []

    def release(self, sequence: Sequence) -> None:
        if (stream := self._streams.pop(sequence, None)) and stream.slot:
            self._cache.release(stream.slot)

    def _update(self, sequence: Sequence) -> _Stream:
        stream = self._streams.setdefault(sequence, _Stream())
        stream.tokens += [each for each in sequence.tokens[stream.seen :] if 0 <= each < self._size]
        stream.seen = len(sequence.tokens)
        return stream

    def _read(self, sequences: list[Sequence], limit: int) -> dict[Sequence, Logits]:
        """Read up to `limit` tokens of each, and return the logits of those that reach the end."""
        reads, cells = [], 0
        for sequence in sequences:
            stream = self._streams[sequence]
            if not stream.slot and len(self._cache.active) < self.max_streams:
                match = self._cache.match(stream.tokens, sequence.scope)
                stream.slot = self._cache.acquire(match, sequence.scope)
            if slot := stream.slot:
                tokens = stream.tokens[len(slot.tokens) : len(slot.tokens) + limit]
                if self._cache.make_room(needed := cells + len(tokens) + MAX_PASSES):
                    is_last = len(slot.tokens) + len(tokens) == len(stream.tokens)
                    reads.append((sequence, slot, tokens, int(is_last)))
                    cells = needed
        self._context.use_threads(min(self._max_threads, self._target.threads))
        logits = self._decode(
            {
                sequence: BatchEntry(slot.id, slot.position, tokens, outputs)
                for sequence, slot, tokens, outputs in reads
            }
        )
        for _, slot, tokens, _ in reads:
            self._cache.extend(slot, tokens)
        return logits

    def _decode(self, entries: dict[Sequence, BatchEntry]) -> dict[Sequence, Logits]:
        # Recurrent memory batches only slots whose ids ascend.
        order = sorted(entries, key=lambda each: entries[each].slot)
        outputs = self._context.decode([entries[each] for each in order]) if order else []
        assert outputs is not None
        pairs = zip(order, outputs, strict=True)
        return {sequence: self._resized(rows[0]) for sequence, rows in pairs if rows}

    def _resized(self, logits: Logits) -> Logits:
        """The sampler expects the target's vocabulary, which may be padded differently."""
        if (missing := self._target_size - self._size) <= 0:
            return logits[: self._target_size]
        return np.concatenate([logits, np.full(missing, -np.inf, np.float32)])
