"""Decides when a sequence's KV state is saved to disk, and when it is restored.

Where llama.cpp can save a range of positions, a sequence is saved in segments as it grows, so no
step waits for a large copy. Recurrent and sliding-window state can only be saved whole.
"""

import hashlib
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from stoker_engine.decoding.disk_cache import MIN_TOKENS, Chain, DiskCache, State
from stoker_engine.models.model import GenerativeModel
from stoker_engine.scheduling.placeholders import count_positions, prefix_outside_tiles
from stoker_engine.scheduling.sequence import Sequence, Slice

_MIN_TOKENS_TO_SAVE = 64
# A running sequence is saved once it has this many unsaved tokens, and computing them again would
# take this long. With a standby, that replay is most of the pause after a crash.
_UNSAVED_LIMIT, _UNSAVED_LIMIT_WITH_STANDBY = (128, 0.6), (8, 0.03)
# A state is copied whole, so it may be at most this many times as long as the part that is of use.
_MAX_COPY_RATIO = 16
# An agent repeats its whole chat in each request. This is the most of it that a restart may lose.
_MAX_UNSAVED_SHARE_AT_BOUNDARY = 0.04
_MAX_SEGMENT_BYTES = 32 * 2**20  # Copying this takes a few milliseconds.
_MAX_UNSPLIT_BYTES = 2**20  # A finished state this small is not worth several files.
# A segment is merged with those after it once they are together this many times as long. That keeps
# chains short, and writes each token only a few times.
_MERGE_RATIO, _MERGE_RATIO_AT_BOUNDARY = 8, 2


class DiskHit(NamedTuple):
    """The states on disk that hold the first `length` tokens of a sequence."""

    sequence: Sequence
    chain: Chain
    length: int

    @property
    def tokens_to_read(self) -> int:
        return sum(len(each.tokens) - each.start for each in self.chain)


class KVOffloader:
    """Moves KV state between a model's context and the disk cache. Runs on the decode thread."""

    def __init__(
        self, disk: DiskCache, post: Callable[[Callable[[], object]], None], *, standby: bool
    ) -> None:
        """`post` runs a function on the decode thread, between steps."""
        self._disk = disk
        self._post = post
        self._unsaved_limit = _UNSAVED_LIMIT_WITH_STANDBY if standby else _UNSAVED_LIMIT
        self._restoring: dict[tuple[GenerativeModel, Chain], list[Callable[[], object]]] = {}

    def search(self, model: GenerativeModel, sequences: list[Sequence]) -> list[DiskHit]:
        """Find the states that may be worth restoring. Any thread may call this."""
        hits: dict[Chain, DiskHit] = {}
        for sequence in sequences:
            hit = self._find(model, sequence, sequence.reusable_tokens[:-1])
            if hit.length >= max(MIN_TOKENS, hit.tokens_to_read // _MAX_COPY_RATIO):
                hits[hit.chain] = max(hit, hits.get(hit.chain, hit), key=lambda each: each.length)
        for chain in hits:
            self._disk.touch(chain)
        return list(hits.values())

    def start_restore(
        self, model: GenerativeModel, hit: DiskHit, on_done: Callable[[], object]
    ) -> bool:
        """Start to read a chain. Returns False if it adds too little to what is in memory."""
        sequence, chain, length = hit
        gain = length - model.scheduler.cache.match(sequence.tokens, sequence.scope).length
        if gain < max(MIN_TOKENS, hit.tokens_to_read // (4 * _MAX_COPY_RATIO)):
            return False
        waiting = self._restoring.setdefault((model, chain), [])
        waiting.append(on_done)
        if len(waiting) == 1:
            finish = partial(self._finish_restore, model, chain, sequence.scope)
            self._disk.read(chain, lambda states: self._post(partial(finish, states)))
        return True

    def save(self, model: GenerativeModel, part: Slice, *, at_boundary: bool) -> None:
        """Save the state of a slice that was just decoded, if enough of it is new.

        A boundary is a place from which a later prompt may continue, such as the end of a message.
        """
        sequence, tokens, in_segments = part.sequence, part.slot.tokens, model.context.saves_ranges
        if not self._is_due(model, part, at_boundary):
            return
        # Another sequence may have saved the prefix that this one copied from it.
        if not in_segments or sequence.saved_tokens < (sequence.cached_tokens or 0):
            self._find(model, sequence, tokens)
            if not self._is_due(model, part, at_boundary):
                return
        if in_segments:
            return self._save_segment(model, part, at_boundary)
        sequence.saved_tokens, context = len(tokens), model.context
        if self._disk.accepts(context.state_size(part.slot.id)):
            shortest = context.shortest_saved_prefix(len(tokens))
            self._disk.write(_key(model, sequence), tokens, shortest, context.save(part.slot.id))

    def cancel_restores(self, model: object) -> None:
        """The model is about to be freed, so nothing may be restored into it."""
        self._restoring = {
            key: waiting for key, waiting in self._restoring.items() if key[0] is not model
        }

    def _find(self, model: GenerativeModel, sequence: Sequence, tokens: list[int]) -> DiskHit:
        length, chain = self._disk.find(_key(model, sequence), tokens)
        sequence.saved_tokens, sequence.segment_starts = length, [each.start for each in chain]
        return DiskHit(sequence, chain, length)

    def _is_due(self, model: GenerativeModel, part: Slice, at_boundary: bool) -> bool:
        length, in_segments = len(part.slot.tokens), model.context.saves_ranges
        unsaved = length - part.sequence.saved_tokens
        share = 0 if in_segments else int(length * _MAX_UNSAVED_SHARE_AT_BOUNDARY)
        if at_boundary and unsaved >= max(_MIN_TOKENS_TO_SAVE, share):
            return True
        min_tokens, seconds = self._unsaved_limit if in_segments else _UNSAVED_LIMIT
        if unsaved < min_tokens or length < MIN_TOKENS:
            return False
        is_worth_a_copy = in_segments or (part.samples and unsaved >= length // _MAX_COPY_RATIO)
        return is_worth_a_copy and model.cost_model.expected_seconds(unsaved, length) >= seconds

    def _save_segment(self, model: GenerativeModel, part: Slice, at_boundary: bool) -> None:
        sequence, slot, context = part.sequence, part.slot, model.context
        token_bytes = sum(use.context_bytes for use in model.plan.devices) / context.cells
        # A long step may copy more, so that saving keeps up with a fast prefill.
        max_tokens = max(int(_MAX_SEGMENT_BYTES / token_bytes), 2 * part.size, _MIN_TOKENS_TO_SAVE)
        saved, length = (
            _outside_tiles(sequence, n) for n in (sequence.saved_tokens, len(slot.tokens))
        )
        end = _outside_tiles(sequence, min(saved + max_tokens, length))
        end = end if end > saved else length
        ratio = _MERGE_RATIO_AT_BOUNDARY if at_boundary else _MERGE_RATIO
        segments = pairwise([*sequence.segment_starts, saved])
        start = next((a for a, b in segments if ratio * (b - a) <= end - a <= max_tokens), saved)
        if at_boundary and end * token_bytes <= _MAX_UNSPLIT_BYTES:
            start = 0
        fits = end > max(saved, MIN_TOKENS - 1) and end * token_bytes <= self._disk.max_bytes
        if not fits or not self._disk.accepts(int((end - start) * token_bytes)):
            return
        tokens = slot.tokens[:end]
        first = count_positions(tokens[:start])
        with model.scheduler.cache.spare_id(keep=slot) as spare:
            state = context.save_range(
                slot.id, spare, first, first + count_positions(tokens[start:])
            )
        self._disk.write(_key(model, sequence), tokens, start, state, segment=start > 0)
        sequence.segment_starts = [
            *(each for each in sequence.segment_starts if each < start),
            start,
        ]
        sequence.saved_tokens = end

    def _finish_restore(
        self, model: GenerativeModel, chain: Chain, scope: str, states: list[State]
    ) -> None:
        waiting = self._restoring.pop((model, chain), [])
        if waiting and states:
            _restore(model, chain[: len(states)], scope, states)
        for on_done in waiting:
            on_done()


def _restore(model: GenerativeModel, chain: Chain, scope: str, states: list[State]) -> None:
    context, cache, tokens = model.context, model.scheduler.cache, chain[-1].tokens.tolist()
    if len(chain) == 1:
        return cache.insert(tokens, scope, partial(context.restore, state=states[0]))

    def restore_segments(slot: int) -> bool:
        position = start = 0
        for entry, state in zip(chain, states, strict=True):
            position, start = position + count_positions(tokens[start : entry.start]), entry.start
            if not context.restore_range(slot, spare, position, state):
                return False
        return True

    # An earlier entry can hold a longer branch of the chat, which the next entry replaces.
    if cache.make_room(max(len(each.tokens) for each in chain)):
        with cache.spare_id() as spare:
            cache.insert(tokens, scope, restore_segments)


def _outside_tiles(sequence: Sequence, length: int) -> int:
    """An image's tokens can share positions, so a segment cannot start or end among them."""
    is_inside = length < len(sequence.tokens)
    return prefix_outside_tiles(sequence.tokens, length) if is_inside else length


def _key(model: GenerativeModel, sequence: Sequence) -> bytes:
    return hashlib.sha256(f"{model.state_format} {sequence.scope}".encode()).digest()
