"""Reads an OpenAI request body as real clients send it, and makes Stoker's strict request from it.

Clients write for OpenAI, llama-server, vLLM, Ollama and OpenRouter at once. Each step here rewrites
some of their forms in place. It leaves a value of the wrong type for validation to report.
"""

from collections.abc import Container
from typing import Any, TypeVar

from msgspec import Struct

from stoker.gateway.custom_tools import as_function
from stoker.gateway.history import Ignore, keep_orphan_results, normalize_messages
from stoker_protocol.codec import validate
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.formats import Function, NamedSchema
from stoker_protocol.requests import (
    ChatCompletionRequest,
    GenerationRequest,
    without_ignored_fields,
)

R = TypeVar("R", bound=Struct)
Fields = dict[str, Any]

# These cannot change the answer, like the fields that the native API drops.
_INERT_FIELDS = ("cache_prompt", "prompt_cache_options", "verbosity")
_ALIASES = {
    "n_cmpl": "n",
    "n_predict": "max_tokens",
    "num_predict": "max_tokens",
    "reasoning_budget_tokens": "max_reasoning_tokens",
    "repeat_penalty": "repetition_penalty",
    "thinking_budget_tokens": "max_reasoning_tokens",
}
# Other servers read a negative limit as none.
_LIMITS = ("max_tokens", "max_completion_tokens", "max_reasoning_tokens")
_THINKING_SWITCHES = ("think", "enable_thinking", "thinking", "reasoning")
# The fields that constrain the answer, each with its `response_format` type and that type's key.
_FORMAT_FIELDS = {
    "grammar": ("grammar", "grammar"),
    "json_schema": ("json_object", "schema"),
    "guided_choice": ("choice", "choices"),
    "guided_grammar": ("grammar", "grammar"),
    "guided_json": ("json_object", "schema"),
    "guided_regex": ("regex", "regex"),
}


def read_request(body: Fields, kind: type[R], ignore: Ignore) -> R:
    """Return the request that a body means, and pass the names of its unused parts to `ignore`."""
    fields = {k: v for k, v in body.items() if v is not None and k not in _INERT_FIELDS}
    # Over HTTP, only a background response is durable, since only it can be asked for again.
    known = [name for name in kind.__struct_fields__ if name != "durable"]
    spellings = _rename_aliases(fields, known)
    if kind is ChatCompletionRequest:
        _read_old_functions(fields)
        has_hosted_tools = _read_tools(fields, ignore)
        _read_tool_choice(fields, ignore)
        if has_hosted_tools:
            _drop_unmet_requirement(fields, ignore)
        _read_thinking(fields, ignore)
    fields = without_ignored_fields(fields)
    if kind is ChatCompletionRequest and isinstance(fields.get("messages"), list):
        fields["messages"] = normalize_messages(fields["messages"], ignore)
    if issubclass(kind, GenerationRequest):
        _read_sampling(fields)
        _read_format(fields, ignore)
    try:
        request = validate(_only(known, fields, "", ignore), kind)
    except InvalidRequestError as error:
        if (param := error.details.get("param")) not in spellings:
            raise
        message = error.message.replace(f"$.{param}", f"$.{spellings[param]}")
        raise InvalidRequestError(message, param=spellings[param]) from None
    if isinstance(request, ChatCompletionRequest):
        request.messages = keep_orphan_results(request.messages)
    return request


def uses_old_functions(body: Fields) -> bool:
    """Whether a chat offers `functions`, which preceded `tools` and have their own reply."""
    return bool(body.get("functions")) and not body.get("tools")


def custom_tool_names(body: Fields) -> set[str]:
    """The names of the custom tools in a chat that `read_request` has accepted."""
    return {each["custom"]["name"] for each in body.get("tools") or () if _type(each) == "custom"}


def _only(known: Container[str], fields: Fields, prefix: str, ignore: Ignore) -> Fields:
    ignore(*(prefix + k for k, value in fields.items() if k not in known and value is not None))
    return {key: value for key, value in fields.items() if key in known}


def _rename_aliases(fields: Fields, known: Container[str]) -> dict[str, str]:
    """Return the caller's spelling of each renamed field. Stoker's own name wins over an alias."""
    spellings = {}
    for alias, name in _ALIASES.items():
        if alias in fields and name in known and fields.get(name, fields[alias]) == fields[alias]:
            fields[name], spellings[name] = fields.pop(alias), alias
    return spellings


def _read_sampling(fields: Fields) -> None:
    for name in (*_LIMITS, "top_k"):
        if isinstance(value := fields.get(name), int) and value < 0:
            fields[name] = 0 if name == "top_k" else None
    if fields.get("seed") == -1:  # llama-server, vLLM and Ollama all pick a random seed for this.
        del fields["seed"]
    if fields.get("top_p") == 0:  # The smallest nucleus is the most likely token.
        fields |= {"top_p": None, "top_k": 1}
    if isinstance(stop := fields.get("stop"), list):
        fields["stop"] = [each for each in stop if each != ""]


def _read_format(fields: Fields, ignore: Ignore) -> None:
    given: Any = fields.get("response_format")
    match given:
        case {"type": "text"}:
            del fields["response_format"]
        case {"type": "json_schema", "json_schema": dict(named)}:
            _only(("type", "json_schema"), given, "response_format.", ignore)
            prefix = "response_format.json_schema."
            named = _only(NamedSchema.__struct_fields__, named, prefix, ignore)
            named = {"schema": {"type": "object"}} | named
            fields["response_format"] = {"type": "json_schema", "json_schema": named}
        case {"type": "json_object"} | {"type": "json_schema", "schema": _}:
            kept = _only(("type", "schema"), given, "response_format.", ignore)
            fields["response_format"] = kept | {"type": "json_object"}
    chosen_by = "response_format"
    for name, (kind, key) in _FORMAT_FIELDS.items():
        if (value := fields.pop(name, "")) == "":
            continue
        if fields.get("response_format") not in (None, {"type": "json_object"}):
            message = f"`{name}` and `{chosen_by}` both constrain the answer. Send one of them."
            raise InvalidRequestError(message, param=name)
        fields["response_format"], chosen_by = {"type": kind, key: value}, name


def _read_thinking(fields: Fields, ignore: Ignore) -> None:
    """Translate the switches of other servers. One that has no known form is left, and reported."""
    for name in _THINKING_SWITCHES:
        match value := fields.get(name):
            case False | {"enabled": False} | {"type": "disabled"}:
                effort = "none"
            case str(effort) | {"effort": str(effort)}:
                pass
            case True | {"enabled": True} | {"type": "enabled" | "adaptive"} | {"max_tokens": _}:
                effort = "medium"
            case _:
                continue
        if (fields.setdefault("reasoning_effort", effort) == "none") == (effort == "none"):
            del fields[name]
        if isinstance(value, dict):
            used = ("enabled", "type", "effort", "budget_tokens", "max_tokens")
            _only(used, value, f"{name}.", ignore)
            if budget := value.get("budget_tokens") or value.get("max_tokens"):
                fields.setdefault("max_reasoning_tokens", budget)


def _read_old_functions(fields: Fields) -> None:
    if not uses_old_functions(fields):
        return
    if not isinstance(functions := fields.pop("functions"), list):
        raise InvalidRequestError("`functions` must be an array", param="functions")
    fields["tools"] = [{"type": "function", "function": each} for each in functions]
    fields["parallel_tool_calls"] = False  # The reply has room for one call.
    if choice := fields.pop("function_call", None):
        named = {"type": "function", "function": choice}
        fields["tool_choice"] = choice if isinstance(choice, str) else named


def _read_tools(fields: Fields, ignore: Ignore) -> bool:
    """Return whether a hosted tool was left out."""
    if not isinstance(given := fields.get("tools"), list):
        return False
    tools = fields["tools"] = []
    for at, tool in enumerate(given):
        match _type(tool), tool:
            case "function", {"function": dict(function)}:
                _only(("type", "function"), tool, "tools.", ignore)
                function = _only(Function.__struct_fields__, function, "tools.function.", ignore)
                tools.append({"type": "function", "function": function})
            case "custom", _:
                tools.append(_custom_tool(tool, f"tools[{at}].custom", ignore))
            case "function", _:
                tools.append(tool)
            case hosted, _:  # Only its provider can run it.
                ignore(f"tools.{hosted}")
    return len(tools) < len(given)


def _type(tool: Any) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else None
    return kind if isinstance(kind, str) else "function"


def _custom_tool(tool: Fields, param: str, ignore: Ignore) -> Fields:
    _only(("type", "custom"), tool, "tools.", ignore)
    if not isinstance(custom := tool.get("custom"), dict):
        raise InvalidRequestError(f"`{param}` must be an object", param=param)
    _only(("name", "description", "format"), custom, "tools.custom.", ignore)
    match custom.get("format"):
        case None | {"type": "text"}:
            return as_function(custom.get("name"), custom.get("description"), None)
        case {"type": "grammar", "grammar": dict(grammar)}:
            return as_function(custom.get("name"), custom.get("description"), grammar)
    message = f"`{param}.format` must have the type `text`, or the type `grammar` and a `grammar`"
    raise InvalidRequestError(message, param=f"{param}.format")


def _read_tool_choice(fields: Fields, ignore: Ignore) -> None:
    match choice := fields.get("tool_choice"):
        case "any":  # Mistral's name.
            fields["tool_choice"] = "required"
        case {"type": "allowed_tools", "allowed_tools": {"tools": list(tools)} as allowed}:
            fields["tool_choice"] = allowed.get("mode", "auto")
            fields["allowed_tools"] = [
                _name(each) for each in tools if _type(each) in ("function", "custom")
            ]
        case {"type": "function" | "custom"}:
            fields["tool_choice"] = {"type": "function", "function": {"name": _name(choice)}}
        case {"type": str(hosted)} if hosted != "allowed_tools":
            ignore(f"tool_choice.{hosted}")
            del fields["tool_choice"]


def _drop_unmet_requirement(fields: Fields, ignore: Ignore) -> None:
    """A call cannot be required once the only tools that were allowed have been left out."""
    if fields.get("tool_choice") == "required" and not fields.get("allowed_tools", fields["tools"]):
        ignore("tool_choice")
        del fields["tool_choice"]


def _name(reference: Any) -> Any:
    """Return the name in a reference to a tool, whether that is nested or flat as in Responses."""
    match reference:
        case {"function": {"name": name}} | {"custom": {"name": name}} | {"name": name}:
            return name
    return None
