"""Proposes draft tokens with a small model or with MTP heads, for as long as that saves time.

A drafter reads a sequence only when it is about to draft for it. So where drafts do not pay, it
computes nothing, not even the prompts. This runs on the decode thread.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Protocol

import numpy as np

from stoker_engine.runtime.logs import log
from stoker_engine.scheduling.cost_model import StepCostModel
from stoker_engine.scheduling.drafting import (
    ASSUMED_TOKEN_COST,
    MIN_SPEEDUP,
    Verification,
    room_for_draft,
)
from stoker_engine.scheduling.prefix_cache import common_prefix
from stoker_engine.scheduling.proposer import Draft
from stoker_engine.scheduling.sequence import Logits, Sequence, Slice

MAX_PASSES = 15
"""A pass is one batch of the drafter, which adds a token to each stream's draft."""
MAX_BACKLOG = 16
"""The most tokens that a stream's first pass reads. A longer backlog needs a catch-up."""

_LOOKAHEAD = 3  # One more pass may not pay where several do.
_MIN_CHANCE = 0.1  # A draft ends where its next token is less likely than this to be accepted.
_CATCH_UP_SECONDS = 0.1  # The streams wait this long for a catch-up in each step.
# Reading is first assumed to be as cheap as on a GPU, since one slice then shows its real cost.
_ASSUMED_TOKENS_READ_PER_PASS = 64
_DEPTH_OF_DOUBLE_COST = 4096  # At about this depth, attention costs as much as the rest of a token.
_ASSUMED_ANSWER_LENGTH = 256
_STEPS_BETWEEN_ESTIMATES = 8  # Where drafts do not pay, even estimating that should cost little.
_STEPS_BETWEEN_PLAIN_STEPS = 64  # The cost of drafts is measured against a step that has none.
# An idle drafter learns nothing. It starts again from the priors once it has been idle for this
# many steps, and the time that it has lost is under this share of the time since.
_STEPS_TO_RETRY, _RETRY_SHARE = 256, 0.005
# The chance that a token is accepted: on average, and by the drafter's own probability for it.
_PRIOR_MEAN, _PRIOR_CHANCES = 0.7, (0.35, 0.5, 0.65, 0.8, 0.93)
_PRIOR_WEIGHT, _MAX_WEIGHT = 8, 48
_LEARNING_RATE, _MAX_RISE = 0.2, 1.5
_NEGLIGIBLE_LOGIT = 8


class Drafter(Protocol):
    """A network that guesses a model's next tokens. It keeps a KV cache of its own."""

    max_streams: int
    max_batch: int

    def warm_up(self) -> None:
        """Run a pass for no sequence."""

    def backlog(self, sequence: Sequence) -> int:
        """How many tokens it must read before it can draft. 0 if it cannot draft for this one."""

    def read(self, sequence: Sequence, count: int) -> None:
        """Read a part of the backlog."""

    def begin(self, sequences: list[Sequence]) -> dict[Sequence, Logits]:
        """Read the backlogs, and return the next logits of those sequences that it has room for."""

    def extend(self, tokens: Mapping[Sequence, int]) -> dict[Sequence, Logits]:
        """Read one draft token for each of these sequences, and return the next logits."""

    def settle(self) -> None:
        """Remove the draft tokens that were not confirmed. This comes before any later draft."""

    def release(self, sequence: Sequence) -> None:
        """The sequence is about to lose its slot. Its drafts have been settled."""


class _Acceptance:
    """Moving averages of how often a drafter's tokens are accepted."""

    def __init__(self, prior: "_Acceptance | None" = None) -> None:
        self.chances: list[float] = [*prior.chances] if prior else [*_PRIOR_CHANCES, _PRIOR_MEAN]
        """One for each level of confidence, and last the mean."""
        self._weights = [_PRIOR_WEIGHT] * len(self.chances)

    @property
    def mean(self) -> float:
        return self.chances[-1]

    def record(self, level: int, *, accepted: bool) -> None:
        for index in (level, -1):
            self._weights[index] = weight = min(self._weights[index] + 1, _MAX_WEIGHT)
            self.chances[index] += (accepted - self.chances[index]) / weight


class _Stream:
    """A sequence's latest draft, and its own acceptance."""

    def __init__(self, sequence: Sequence, prior: _Acceptance) -> None:
        self.sequence, self.acceptance = sequence, _Acceptance(prior)
        self.clear()

    def clear(self) -> None:
        self.start = len(self.sequence.tokens)
        self.draft, self.levels = Draft([], []), list[int]()

    def sample(self, logits: Logits) -> None:
        """Add the token that the sequence's own sampler would draw there from these logits."""
        assert self.sequence.sample_ahead
        token = self.sequence.sample_ahead(logits.copy(), len(self.levels))
        self.levels.append(level := _confidence_level(logits, token))
        self.draft.chances.append(self._chance * self.acceptance.chances[level])
        self.draft.tokens.append(token)

    @property
    def may_grow(self) -> bool:
        has_room = len(self.levels) < room_for_draft(self.sequence)
        return has_room and self._chance * self.acceptance.mean >= _MIN_CHANCE

    def chances_after(self, passes: int) -> list[float]:
        count = min(passes, room_for_draft(self.sequence) - len(self.levels))
        chance, mean = self._chance, self.acceptance.mean
        return self.draft.chances + [chance * mean**n for n in range(1, count + 1)]

    @property
    def _chance(self) -> float:
        return self.draft.chances[-1] if self.draft.chances else 1.0


class ModelProposer:
    """Decides when a drafter catches up, for which streams it drafts, and how far."""

    def __init__(self, drafter: Drafter, clock: Callable[[], float] = time.perf_counter) -> None:
        self._drafter, self._clock = drafter, clock
        self._streams: dict[Sequence, _Stream] = {}
        self._drafted: list[_Stream] = []
        """The streams whose drafts have not yet been compared with their answers."""
        self._fastest_pass = min(self._time_warm_up() for _ in range(3))
        self._slice_costs = StepCostModel(self._fastest_pass * ASSUMED_TOKEN_COST)
        """Sizes the slices of a catch-up. It errs towards short ones."""
        self._answer_length = float(_ASSUMED_ANSWER_LENGTH)
        self._seconds_per_token = 0.0
        """What one accepted token saves."""
        self._lost_seconds = 0.0
        """The time that the drafter has taken, less what its accepted tokens have saved."""
        self._steps = self._last_active_step = self._next_estimate = 0
        self._failed = False
        self._start_from_priors()

    def propose(self, step: Verification, others: list[Draft]) -> list[Slice]:
        """Return the step's slices, each with the better of its draft in `others` and a new one."""
        if not self._failed:
            with self._stopping_on_failure():
                return self._propose(step, others)
        return step.with_drafts(others)

    def release(self, sequence: Sequence) -> None:
        if not self._failed:
            with self._stopping_on_failure():
                self._settle()
                self._drafter.release(sequence)
        self._streams.pop(sequence, None)
        if generated := _generated(sequence):
            self._answer_length += _LEARNING_RATE * (generated - self._answer_length)

    @contextmanager
    def _stopping_on_failure(self) -> Iterator[None]:
        """No answer depends on a drafter, so none of its errors may end the decode thread."""
        try:
            yield
        except Exception:
            log.exception("The drafter failed, and is no longer used")
            self._failed, self._drafted = True, []

    def _propose(self, step: Verification, others: list[Draft]) -> list[Slice]:
        self._steps += 1
        self._settle()
        began = self._clock()
        if not step.plain_seconds or not self._is_due(step.plain_seconds):
            return step.with_drafts(others)
        self._seconds_per_token = step.plain_seconds / len(others)
        overhead = self._draft(step, others, step.plain_seconds)
        if self._last_active_step == self._steps:
            self._lost_seconds += self._clock() - began
        own = {each.sequence: each.draft for each in self._drafted}
        drafts = [
            max(other, own.get(part.sequence, other), key=lambda each: sum(each.chances))
            for part, other in zip(step.slices, others, strict=True)
        ]
        return step.with_drafts(drafts, overhead)

    def _time_warm_up(self) -> float:
        """The first pass pages in the weights and compiles kernels."""
        began = self._clock()
        self._drafter.warm_up()
        return self._clock() - began

    def _start_from_priors(self) -> None:
        self._acceptance = _Acceptance()
        self._pass_seconds: dict[int, float] = {}
        """By the number of streams."""
        self._reading_seconds = self._fastest_pass / _ASSUMED_TOKENS_READ_PER_PASS
        """For each token of a catch-up, at no depth."""
        self._streams.clear()
        self._last_active_step = self._steps

    def _is_due(self, step_seconds: float) -> bool:
        self._lost_seconds = max(self._lost_seconds - _RETRY_SHARE * step_seconds, 0)
        if not self._lost_seconds and self._steps - self._last_active_step > _STEPS_TO_RETRY:
            self._start_from_priors()
        is_plain = self._steps % _STEPS_BETWEEN_PLAIN_STEPS == 0
        return self._steps >= self._next_estimate and not is_plain

    def _settle(self) -> None:
        """Learn from the last drafts. Their first tokens count even if they were not verified."""
        if not self._drafted:
            return
        self._drafter.settle()
        for stream in self._drafted:
            answer = stream.sequence.tokens[stream.start :]
            hits = common_prefix(stream.draft.tokens, answer)
            for index, level in enumerate(stream.levels[: min(hits + 1, len(answer))]):
                stream.acceptance.record(level, accepted=index < hits)
                self._acceptance.record(level, accepted=index < hits)
            saved_tokens = common_prefix(stream.draft.tokens, answer[:-1])
            self._lost_seconds -= saved_tokens * self._seconds_per_token
            stream.clear()
        self._drafted = []

    def _draft(self, step: Verification, others: list[Draft], step_seconds: float) -> float:
        """Catch up and draft where that pays. Returns the time of the passes, in plain steps."""
        spent = 0.0

        def speedup(streams: list[_Stream]) -> float:
            """The gain that is expected from more passes for these streams."""
            cost = self._expected_pass(len(streams)) / step_seconds
            rates = [
                step.rate(self._chances(step, others, streams, passes), spent + passes * cost)
                for passes in range(_LOOKAHEAD + 1)
            ]
            return max(rates[1:]) / rates[0]

        if not (streams := self._candidates(step, others)):
            return spent
        gain = speedup(streams)
        ready = self._catch_up(streams, gain) if gain >= MIN_SPEEDUP else []
        if not ready or (len(ready) < len(streams) and speedup(ready) < MIN_SPEEDUP):
            if self._last_active_step < self._steps - 1:
                self._next_estimate = self._steps + _STEPS_BETWEEN_ESTIMATES
            return spent
        self._last_active_step, self._drafted = self._steps, ready
        for stream in ready:
            stream.clear()
        for passes in range(1, MAX_PASSES + 1):
            spent += self._run_pass(ready) / step_seconds
            ready = [each for each in ready if len(each.levels) == passes and each.may_grow]
            if not ready or speedup(ready) <= 1:
                break
        return spent

    def _candidates(self, step: Verification, others: list[Draft]) -> list[_Stream]:
        """The streams for which the drafter is likelier to be right than the other proposer."""
        found = []
        for part, other in zip(step.slices, others, strict=True):
            if (stream := self._streams.get(part.sequence)) is None:
                stream = self._streams[part.sequence] = _Stream(part.sequence, self._acceptance)
            if stream.may_grow and stream.acceptance.mean > max(other.chances, default=0):
                found.append(stream)
        return found[: self._drafter.max_streams]

    def _chances(
        self, step: Verification, others: list[Draft], growing: list[_Stream], passes: int
    ) -> list[list[float]]:
        """The chances of each slice's best draft, once `growing` have had more passes."""
        own = {each.sequence: each.draft.chances for each in self._drafted}
        own |= {each.sequence: each.chances_after(passes) for each in growing}
        return [
            max(other.chances, own.get(part.sequence, []), key=sum)
            for part, other in zip(step.slices, others, strict=True)
        ]

    def _catch_up(self, streams: list[_Stream], speedup: float) -> list[_Stream]:
        """Read a slice of the shortest backlog that is worth it, and return the ready streams."""
        backlogs = {each: self._drafter.backlog(each.sequence) for each in streams}
        saved_per_token = (1 - 1 / speedup) * self._seconds_per_token
        behind = [each for each in streams if backlogs[each] > MAX_BACKLOG]
        for stream in sorted(behind, key=backlogs.__getitem__):
            sequence, backlog = stream.sequence, backlogs[stream]
            seconds = self._reading_seconds * _reading_work(backlog, len(sequence.tokens) - backlog)
            if seconds < saved_per_token * self._expected_tokens_left(sequence):
                backlogs[stream] = self._read_slice(sequence, backlog)
                break
        return [each for each in streams if 0 < backlogs[each] <= MAX_BACKLOG]

    def _read_slice(self, sequence: Sequence, backlog: int) -> int:
        """Read as much as the streams can wait for, and return the backlog that is left."""
        depth, began = len(sequence.tokens) - backlog, self._clock()
        limit = min(self._slice_costs.tokens_in(_CATCH_UP_SECONDS, depth), self._drafter.max_batch)
        self._drafter.read(sequence, min(backlog - 1, limit))
        seconds, left = self._clock() - began, self._drafter.backlog(sequence)
        self._slice_costs.record(backlog - left, depth, seconds)
        if backlog - left == limit:  # A shorter slice is less efficient than a long catch-up.
            self._reading_seconds = seconds / _reading_work(limit, depth)
        self._last_active_step = self._steps
        return left

    def _expected_tokens_left(self, sequence: Sequence) -> float:
        """An answer that is already longer than usual is taken to be half done."""
        generated = _generated(sequence)
        return min(max(self._answer_length - generated, generated), room_for_draft(sequence))

    def _run_pass(self, streams: list[_Stream]) -> float:
        """Add a token to each stream's draft, and return the seconds that this took."""
        began = self._clock()
        if streams[0].levels:
            rows = self._drafter.extend({each.sequence: each.draft.tokens[-1] for each in streams})
        else:
            rows = self._drafter.begin([each.sequence for each in streams])
        for sequence, logits in rows.items():
            self._streams[sequence].sample(logits)
        seconds = self._clock() - began
        if rows:
            # One pass that something else delayed must not end the drafting.
            known = self._expected_pass(len(rows))
            change = min(seconds, _MAX_RISE * known) - known
            self._pass_seconds[len(rows)] = known + _LEARNING_RATE * change
            self._fastest_pass = min(self._fastest_pass, seconds)
        return seconds

    def _expected_pass(self, streams: int) -> float:
        assumed = self._fastest_pass * (1 + ASSUMED_TOKEN_COST * (streams - 1))
        return self._pass_seconds.get(streams, assumed)


def _reading_work(tokens: int, depth: int) -> float:
    """How many tokens at no depth take as long as these do."""
    return tokens * (1 + (depth + tokens / 2) / _DEPTH_OF_DOUBLE_COST)


def _generated(sequence: Sequence) -> int:
    return len(sequence.tokens) - sequence.proposer.prompt_length if sequence.proposer else 0


def _confidence_level(logits: Logits, token: int) -> int:
    """Which of the equal ranges of probability the drafter gives this token."""
    top = logits.max()
    total = np.exp(logits[logits > top - _NEGLIGIBLE_LOGIT] - top).sum()
    probability = float(np.exp(logits[token] - top) / total)
    return min(int(probability * len(_PRIOR_CHANCES)), len(_PRIOR_CHANCES) - 1)
