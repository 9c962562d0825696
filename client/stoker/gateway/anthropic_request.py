"""Translates a request of Anthropic's Messages API to the fields of a chat completion request."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from stoker.gateway.adapter import Adapter
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.formats import FunctionName, Schema
from stoker_protocol.options import Name, StopString

Json = dict[str, Any]
Content = str | list[Json]

# Claude Code starts its system prompt with this line. It differs between requests, so it would
# leave no prefix to reuse.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_INERT_FIELDS = ("cache_control", "inference_geo", "metadata", "service_tier", "speed")
_INERT_TOOL_FIELDS = ("cache_control", "eager_input_streaming", "strict")
# What a client sends back from an earlier response, besides its content.
_INERT_MESSAGE_FIELDS = ("cache_control", "id", "model", "stop_reason", "type", "usage")
_INERT_BLOCK_FIELDS = ("cache_control", "type", "caller", "parsed_output", "signature")
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class MessagesRequest(Struct):
    """The body of `/v1/messages`. That of `count_tokens` has no `max_tokens`."""

    messages: Annotated[list[Json], Meta(min_length=1)]
    model: Name | None = None
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    system: Content = ""
    stream: bool = False
    stop_sequences: list[StopString] = []
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    tools: list[Json] = []
    tool_choice: Json | None = None
    thinking: Json | None = None
    output_config: Json = {}
    output_format: Json | None = None
    """The beta's name for `output_config.format`."""


class _Message(Struct):
    """One turn. Claude Code also puts system messages between the others."""

    role: Literal["user", "assistant", "system"]
    content: Content = ""


class _Text(Struct):
    """A `text` block."""

    text: str


class _Thinking(Struct):
    """A `thinking` block. Its signature is not checked."""

    thinking: str


class _ToolUse(Struct):
    """A `tool_use` block."""

    id: str
    name: str
    input: Json = {}


class _ToolResult(Struct):
    """A `tool_result` block."""

    tool_use_id: str
    content: Content = ""
    is_error: bool = False


class _ToolReference(Struct):
    """A `tool_reference` block, which is the result of a search for tools."""

    tool_name: str


class _Source(Struct):
    """The data of an image or a document, or where to find it."""

    type: str
    media_type: str | None = None
    data: str | None = None
    content: Content | None = None


class _Attachment(Struct):
    """An `image` or a `document` block."""

    source: _Source
    title: str | None = None
    context: str | None = None


class _SearchResult(Struct):
    """A `search_result` block."""

    source: str
    title: str
    content: list[Json]


class _Tool(Struct):
    """A tool that the client runs."""

    name: FunctionName
    input_schema: Schema
    description: str | None = None
    type: str = "custom"
    defer_loading: bool = False
    """Whether the model is told of the tool only after a message has referred to it."""


class _AddedTool(Struct):
    """What a `tool_addition` block adds: the name of a deferred tool, or a whole definition."""

    name: str = ""
    definition: Json | None = None


class _ToolAddition(Struct):
    """A `tool_addition` block."""

    tool: _AddedTool


class _ToolChoice(Struct):
    """The `tool_choice` field."""

    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingConfig(Struct):
    """The `thinking` field."""

    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None


class _Format(Struct):
    """The schema of a structured output."""

    type: Literal["json_schema"]
    schema: Schema


class _OutputConfig(Struct):
    """The `output_config` field."""

    effort: str | None = None
    format: Json | None = None


class RequestTranslator:
    """Translates one request, and tells its adapter what it leaves out."""

    def __init__(self, adapter: Adapter, body: Json) -> None:
        self._read, self._ignore = adapter.read_object, adapter.ignore
        self.request = self._read(body, MessagesRequest, inert=_INERT_FIELDS)
        self._mentioned_tools: set[str] = set()
        self._origins = adapter.origins
        self._origins |= {"messages": "messages", "tools": "tools"}
        has_effort = self.request.output_config.get("effort")
        self._origins["reasoning_effort"] = "output_config.effort" if has_effort else "thinking"

    def chat_fields(self) -> Json:
        request, messages = self.request, self._messages()
        output = self._read(request.output_config, _OutputConfig, "output_config")
        is_prefill = messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]
        return {
            "model": request.model,
            "messages": messages,
            "continue_final_message": is_prefill,
            # 0 asks only to cache the prompt. The adapter discards the one token.
            "max_tokens": 1 if request.max_tokens == 0 else request.max_tokens,
            "stream": request.stream,
            "stop": request.stop_sequences or None,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "top_k": request.top_k,
            "response_format": self._response_format(output),
            **self._tool_fields(),
            **self._reasoning_fields(output.effort),
        }

    def _response_format(self, output: _OutputConfig) -> Json | None:
        if (given := output.format or self.request.output_format) is None:
            return None
        schema = self._read(given, _Format, "output_config.format").schema
        return {"type": "json_schema", "json_schema": {"schema": schema}}

    def _reasoning_fields(self, effort: str | None) -> Json:
        """In this API, unlike in most chat templates, thinking is off until it is asked for."""
        if self.request.thinking is None:
            return {"reasoning_effort": effort or "none"}
        thinking = self._read(self.request.thinking, _ThinkingConfig, "thinking")
        if thinking.type == "disabled":  # The budget also stops a model that has no switch.
            return {"reasoning_effort": "none", "max_reasoning_tokens": 0}
        budget = thinking.budget_tokens
        return {"reasoning_effort": effort or "medium", "max_reasoning_tokens": budget}

    def _tool_fields(self) -> Json:
        """Call this after `_messages`, which finds the deferred tools that are now offered."""
        tools, hosted_names = [], []
        paths: dict[str, str] = {}
        for i, given in enumerate(self.request.tools):
            if (kind := given.get("type") or "custom") == "custom":
                tools.append(self._read(given, _Tool, f"tools[{i}]", _INERT_TOOL_FIELDS))
                paths[tools[-1].name] = f"tools[{i}]"
            else:  # Anthropic runs such a tool, or only Anthropic's models know its schema.
                self._ignore(f"tools.{kind}")
                hosted_names.append(str(given.get("name")))
        given = self.request.tool_choice or {"type": "auto"}
        choice = self._read(given, _ToolChoice, "tool_choice")
        # Without the hosted search that was meant to find them, deferred tools must be offered.
        if not any(name.startswith("tool_search") for name in hosted_names):
            offered = {*self._mentioned_tools, choice.name}
            tools = [each for each in tools if not each.defer_loading or each.name in offered]
        if hosted_names and (choice.name in hosted_names or (choice.type == "any" and not tools)):
            self._ignore("tool_choice")
            choice.type = "auto"
        self._origins |= {f"tools[{at}]": paths[each.name] for at, each in enumerate(tools)}
        named = {"type": "function", "function": {"name": choice.name}}
        return {
            "tools": [*map(_function_tool, tools)],
            "tool_choice": _TOOL_CHOICES.get(choice.type, named),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
        }

    def _messages(self) -> list[Json]:
        """As in Anthropic's API, consecutive messages of one role are one turn."""
        messages: list[Json] = []

        def add(turn: Iterator[Json], origin: str) -> None:
            for message in turn:
                self._origins[f"messages[{len(messages)}]"] = origin
                messages.append(message)

        add(self._system_turn([*_blocks(self.request.system, "system")]), "system")
        given = (
            (self._read(each, _Message, f"messages[{i}]", _INERT_MESSAGE_FIELDS), f"messages[{i}]")
            for i, each in enumerate(self.request.messages)
        )
        turns = {"system": self._system_turn, "user": self._user_turn}
        for role, group in groupby(given, lambda each: each[0].role):
            turn = [*group]
            blocks = [b for each, path in turn for b in _blocks(each.content, f"{path}.content")]
            add(turns.get(role, self._assistant_turn)(blocks), turn[0][1])
        if not messages:
            raise InvalidRequestError("Every message is empty", param="messages")
        return messages

    def _system_turn(self, blocks: list[tuple[Json, str]]) -> Iterator[Json]:
        parts = [part for each in blocks for part in self._parts(*each)]
        if parts and "text" in parts[0]:
            parts[:1] = _text_parts(_BILLING_LINE.sub("", parts[0]["text"]))
        if parts:
            yield {"role": "system", "content": parts}

    def _user_turn(self, blocks: list[tuple[Json, str]]) -> Iterator[Json]:
        """Results come first, because chat templates need them directly after their calls."""
        results = [each for each in blocks if each[0].get("type") == "tool_result"]
        others = [each for each in blocks if each[0].get("type") != "tool_result"]
        for block, path in results:
            result = self._read(block, _ToolResult, path, _INERT_BLOCK_FIELDS)
            parts = self._nested_parts(result.content, f"{path}.content", from_tool=True)
            content = [*_text_parts("Error:" if result.is_error else ""), *parts]
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content or ""}
        parts = [part for each in others for part in self._parts(*each, from_tool=bool(results))]
        if parts or not results:
            yield {"role": "user", "content": parts or ""}

    def _assistant_turn(self, blocks: list[tuple[Json, str]]) -> Iterator[Json]:
        parts, thoughts, calls = [], [], []
        for block, path in blocks:
            if block.get("type") == "thinking":
                thoughts.append(self._read(block, _Thinking, path, _INERT_BLOCK_FIELDS).thinking)
            elif block.get("type") == "tool_use":
                use = self._read(block, _ToolUse, path, _INERT_BLOCK_FIELDS)
                self._mentioned_tools.add(use.name)
                function = {"name": use.name, "arguments": msgspec.json.encode(use.input).decode()}
                calls.append({"id": use.id, "type": "function", "function": function})
            else:
                parts += self._parts(block, path)
        if parts or calls or any(thoughts):
            message = {"role": "assistant", "content": parts or "", "tool_calls": calls}
            yield message | {"reasoning_content": "".join(thoughts) or None}

    def _nested_parts(self, content: Content, path: str, *, from_tool: bool) -> list[Json]:
        blocks = _blocks(content, path)
        return [part for each in blocks for part in self._parts(*each, from_tool=from_tool)]

    def _parts(self, block: Json, path: str, *, from_tool: bool = False) -> list[Json]:
        """Translate a block to text and image parts."""
        match kind := block.get("type"):
            case "text":
                return _text_parts(self._read(block, _Text, path, _INERT_BLOCK_FIELDS).text)
            case "image" | "document":
                attachment = self._read(block, _Attachment, path, _INERT_BLOCK_FIELDS)
                parts = self._source_parts(kind, attachment.source, path, from_tool=from_tool)
                return [*_text_parts(attachment.title, attachment.context), *parts]
            case "search_result":
                found = self._read(block, _SearchResult, path, _INERT_BLOCK_FIELDS)
                parts = self._nested_parts(found.content, f"{path}.content", from_tool=from_tool)
                return [*_text_parts(found.title, found.source), *parts]
            case "tool_reference":
                name = self._read(block, _ToolReference, path, _INERT_BLOCK_FIELDS).tool_name
                self._mentioned_tools.add(name)
                return _text_parts(f"The tool {name} is available.")
            case "tool_addition":
                added = self._read(block, _ToolAddition, path, _INERT_BLOCK_FIELDS).tool
                self._mentioned_tools.add(added.name)
                self.request.tools += filter(None, [added.definition])
                return []
            case "tool_use" | "tool_result" | "thinking":
                role = "a user" if kind == "tool_result" else "an assistant"
                message = f"{path}: A `{kind}` block belongs in the content of {role} message"
                raise InvalidRequestError(message, param=path)
            case str():  # Such as redacted thinking, and the calls and results of hosted tools.
                self._ignore(f"messages.content.{kind}")
                return []
        raise InvalidRequestError(f"{path}: A content block needs a `type`", param=path)

    def _source_parts(
        self, kind: str, source: _Source, path: str, *, from_tool: bool
    ) -> list[Json]:
        match kind, source:
            case "image", _Source("base64", str(media_type), str(data)):
                url = f"data:{media_type};base64,{data}"
                return [{"type": "image_url", "image_url": {"url": url}}]
            case "document", _Source("text", data=str(text)):
                return _text_parts(text)
            case "document", _Source("content", content=content) if content is not None:
                return self._nested_parts(content, f"{path}.source.content", from_tool=from_tool)
        reason = (
            "An image needs a `base64` source with `media_type` and `data`: no URL is fetched"
            if kind == "image"
            else "A document needs a `text` or `content` source: no PDF is read, or URL fetched"
        )
        if not from_tool:
            raise InvalidRequestError(f"{path}: {reason}", param=f"{path}.source")
        # An agent keeps a tool's result in its history, so a refusal would end its session.
        self._ignore(f"messages.content.{kind}")
        return _text_parts(f"[The {kind} is left out, because the model cannot read its format.]")


def _function_tool(tool: _Tool) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {"type": "function", "function": function}


def _blocks(content: Content, path: str) -> Iterator[tuple[Json, str]]:
    """Yield each block with its path. A string is short for one text block."""
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return ((block, f"{path}[{i}]") for i, block in enumerate(blocks))


def _text_parts(*texts: str | None) -> list[Json]:
    return [{"type": "text", "text": text} for text in texts if text]
