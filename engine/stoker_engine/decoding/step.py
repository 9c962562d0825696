"""One step of a model: its token budget, its batch, and who may abort it."""

import time
from collections.abc import Callable, Container

from stoker_engine.backend.context import BatchEntry, Logits, Patches
from stoker_engine.backend.interruption import AbortSignal
from stoker_engine.models.model import GenerativeModel
from stoker_engine.scheduling.cost_model import round_down_to_tiles
from stoker_engine.scheduling.sequence import BACKGROUND, Sequence, Slice

# How many seconds a step that holds prompt tokens may take.
_SECONDS_BESIDE_STREAMS = 0.13  # Running streams wait this long for their next token.
_SECONDS_ALONE = 0.25  # A new request or an interrupt waits this long.
_SECONDS_IF_ABORTABLE = 3.2  # Nobody waits for such a step: it is aborted, and repeated later.
_SECONDS_IF_ABORTABLE_AND_DEEP = 8.0
_OVERRUN_ALONE = 4  # A prompt that is alone may exceed its time by this factor to fill one tile.
_DEPTH_PER_TOKEN = 8  # Deep in a prompt, a step may hold one token for every this many before it.

# Where a step has a fixed cost, its tokens may take this many times as long as that cost.
_AMORTIZATION_ALONE, _AMORTIZATION_BESIDE_STREAMS = 4, 1


class Step:
    """A scheduled batch. The decode thread plans and runs it, and any thread may abort it."""

    def __init__(
        self,
        model: GenerativeModel,
        *,
        others_wait: bool,
        may_yield: bool,
        may_delay_streams: bool,
        on_progress: Callable[[], object],
    ) -> None:
        context = model.context
        self.model = model
        self.began = time.monotonic()
        self.model_seconds = 0.0
        self._others_wait = others_wait
        self._may_yield = may_yield and context.interruptible
        self._may_delay_streams = may_delay_streams
        self._has_long_budget = False
        self.delays_streams = False
        """Whether streams wait longer than usual for it, because shorter steps are inefficient."""
        self.slices = slices = model.scheduler.plan(self._budget, model.cost_model.max_streams)
        self._tokens = sum(each.size for each in slices)
        self._depth = sum(each.size * len(each.slot.tokens) for each in slices) // self._tokens
        self._rank = min(each.sequence.rank for each in slices)
        expected = model.cost_model.expected_seconds(self._tokens, self._depth)
        self.expected_seconds = expected

        # An image's tokens can share one position, so a part of an image cannot be rolled back.
        has_image = any(each.tokens[0] < 0 for each in slices)
        worth_aborting = self._tokens > len(slices) or self._rank == BACKGROUND
        self._abortable = context.interruptible and worth_aborting and not has_image
        self.is_long = self._abortable and self._has_long_budget and expected > _SECONDS_ALONE
        reports_progress = context.on_cpu and expected > _SECONDS_ALONE
        self._signal = None
        if self._abortable or reports_progress:
            self._signal = AbortSignal(on_progress if reports_progress else None)
        self.quiet_seconds = 0.0 if reports_progress else 3 * expected
        """How long it may run without calling `on_progress` before it is overdue."""

    def propose_drafts(self) -> None:
        self.slices = self.model.scheduler.add_drafts(self.slices, self.model.draft_costs)

    def decode(self, patches_of: Callable[[Slice], Patches]) -> list[list[Logits]] | None:
        """Run the batch, and return the rows of logits of each slice. None if it was aborted."""
        began = time.perf_counter()
        entries = [
            BatchEntry(
                each.slot.id,
                each.slot.position,
                each.tokens + each.draft,
                each.outputs,
                patches_of(each) if each.tokens[0] < 0 else None,
            )
            for each in self.slices
        ]
        logits = self.model.context.decode(entries, self._signal)
        self.model_seconds = time.perf_counter() - began
        if logits is not None:
            self._record_time()
        return logits

    def _record_time(self) -> None:
        streams = len(self.slices) if all(each.sequence.is_stream for each in self.slices) else 0
        extra = sum(each.size for each in self.slices) - streams if streams else 0
        self.model.draft_costs.record(streams, extra, self.model_seconds)
        if not extra:
            self.model.cost_model.record(self._tokens, self._depth, self.model_seconds)

    def yield_to(self, rank: int) -> None:
        """Abort a long step for work of at least its priority, or background work for higher."""
        outranked = rank <= self._rank if self.is_long else rank < self._rank == BACKGROUND
        if self._may_yield and outranked:
            self._abort()

    def abort_if_mostly(self, cancelled: Container[Sequence]) -> None:
        """Abort if most of the batch is the prompts of these sequences."""
        wasted = sum(len(each.tokens) for each in self.slices if each.sequence in cancelled)
        if 2 * wasted > self._tokens > len(self.slices):
            self._abort()

    def _abort(self) -> None:
        if self._abortable and self._signal:
            self._signal.set()

    def _budget(self, depth: int, streams: int) -> int:
        """How many prompt tokens this step may hold (chunked prefill)."""
        context, cost_model = self.model.context, self.model.cost_model
        if streams or self._others_wait:
            tokens = cost_model.tokens_in(_SECONDS_BESIDE_STREAMS, depth)
            efficient = cost_model.tokens_to_amortize(depth, _AMORTIZATION_BESIDE_STREAMS)
            if self._may_delay_streams and efficient > tokens:
                self.delays_streams, tokens = True, efficient
        elif self._may_yield:
            # Large slices are more efficient, so a prompt that is alone gets them.
            self._has_long_budget = True
            tokens = cost_model.tokens_in(_SECONDS_IF_ABORTABLE, depth, overrun=_OVERRUN_ALONE)
            tokens = 2 ** (tokens.bit_length() - 1)  # The threads then divide whole tiles.
            # Deep in a prompt, most of the work is attention, which a CPU computes in tiles. Each
            # thread pays in full for a tile that it shares, and a small slice shares most tiles.
            deep = round_down_to_tiles(depth // _DEPTH_PER_TOKEN)
            tokens = max(
                tokens, min(deep, cost_model.tokens_in(_SECONDS_IF_ABORTABLE_AND_DEEP, depth))
            )
        else:
            tokens = cost_model.tokens_in(_SECONDS_ALONE, depth, overrun=_OVERRUN_ALONE)
            tokens = max(tokens, cost_model.tokens_to_amortize(depth, _AMORTIZATION_ALONE))
        return min(tokens, context.max_batch - streams)
