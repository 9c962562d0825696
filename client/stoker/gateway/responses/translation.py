"""Translates a Responses request, with the stored turns that it continues, to a chat request."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import msgspec

from stoker.gateway import custom_tools
from stoker.gateway.adapter import Adapter
from stoker.gateway.responses import schema
from stoker.gateway.responses.schema import Item, Json, Part, ResponsesRequest, Tool
from stoker.gateway.responses.store import StoredResponse
from stoker_protocol.codec import decode_json, too_large, validate
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.requests import ChatCompletionRequest
from stoker_protocol.settings import Limits

# Fields that cannot change the answer. `max_tool_calls` limits only hosted tools.
_INERT_FIELDS = ("client_metadata", "max_tool_calls", "stream_options")
# A chat completion has these, but a response has no form for them, or has its own field.
_CHAT_ONLY_FIELDS = ("function_call", "functions", "logprobs", "messages", "n")
_REFUSALS = {
    "conversation": "Stoker keeps no conversations. Use `previous_response_id` instead.",
    "prompt": "Stoker keeps no prompt templates. Use `instructions` and `input` instead.",
}
_ECHOED_DEFAULTS: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": None,
    "store": True,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "top_logprobs": 0,
    "top_p": None,
}
_ORIGINS = {"messages": "input", "reasoning_effort": "reasoning.effort", "tools": "tools"}
_HISTORY_PATH = "previous_response_id"
_UNREADABLE = Part("text", "[A part is left out, because the model cannot read its format.]")
_DEFAULT_NAMESPACE = "functions"
_ITEMS_DECODER, _ITEM_DECODER = msgspec.json.Decoder(list[Item]), msgspec.json.Decoder(Item)


class OfferedTool(NamedTuple):
    """A function or a custom tool, with the namespace that the request put it in."""

    tool: Tool
    namespace: str | None


class Translation:
    """One request in both forms. Making one raises a `StokerError` if the request is not valid."""

    def __init__(
        self,
        data: bytes,
        limits: Limits,
        adapter: Adapter,
        find_stored: Callable[[str], StoredResponse | None],
    ) -> None:
        self._adapter, self._find_stored = adapter, find_stored
        self._size, self._max_size = len(data), limits.max_frame_bytes
        body = validate(decode_json(data, limits), Json)
        self._fields = {name: value for name, value in body.items() if value is not None}
        self.request = request = self._validate()
        self.previous = self._find_previous()
        self.input_items = [*map(self._resolve, _as_items(request.input))]
        self.items = [*self._history(), *self.input_items]
        self._hosted_tools: list[Json] = []
        self._tool_paths: dict[str, str] = {}
        adapter.origins |= _ORIGINS
        self.tools = self._offered_tools()
        """By the name under which the model sees each."""

    @property
    def wants_logprobs(self) -> bool:
        request = self.request
        return "message.output_text.logprobs" in request.include or request.top_logprobs > 0

    def chat_request(self) -> ChatCompletionRequest:
        """Fields that this API does not define are passed on, so that `seed` and the like work."""
        request, fields = self.request, self._fields
        self._adapter.ignore(*(name for name in _CHAT_ONLY_FIELDS if name in fields))
        used = (*request.__struct_fields__, *_INERT_FIELDS, *_CHAT_ONLY_FIELDS)
        chat = {name: value for name, value in fields.items() if name not in used}
        if chat.get("truncation") == "disabled":
            del chat["truncation"]
        paths = (self._tool_paths[name] for name in self.tools)
        self._adapter.origins |= {f"tools[{at}]": path for at, path in enumerate(paths)}
        translated = {
            "messages": self._messages(),
            "tools": [_as_function(*each) for each in self.tools.items()] + self._hosted_tools,
            "max_tokens": request.max_output_tokens,
            "logprobs": self.wants_logprobs,
            "top_logprobs": request.top_logprobs or None,
            "reasoning_effort": request.reasoning and request.reasoning.effort,
            "response_format": request.text and _response_format(request.text.format),
            "tool_choice": self._tool_choice(),
        }
        chat |= {name: value for name, value in translated.items() if value is not None}
        return self._adapter.read_request(chat, ChatCompletionRequest)

    def echoed_fields(self) -> dict[str, msgspec.Raw]:
        """Return what a response repeats from its request. It is encoded once, for all events."""
        echoed = {name: self._fields.get(name, value) for name, value in _ECHOED_DEFAULTS.items()}
        tools = zip(self._fields.get("tools", ()), self.request.tools, strict=True)
        echoed["tools"] = [raw for raw, tool in tools if not tool.is_hosted]
        return {name: msgspec.Raw(msgspec.json.encode(value)) for name, value in echoed.items()}

    def _validate(self) -> ResponsesRequest:
        fields = self._fields
        for name, message in _REFUSALS.items():
            if fields.get(name):
                raise InvalidRequestError(message, param=name)
        if isinstance(fields.get("input"), list):
            fields["input"] = [*map(schema.tag_item, fields["input"])]
        request = validate(fields, ResponsesRequest)
        if request.background and not request.store:
            raise InvalidRequestError("A background response must be stored", param="store")
        self._adapter.ignore_unknown(fields.get("text", {}), ("format", "verbosity"), "text.")
        known = ("effort", "summary", "generate_summary")
        self._adapter.ignore_unknown(fields.get("reasoning", {}), known, "reasoning.")
        return request

    def _find_previous(self) -> StoredResponse | None:
        if not (previous_id := self.request.previous_response_id):
            return None
        if found := self._find_stored(previous_id):
            return found
        details = {"param": "previous_response_id", "code": "previous_response_not_found"}
        raise InvalidRequestError(not_stored(previous_id), **details)

    def _history(self) -> Iterator[Item]:
        turns = [*self.previous.chain()] if self.previous else []
        self._count(sum(len(each) for t in turns for each in (t.input_items, *t.output_items)))
        for turn in reversed(turns):
            yield from _ITEMS_DECODER.decode(turn.input_items)
            yield from map(_ITEM_DECODER.decode, turn.output_items)

    def _resolve(self, item: Item) -> Item:
        if isinstance(item, schema.UnsupportedItem):
            self._adapter.ignore(f"input.{item.kind}")
        if not isinstance(item, schema.ItemReference):
            return item
        match item.id.split("_"):  # `ResponseWriter` gives each item such an id.
            case [_, request_id, index] if index.isdecimal() and len(index) < 10:
                stored = self._find_stored(f"resp_{request_id}")
                if stored and int(index) < len(stored.output_items):
                    self._count(len(encoded := stored.output_items[int(index)]))
                    resolved: Item = _ITEM_DECODER.decode(encoded)
                    return resolved
        raise InvalidRequestError(not_stored(item.id), param="input")

    def _count(self, size: int) -> None:
        """Stored items count as part of the request, as if the caller had sent them again."""
        self._size += size
        if self._size > self._max_size:
            raise too_large(self._size, self._max_size)

    def _offered_tools(self) -> dict[str, OfferedTool]:
        """A tool among the input items replaces an earlier one of the same name."""
        added = [
            (item.tools, path)
            for item, path in self._with_paths()
            if isinstance(item, schema.AdditionalTools)
        ]
        offered: dict[str, OfferedTool] = {}
        for tools, path in ((self.request.tools, ""), *added):
            in_this_list: dict[str, OfferedTool] = {}
            for each, tool_path in self._flatten(tools, None, path):
                name = _flat_name(each.namespace, each.tool.name or "")
                if in_this_list.setdefault(name, each) is not each:
                    raise InvalidRequestError(f"Two tools are named {name!r}", param="tools")
                self._tool_paths[name] = _HISTORY_PATH if path == _HISTORY_PATH else tool_path
            offered |= in_this_list
        return offered

    def _flatten(
        self, tools: Iterable[Tool], namespace: str | None, parent_path: str
    ) -> Iterator[tuple[OfferedTool, str]]:
        """Yield each function and custom tool with its path in the body."""
        for at, tool in enumerate(tools):
            path = f"{parent_path}.tools[{at}]".removeprefix(".")
            if tool.is_hosted:
                self._hosted_tools.append({"type": tool.type})
            elif tool.type == "namespace":
                yield from self._flatten(_members(tool), tool.name, path)
            else:
                yield OfferedTool(tool, namespace), path

    def _with_paths(self) -> Iterator[tuple[Item, str]]:
        """Yield each item with the path in the body that brought it."""
        is_text = isinstance(self.request.input, str)
        for at, item in enumerate(self.items, len(self.input_items) - len(self.items)):
            yield item, _HISTORY_PATH if at < 0 else "input" if is_text else f"input[{at}]"

    def _tool_choice(self) -> str | Json:
        choice = self.request.tool_choice
        if isinstance(choice, str):
            return choice
        if choice.type != "allowed_tools":
            return self._chosen(choice)
        allowed = [*map(self._chosen, choice.tools)]
        return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": allowed}}

    def _chosen(self, choice: schema.ToolChoice) -> Json:
        return {"type": choice.type, "name": _flat_name(choice.namespace, choice.name)}

    def _messages(self) -> list[Json]:
        instructions = self.request.instructions
        messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
        origins = ["instructions"] * len(messages)
        for item, path in self._with_paths():
            match item:
                case schema.Message("assistant", content):
                    _add_to_answer(messages, "content", _content(content))
                case schema.Message(role, content):
                    messages.append({"role": role, "content": _content(content)})
                case schema.Reasoning() if text := item.text:
                    _add_to_answer(messages, "reasoning_content", [text])
                case schema.FunctionCall() | schema.CustomToolCall():
                    _add_to_answer(messages, "tool_calls", [_tool_call(item)])
                case schema.FunctionOutput(call_id, output):
                    parts = _content(self._readable(output))
                    messages.append({"role": "tool", "tool_call_id": call_id, "content": parts})
            origins += [path] * (len(messages) - len(origins))
        if not messages:
            raise InvalidRequestError("`input` has no message", param="input")
        for at, (message, origin) in enumerate(zip(messages, origins, strict=True)):
            self._adapter.origins[f"messages[{at}]"] = origin
            if "reasoning_content" in message:
                message["reasoning_content"] = "".join(message["reasoning_content"])
        return messages

    def _readable(self, output: str | list[schema.OutputPart]) -> str | list[Part]:
        if isinstance(output, str):
            return output
        self._adapter.ignore(*(f"input.output.{p.type}" for p in output if not p.is_readable))
        return [part if part.is_readable else _UNREADABLE for part in output]


def not_stored(unknown_id: str) -> str:
    return (
        f"{unknown_id!r:.100} is not stored for this API key. It may not have finished, or have"
        " been made with `store` false, deleted, evicted, or lost when the gateway restarted."
    )


def _as_items(value: str | list[Item]) -> list[Item]:
    return [schema.Message("user", value)] if isinstance(value, str) else value


def _add_to_answer(messages: list[Json], field: str, value: list[str] | list[Json]) -> None:
    """Join the items of one answer into one message, so that the prompt repeats what was cached.

    Anything that follows a call joins it too, because the call's result must come next.
    """
    last = messages[-1] if messages else {}
    has_ended = field != "tool_calls" and "content" in last and "tool_calls" not in last
    if last.get("role") != "assistant" or has_ended:
        messages.append(last := {"role": "assistant"})
    last.setdefault(field, []).extend(value)


def _content(content: str | list[Part]) -> list[Json]:
    parts = [Part("text", content)] if isinstance(content, str) else content
    return [
        {"type": "image_url", "image_url": part.image_url}
        if part.type == "input_image"
        else {"type": "text", "text": part.text or part.refusal or ""}
        for part in parts
    ]


def _tool_call(call: schema.FunctionCall | schema.CustomToolCall) -> Json:
    if isinstance(call, schema.CustomToolCall):
        arguments = custom_tools.as_arguments(call.input)
    else:
        arguments = call.arguments
    function = {"name": _flat_name(call.namespace, call.name), "arguments": arguments}
    return {"type": "function", "id": call.call_id, "function": function}


def _flat_name(namespace: str | None, name: str) -> str:
    """Local models know no namespaces. This is the form in which agents name MCP tools for them."""
    if not namespace or namespace == _DEFAULT_NAMESPACE:
        return name
    return f"{namespace.rstrip('_')}__{name}"


def _members(namespace: Tool) -> list[Tool]:
    """The namespace's description goes to its first tool, so that the prompt has it once."""
    if not (namespace.description and namespace.tools):
        return namespace.tools
    first, *others = namespace.tools
    description = f"{namespace.description}\n\n{first.description or ''}".rstrip()
    return [msgspec.structs.replace(first, description=description), *others]


def _as_function(name: str, offered: OfferedTool) -> Json:
    tool = offered.tool
    if tool.type == "custom":
        grammar = None
        if tool.format and tool.format.type == "grammar":
            grammar = {"syntax": tool.format.syntax, "definition": tool.format.definition}
        return custom_tools.as_function(name, tool.description, grammar)
    details = {"description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": {"name": name, "strict": tool.strict} | details}


def _response_format(text_format: Json | None) -> Json | None:
    """A chat completion has the same formats, but nests the fields of a schema."""
    if not text_format or text_format.get("type") != "json_schema":
        return text_format
    named_schema = {name: value for name, value in text_format.items() if name != "type"}
    return {"type": "json_schema", "json_schema": named_schema}
