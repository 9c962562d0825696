"""Drafts with a model's own multi-token prediction head. This runs on the decode thread.

The head can read only the tokens whose hidden states the model has just computed, and a cached
prefix has none. So it reads a sequence with gaps, and numbers the positions without them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from stoker_engine.backend.context import BatchEntry, LlamaContext, Logits
from stoker_engine.backend.mtp import HiddenState, MtpContext, MtpEntry
from stoker_engine.scheduling.model_proposer import MAX_BACKLOG, MAX_PASSES
from stoker_engine.scheduling.sequence import Sequence

_MAX_UNREAD_STATES = 256  # Older ones are dropped, which bounds the memory and the catch-up.


@dataclass(eq=False, slots=True)
class _Stream:
    """What the head has read of one of the model's slots, and what it has yet to read."""

    start: int
    """The model's position of the first of `states`."""
    states: list[HiddenState] = field(default_factory=list)
    slot: int | None = None
    """Its slot in the head's own context."""
    length: int = 0
    """How many confirmed tokens that slot holds."""
    draft_states: list[HiddenState] = field(default_factory=list)
    """The head's output in each pass of the current draft."""


class MtpDrafter:
    """A `Drafter` that is given the hidden states of each of the model's batches."""

    def __init__(self, context: MtpContext, target: LlamaContext) -> None:
        self._context, self._target = context, target
        self._streams: dict[int, _Stream] = {}
        """By the id of the model's slot."""
        self._free = list(reversed(range(context.slots)))
        self.max_batch = context.max_batch
        self.max_streams = min(
            context.slots,
            self.max_batch // MAX_BACKLOG,
            context.cells // (MAX_BACKLOG + MAX_PASSES),
        )
        target.output_hidden_states(self._keep_states)

    def warm_up(self) -> None:
        self._context.decode([MtpEntry(0, 0, [0], [np.ones(self._context.width, np.float32)])])
        self._context.truncate(0, 0)

    def backlog(self, sequence: Sequence) -> int:
        assert sequence.slot
        stream = self._streams.get(sequence.slot.id)
        if stream is None or (stream.slot is None and not self._free):
            return 0
        # The states after these belong to draft tokens that were rejected.
        count = sequence.slot.position + sequence.pending - 1 - stream.start
        return count if 0 < count <= len(stream.states) else 0

    def read(self, sequence: Sequence, count: int) -> None:
        self._context.read([*self._take_backlogs({sequence: count}).values()])

    def begin(self, sequences: list[Sequence]) -> dict[Sequence, Logits]:
        return self._decode(self._take_backlogs({each: self.backlog(each) for each in sequences}))

    def extend(self, tokens: Mapping[Sequence, int]) -> dict[Sequence, Logits]:
        entries = {}
        for sequence, token in tokens.items():
            stream = self._stream(sequence)
            assert stream.slot is not None
            position = stream.length + len(stream.draft_states) - 1
            entries[sequence] = MtpEntry(stream.slot, position, [token], stream.draft_states[-1:])
        return self._decode(entries)

    def settle(self) -> None:
        """Even the accepted tokens are removed, to be read again with the model's own states."""
        for stream in self._streams.values():
            if stream.draft_states and stream.slot is not None:
                self._context.truncate(stream.slot, stream.length)
                stream.draft_states = []

    def release(self, sequence: Sequence) -> None:
        assert sequence.slot
        if (stream := self._streams.pop(sequence.slot.id, None)) and stream.slot is not None:
            self._context.truncate(stream.slot, 0)
            self._free.append(stream.slot)

    def _stream(self, sequence: Sequence) -> _Stream:
        assert sequence.slot
        return self._streams[sequence.slot.id]

    def _keep_states(self, entry: BatchEntry, rows: HiddenState) -> None:
        stream = self._streams.setdefault(entry.slot, _Stream(entry.position))
        offset = entry.position - stream.start
        if offset > len(stream.states) or len(rows) > _MAX_UNREAD_STATES:
            # An image lies between, or these rows replace all the others.
            stream.states, offset = [], min(_MAX_UNREAD_STATES - len(rows), 0)
            stream.start = entry.position - offset
        # After a rollback, the first rows may have been read already.
        stream.states[max(offset, 0) :] = rows[max(-offset, 0) :].copy()
        stream.start += max(len(stream.states) - _MAX_UNREAD_STATES, 0)
        del stream.states[:-_MAX_UNREAD_STATES]

    def _take_backlogs(self, counts: dict[Sequence, int]) -> dict[Sequence, MtpEntry]:
        """Return the batch that reads this many tokens of each backlog, and count it as read."""
        self._make_room(sum(counts.values()) + MAX_PASSES * len(counts))
        entries = {}
        for sequence, count in counts.items():
            if not (backlog := self.backlog(sequence)):  # Another has taken the last slot.
                continue
            stream, tokens = self._stream(sequence), sequence.tokens[-backlog:][:count]
            stream.slot = self._free.pop() if stream.slot is None else stream.slot
            entries[sequence] = MtpEntry(stream.slot, stream.length, tokens, stream.states[:count])
            stream.start, stream.length = stream.start + count, stream.length + count
            del stream.states[:count]
        self._context.use_threads(self._target.threads)
        return entries

    def _make_room(self, cells: int) -> None:
        """The longest streams start again with an empty slot."""
        streams = sorted(self._streams.values(), key=lambda each: each.length)
        while streams and sum(each.length for each in streams) + cells > self._context.cells:
            if (longest := streams.pop()).slot is not None:
                self._context.truncate(longest.slot, 0)
                longest.length = 0

    def _decode(self, entries: dict[Sequence, MtpEntry]) -> dict[Sequence, Logits]:
        outputs = dict(zip(entries, self._context.decode([*entries.values()]), strict=True))
        for sequence, (_, state) in outputs.items():
            self._stream(sequence).draft_states.append(state)
        return {sequence: logits for sequence, (logits, _) in outputs.items()}
