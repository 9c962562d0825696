"""One choice's tokens, as the scheduler sees them."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple, Protocol, get_args

import numpy as np
from numpy.typing import NDArray

from stoker_engine.scheduling.prefix_cache import Slot
from stoker_engine.scheduling.proposer import SuffixProposer
from stoker_protocol.options import Priority

RANKS: dict[Priority, int] = {priority: rank for rank, priority in enumerate(get_args(Priority))}
BACKGROUND = RANKS["background"]

Logits = NDArray[np.float32]


class PromptScorer(Protocol):
    """Collects the logits of a prompt's own positions."""

    @property
    def next_position(self) -> int | None:
        """The first position whose logits it still needs, if there is one."""


@dataclass(eq=False, slots=True)
class Sequence:
    """A prompt and the tokens generated after it, with their scheduling state."""

    tokens: list[int]
    client: object
    rank: int = RANKS["normal"]
    """Its priority. The lowest goes first."""
    checkpoints: Collection[int] = ()
    """The lengths at which to keep a copy of its state, if the KV cache cannot be truncated."""
    scope: str = ""
    """It shares cached prefixes only with sequences of the same scope."""
    max_length: int = 2**62
    proposer: SuffixProposer | None = None
    """A sequence without one gets no drafts of any kind."""
    sample_ahead: Callable[[Logits, int], int] | None = None
    """Samples a drafter's logits with the noise that its own sampler will use that far ahead."""
    tiles: Mapping[range, bool] = field(default_factory=dict)
    """Where its images' tokens are, and whether each tile can be split across steps."""
    scorer: PromptScorer | None = None
    arrival: int = field(default_factory=count().__next__)
    slot: Slot | None = None
    fork_length: int = 0
    """The length of the prefix that other sequences are waiting to copy from it."""
    waits_for: "tuple[Sequence, int] | None" = None
    """A running sequence, and the length of their shared prefix, which that one is computing."""
    cached_tokens: int | None = None
    """How many tokens the cache had when this was first admitted."""
    forced: int = 0
    """How many of its last tokens a grammar forced."""
    rolled_back: int = 0
    """How many tokens its recurrent state lost with a rejected draft. They are decoded again."""
    saved_tokens: int = 0
    """How many tokens are known to be on disk."""
    segment_starts: list[int] = field(default_factory=list)
    """Where each of the files that hold those tokens starts."""
    last_step: int = 0
    """The step in which it last ran, or else began to wait."""
    times_overtaken: int = 0
    """How many later sequences were admitted while this one did not fit."""

    @property
    def boundaries(self) -> tuple[int, ...]:
        """The lengths at which a slice must end, so that the state there can be copied."""
        return (*self.checkpoints, self.fork_length)

    @property
    def is_scoring(self) -> bool:
        return self.scorer is not None and self.scorer.next_position is not None

    @property
    def reusable_tokens(self) -> list[int]:
        """Its tokens up to the first whose logits it needs, which the cache cannot give it."""
        position = self.scorer.next_position if self.scorer else None
        return self.tokens if position is None else self.tokens[: position + 1]

    def end_of_slice(self, budget: int) -> int:
        """Where its next slice ends. A slice holds either text or a part of one image tile."""
        start = self.computed
        edges = [edge for tile in self.tiles for edge in (tile.start, tile.stop)]
        for tile, divisible in self.tiles.items():
            if start in tile and not divisible:
                return tile.stop
        ends = (*self.boundaries, *edges, len(self.tokens), start + budget)
        return min(end for end in ends if end > start)

    @property
    def computed(self) -> int:
        """How many of its tokens are in the KV cache."""
        return len(self.slot.tokens) if self.slot else 0

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def is_stream(self) -> bool:
        """Whether only its last token is new to the model. Otherwise it counts as a prompt."""
        return self.pending <= 1 + self.rolled_back


class Slice(NamedTuple):
    """A sequence's part of one step."""

    sequence: Sequence
    slot: Slot
    tokens: list[int]
    end: int
    """How many of the sequence's tokens the slot holds with these."""
    samples: bool
    """Whether it reaches the end of the sequence, so that the next token is sampled."""
    scored: int = 0
    """How many of its tokens need logits only for the log probabilities of the prompt."""
    draft: list[int] = []
    """The proposed next tokens, which are verified in the same step."""

    @property
    def size(self) -> int:
        return len(self.tokens) + len(self.draft)

    @property
    def outputs(self) -> int:
        """How many rows of logits it needs."""
        return self.scored + self.samples + len(self.draft)


def client_queue_positions(
    sequences: Iterable[Sequence], ahead: Iterable[Sequence] = ()
) -> dict[Sequence, int]:
    """Number each client's sequences from zero. Sorting by that number is round-robin order."""
    taken = Counter(each.client for each in ahead)
    found = {}
    for sequence in sequences:
        found[sequence] = taken[sequence.client]
        taken[sequence.client] += 1
    return found
