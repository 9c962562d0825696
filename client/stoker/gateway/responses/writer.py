"""Builds a response's output items, and the events that stream them, from a chat's deltas."""

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from msgspec import Raw, Struct

from stoker.gateway import openai
from stoker.gateway.adapter import HttpError
from stoker.gateway.custom_tools import InputDecoder
from stoker.gateway.encoding import named_event
from stoker.gateway.responses.schema import Json, Reasoning
from stoker.gateway.responses.translation import Translation
from stoker_protocol.completions import (
    ChatCompletionChunk,
    Delta,
    FinishReason,
    TokenLogprob,
    Usage,
)

# The fields of a chat request that an error may name, and where the caller wrote each.
_PARAMS = {
    "messages": "input",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
}


class _CalledTool(Struct):
    """How the request named a tool."""

    type: str
    name: str | None
    namespace: str | None = None


class ResponseHeader(Struct):
    """All that a response takes from its request. That of a background response is journaled."""

    unique_id: str
    created_at: int
    echoed_fields: dict[str, Raw]
    tools: dict[str, _CalledTool]
    """By the name under which the model sees each."""
    summarizes: bool
    """Most clients show only a summary, so one that asks for it gets the whole reasoning there."""
    packs_reasoning: bool
    background: bool
    model: str = ""

    @classmethod
    def of(cls, unique_id: str, translation: Translation) -> Self:
        request = translation.request
        return cls(
            unique_id,
            int(time.time()),
            translation.echoed_fields(),
            {
                flat_name: _CalledTool(tool.type, tool.name, namespace)
                for flat_name, (tool, namespace) in translation.tools.items()
            },
            summarizes=bool(request.reasoning and request.reasoning.summary),
            packs_reasoning="reasoning.encrypted_content" in request.include,
            background=request.background,
        )


@dataclass
class _OpenItem:
    """The output item that is being written."""

    added: Json
    """The item as it was announced, with no text yet."""
    texts: list[str] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    input_decoder: InputDecoder = field(default_factory=InputDecoder)

    @property
    def type(self) -> str:
        return str(self.added["type"])


class ResponseWriter:
    """One response. Its methods yield numbered events, which the caller encodes or discards.

    One item is open at a time. An unstreamed response is written in the same way.
    """

    def __init__(self, header: ResponseHeader) -> None:
        self.id = f"resp_{header.unique_id}"
        self.output: list[Json] = []
        """The items that are done."""
        self._header = header
        self._fields: Json = {
            "id": self.id,
            "object": "response",
            "created_at": header.created_at,
            "status": "queued" if header.background else "in_progress",
            **dict.fromkeys(["completed_at", "error", "incomplete_details", "usage"]),
            "background": header.background,
            "truncation": "disabled",
            **header.echoed_fields,
        }
        self._item: _OpenItem | None = None
        self._finish_reason: FinishReason = "abort"
        self._event_count = 0

    @property
    def response(self) -> Json:
        return self._fields | {"model": self._header.model, "output": [*self.output]}

    def start(self) -> Iterator[Json]:
        """Announce the response, unless that has been done."""
        if not self._event_count:
            yield self._event("response.created", response=self.response)
            self._fields["status"] = "in_progress"
            yield self.in_progress()

    def add_chunk(self, chunk: ChatCompletionChunk) -> Iterator[Json]:
        for choice in chunk.choices:
            is_content = all(token.part == "content" for token in choice.tokens)
            logprobs = choice.logprobs.content if choice.logprobs and is_content else []
            yield from self.add(choice.delta, logprobs)
            self._finish_reason = choice.finish_reason or self._finish_reason
        if chunk.usage:
            yield from self.finish(self._finish_reason, chunk.usage)

    def in_progress(self) -> Json:
        return self._event("response.in_progress", response=self.response)

    def add(self, delta: Delta, logprobs: Sequence[TokenLogprob] = ()) -> Iterator[Json]:
        if delta.reasoning_content:
            yield from self._add_reasoning(delta.reasoning_content)
        if delta.content or logprobs:
            yield from self._add_text(delta.content or "", logprobs)
        for call in delta.tool_calls or ():
            if call.id and call.function.name:
                yield from self._open_call(call.id, call.function.name)
            yield from self._add_arguments(call.function.arguments)

    def finish(self, reason: FinishReason, usage: Usage) -> Iterator[Json]:
        status = "completed" if reason in ("stop", "tool_calls") else "incomplete"
        if reason == "stop" and (not self._item or self._item.type == "reasoning"):
            yield from self._open_message()  # Clients expect a message, even if it is empty.
        yield from self._close_item(status)
        self._fields |= {"status": status, "usage": _usage(usage)}
        if status == "completed":
            seconds = int(usage.extra.e2e_latency_s)  # Not the clock, which a replay would change.
            self._fields["completed_at"] = self._header.created_at + seconds
        elif reason == "length":
            self._fields["incomplete_details"] = {"reason": "max_output_tokens"}
        elif self._header.background:
            self._fields["status"] = "cancelled"  # The API has no event of that name.
        yield self._event(f"response.{status}", response=self.response)

    def fail(self, error: HttpError) -> Iterator[Json]:
        """OpenAI's SDKs raise at the first event, and Codex reads `code` from the second.

        The open item is never reported as done, because an agent would run a half-written call.
        """
        details = error_object(error)
        event = self._event("error", **details | {"type": "error"}, error=details)
        if self._header.background and error.status == 503:
            # The response may yet go on, so the error must not use up its next event's number.
            yield event | {"sequence_number": event["sequence_number"] - 1}
            return
        yield event
        self.record_failure(error)
        yield self._event("response.failed", response=self.response)

    def record_failure(self, error: HttpError) -> None:
        code = "server_error" if error.status >= 500 else error.code or "invalid_prompt"
        self._fields |= {"status": "failed", "error": {"code": code, "message": error.message}}

    def _add_reasoning(self, text: str) -> Iterator[Json]:
        if not self._item or self._item.type != "reasoning":
            yield from self._open_item("rs", {"type": "reasoning", "summary": [], "content": []})
            yield self._part_event("content_part.added", part=_part("reasoning_text", ""))
            yield from self._summary_events("part.added", part=_part("summary_text", ""))
        self._open.texts.append(text)
        yield self._part_event("reasoning_text.delta", delta=text)
        yield from self._summary_events("text.delta", delta=text)

    def _add_text(self, text: str, logprobs: Sequence[TokenLogprob]) -> Iterator[Json]:
        if not self._item or self._item.type != "message":
            yield from self._open_message()
        self._open.texts.append(text)
        self._open.logprobs += logprobs
        yield self._part_event("output_text.delta", delta=text, logprobs=[*logprobs])

    def _add_arguments(self, text: str) -> Iterator[Json]:
        item, kind = self._open, "function_call_arguments"
        if item.type == "custom_tool_call":
            text, kind = item.input_decoder.feed(text), "custom_tool_call_input"
        if text:
            item.texts.append(text)
            yield self._item_event(f"{kind}.delta", delta=text)

    def _open_message(self) -> Iterator[Json]:
        yield from self._open_item("msg", {"type": "message", "role": "assistant", "content": []})
        yield self._part_event("content_part.added", part=_output_text("", []))

    def _open_call(self, call_id: str, flat_name: str) -> Iterator[Json]:
        # A plugin's engine can offer the model a function that the request does not have.
        tool = self._header.tools.get(flat_name) or _CalledTool("function", flat_name)
        call = {"call_id": call_id, "name": tool.name} | (
            {"namespace": tool.namespace} if tool.namespace else {}
        )
        if tool.type == "custom":
            yield from self._open_item("ctc", {"type": "custom_tool_call", **call, "input": ""})
        else:
            yield from self._open_item("fc", {"type": "function_call", **call, "arguments": ""})

    def _open_item(self, id_prefix: str, fields: Json) -> Iterator[Json]:
        yield from self._close_item("completed")
        index = len(self.output)
        # The id locates the item in the store, for a later `item_reference`.
        item = {
            "id": f"{id_prefix}_{self._header.unique_id}_{index}",
            **fields,
            "status": "in_progress",
        }
        self._item = _OpenItem(item)
        yield self._event("response.output_item.added", output_index=index, item=item)

    def _close_item(self, status: str) -> Iterator[Json]:
        if (item := self._item) is None:
            return
        text, done = "".join(item.texts), item.added | {"status": status}
        match item.type:
            case "reasoning":
                part, summary = _part("reasoning_text", text), _part("summary_text", text)
                done |= {"content": [part], "summary": [summary] if self._header.summarizes else []}
                if self._header.packs_reasoning:
                    done["encrypted_content"] = Reasoning.pack(text)
                yield self._part_event("reasoning_text.done", text=text)
                yield self._part_event("content_part.done", part=part)
                yield from self._summary_events("text.done", text=text)
                yield from self._summary_events("part.done", part=summary)
            case "message":
                done["content"] = [part := _output_text(text, item.logprobs)]
                yield self._part_event("output_text.done", text=text, logprobs=item.logprobs)
                yield self._part_event("content_part.done", part=part)
            case "function_call":
                done["arguments"] = text
                kind = "function_call_arguments.done"
                yield self._item_event(kind, name=done["name"], arguments=text)
            case "custom_tool_call":
                done["input"] = text
                yield self._item_event("custom_tool_call_input.done", input=text)
        yield self._event("response.output_item.done", output_index=len(self.output), item=done)
        self.output.append(done)
        self._item = None

    @property
    def _open(self) -> _OpenItem:
        assert self._item
        return self._item

    def _summary_events(self, kind: str, **fields: object) -> Iterator[Json]:
        if self._header.summarizes:
            yield self._item_event(f"reasoning_summary_{kind}", summary_index=0, **fields)

    def _part_event(self, kind: str, **fields: object) -> Json:
        return self._item_event(kind, content_index=0, **fields)

    def _item_event(self, kind: str, **fields: object) -> Json:
        place = {"item_id": self._open.added["id"], "output_index": len(self.output)}
        return self._event(f"response.{kind}", **place, **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        self._event_count += 1
        return {"type": kind, "sequence_number": self._event_count - 1, **fields}


def error_object(error: HttpError) -> Json:
    field = re.split(r"[.\[]", error.param or "")[0]
    code, param = error.details.get("code", error.code), _PARAMS.get(field, error.param)
    return openai.error_body(replace(error, code=code, param=param))["error"]


def encode_events(events: Iterable[Json]) -> bytes:
    return b"".join(map(named_event, events))


def _part(kind: str, text: str) -> Json:
    return {"type": kind, "text": text}


def _output_text(text: str, logprobs: list[TokenLogprob]) -> Json:
    return _part("output_text", text) | {"annotations": [], "logprobs": logprobs}


def _usage(usage: Usage) -> Json:
    cached = usage.prompt_tokens_details.cached_tokens
    reasoning = usage.completion_tokens_details.reasoning_tokens
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": reasoning},
        "total_tokens": usage.total_tokens,
        "extra": usage.extra,
    }
