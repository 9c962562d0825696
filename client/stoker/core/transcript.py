"""What a generation has been given so far, which is all that a new worker needs to carry on."""

import time

from stoker_protocol.chunks import ChunkWriter
from stoker_protocol.completions import Chunk, Timings, Usage
from stoker_protocol.messages import Resume, ResumedChoice
from stoker_protocol.requests import Body
from stoker_protocol.results import StreamInfo


class Transcript:
    def __init__(self, body: Body) -> None:
        self.count = 0
        self._body = body
        self._accepted: StreamInfo | None = None
        self._choices: list[ResumedChoice] = []
        self._reasoning_tokens = 0
        self._final: Usage | None = None
        self._began = time.monotonic()
        self._first_token_after = 0.0

    @property
    def model(self) -> str | None:
        return self._accepted.model_id if self._accepted else None

    @property
    def usage(self) -> Usage:
        prompt = self._accepted.prompt_tokens if self._accepted else 0
        completion = sum(len(each.tokens) for each in self._choices)
        return self._final or Usage.of(prompt, completion, self._reasoning_tokens)

    def accept(self, accepted: StreamInfo) -> None:
        if self._accepted is None:
            self._accepted = accepted
            self._choices = [ResumedChoice([]) for _ in range(self._body.choice_count)]

    def add(self, chunk: Chunk) -> None:
        self.count += 1
        chunk.model = self.model or chunk.model
        for choice in chunk.choices:
            so_far = self._choices[choice.index]
            so_far.tokens += [token.id for token in choice.tokens]
            self._reasoning_tokens += sum(token.part == "reasoning" for token in choice.tokens)
            so_far.finished |= choice.finish_reason is not None
            if choice.tokens and not self._first_token_after:
                self._first_token_after = time.monotonic() - self._began
        if chunk.usage and self._accepted:
            # A worker knows only its own part of a generation that was resumed.
            usage = self._final = chunk.usage
            usage.prompt_tokens = usage.prompt_tokens or self._accepted.prompt_tokens
            usage.total_tokens = usage.prompt_tokens + usage.completion_tokens
            usage.completion_tokens_details.reasoning_tokens = self._reasoning_tokens
            self._time(usage.extra)

    def resume(self, crashes: int) -> Resume | None:
        if (given := self._accepted) is None:
            return Resume(crashes=crashes) if crashes else None
        head = (given.seed, given.created, given.digest, given.context_size)
        return Resume(*head, self.count, self._choices, crashes)

    def abort(self, stream_id: str, model: str | None) -> list[Chunk]:
        """Write the ending that the worker would have, had it been there to be interrupted."""
        self.accept(StreamInfo(0, int(time.time()), "", 0, 0, model or ""))
        assert self._accepted
        writer = ChunkWriter(stream_id, self._body, self._accepted.model_id, self._accepted.created)
        return writer.write_aborted(self._choices, self.usage)

    def _time(self, timings: Timings) -> None:
        timings.e2e_latency_s = time.monotonic() - self._began
        timings.time_to_first_token_s = self._first_token_after
