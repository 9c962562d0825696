"""One step of a model: how long it may be, and who may cut it short."""

import time
from collections.abc import Callable, Container

from stoker_engine.backend.context import Feed, Logits
from stoker_engine.backend.patches import Patches
from stoker_engine.model import Model
from stoker_engine.scheduling.pace import whole_tiles
from stoker_engine.scheduling.sequence import BACKGROUND, Sequence, Slice

# How many seconds a step with prompt tokens may take.
_BESIDE_STREAMS = 0.13  # They wait this long for their next token.
_ALONE = 0.25  # A newcomer or an interrupt waits this long.
_GIVING_WAY = 1.6  # No one waits: the step is given up for them, and done again later.
_GIVING_WAY_DEEP = 8.0  # It gives way between two layers, which are still a moment apart.
_STRETCH_ALONE = 4
_DEPTH_PER_TOKEN = 8


class Step:
    """It is planned and run on the decode thread. Any thread may ask it to give way."""

    def __init__(self, model: Model, *, others_wait: bool, may_give_way: bool) -> None:
        self._model = model
        self._others_wait = others_wait
        self._interruptible = model.context.interruptible
        self._may_give_way = may_give_way and self._interruptible
        self._long = False
        model.context.set_interrupted(False)
        self.slices = model.scheduler.plan(self._budget, model.pace.seats)
        if any(each.tokens[0] < 0 for each in self.slices):  # Half a tile cannot be taken back.
            self._interruptible = self._may_give_way = self._long = False
        self._tokens = sum(each.size for each in self.slices)
        self._depth = sum(each.size * len(each.slot.tokens) for each in self.slices) // self._tokens
        self._rank = min(each.sequence.rank for each in self.slices)
        self._expected = model.pace.expected_seconds(self._tokens, self._depth)
        self.is_long = self._long and self._expected > _ALONE
        self.seconds = 0.0

    @property
    def longest_seconds(self) -> float:
        """A step that takes much longer than this has hung."""
        return 3 * self._expected

    def run(self, patches_of: Callable[[Slice], Patches]) -> list[list[Logits]] | None:
        """Each slice's logits, for its last token and for each guess. None if it gave way."""
        began = time.perf_counter()
        feeds = [
            Feed(
                each.slot.id,
                each.slot.position,
                each.tokens + each.draft,
                each.samples + len(each.draft),
                patches_of(each) if each.tokens[0] < 0 else None,
            )
            for each in self.slices
        ]
        outputs = self._model.context.decode(feeds)
        self.seconds = time.perf_counter() - began
        if outputs is not None and not any(each.draft for each in self.slices):
            self._model.pace.record(self._tokens, self._depth, self.seconds)
        return outputs

    def give_way_to(self, rank: int) -> None:
        if self._may_give_way and (
            rank <= self._rank if self.is_long else rank < self._rank == BACKGROUND
        ):
            self._model.context.set_interrupted(True)

    def give_up_on(self, sequences: Container[Sequence]) -> None:
        """Stop if most of the step is these sequences' prompts, which no one wants any more."""
        wasted = sum(len(each.tokens) for each in self.slices if each.sequence in sequences)
        if 2 * wasted > self._tokens > len(self.slices) and self._interruptible:
            self._model.context.set_interrupted(True)

    def _budget(self, depth: int, streams: int) -> int:
        context, pace = self._model.context, self._model.pace
        if streams or self._others_wait:
            tokens = pace.tokens_in(_BESIDE_STREAMS, depth)
        else:
            # Large slices are more efficient, so a prompt that is alone gets them.
            self._long = self._may_give_way
            seconds = _GIVING_WAY if self._long else _ALONE
            tokens = pace.tokens_in(seconds, depth, stretch=_STRETCH_ALONE)
            if self._long:
                # Deep in a prompt most of the work is attention. A CPU's threads each pay in full
                # for a tile that they share, and in a small slice they share most tiles.
                deep = whole_tiles(depth // _DEPTH_PER_TOKEN)
                tokens = max(tokens, min(deep, pace.tokens_in(_GIVING_WAY_DEEP, depth)))
        return min(tokens, context.max_batch - streams)
