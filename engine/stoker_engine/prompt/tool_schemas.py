"""Writes a request's tools in a form that the template takes, and shows in full."""

import json
from collections.abc import Iterator
from typing import Any

from stoker_engine.parsing.json_schema import (
    DEFINITIONS,
    check_json,
    constraints,
    normalised,
    resolved,
)
from stoker_engine.prompt.capabilities import TemplateCapabilities
from stoker_engine.prompt.template import Turn
from stoker_protocol.formats import Schema, Tool

_MOST_INLINED = 16_384
"""Characters of definitions that are copied into one tool's parameters."""


def described(tools: list[Tool]) -> list[Turn]:
    """Templates take it for granted that these keys are there."""
    functions = [tool.function for tool in tools]
    places = {f"tools[{at}].function.parameters": f.parameters for at, f in enumerate(functions)}
    check_json(places, "tools")
    return [
        _tool(each.name, each.description or "", normalised(each.parameters or {}))
        for each in functions
    ]


def presentations(tools: list[Turn], capabilities: TemplateCapabilities) -> Iterator[list[Turn]]:
    """The tools in ever plainer forms, to try until the template takes one."""
    functions = [tool["function"] for tool in tools]
    shown = [
        # Some templates show nothing of a schema that lists no properties.
        tool
        if f["parameters"]["properties"] and capabilities.shows_whole_schemas
        else _spelled_out(f, capabilities)
        for tool, f in zip(tools, functions, strict=True)
    ]
    yield shown
    yield _simplified(shown)
    yield [_tool(f["name"], _noted(f["description"], f["parameters"]), {}) for f in functions]


def _tool(name: str, description: str, parameters: Schema) -> Turn:
    parameters = {"type": "object", "properties": {}} | parameters
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _spelled_out(function: Turn, capabilities: TemplateCapabilities) -> Turn:
    """Put into the descriptions what the template would leave out of a schema."""
    root = function["parameters"]
    whole = resolved({k: v for k, v in root.items() if (k, v) != ("properties", {})}, root)
    given, room = whole.get("properties", {}), _MOST_INLINED
    if not isinstance(given, dict):  # The grammar's error names this.
        return _tool(function["name"], function["description"], root)
    properties = {}
    for key, schema in given.items():
        if room > 0 and (target := resolved(schema, root)) is not schema:
            schema, room = target, room - len(json.dumps(target))
        if not _is_plain(rules := constraints(schema), capabilities):
            schema = schema | {"description": _noted(schema.get("description", ""), rules)}
        properties[key] = schema
    shown = {"type", "properties", "required"}
    rest = {k: v for k, v in constraints(whole).items() if k not in shown and v is not False}
    if '"$ref"' in json.dumps([properties, rest]):
        rest |= {key: root[key] for key in DEFINITIONS if key in root}
    description = _noted(function["description"], rest) if rest else function["description"]
    return _tool(function["name"], description, whole | {"properties": properties})


def _is_plain(rules: Schema, capabilities: TemplateCapabilities) -> bool:
    if rules.get("type") == "string" and capabilities.shows_enums:
        return rules.keys() <= {"type", "enum"}
    return rules.keys() <= {"type"}


def _noted(description: object, schema: Schema) -> str:
    return f"{description} JSON schema: {json.dumps(schema, ensure_ascii=False)}".lstrip()


def _simplified(value: Any) -> Any:
    """For a template that fails on a list of types, or on a default that is no string."""
    if isinstance(value, list):
        return [*map(_simplified, value)]
    if not isinstance(value, dict):
        return value
    plain = {key: _simplified(each) for key, each in value.items()}
    if isinstance(kinds := value.get("type"), list):
        plain["type"] = next((each for each in kinds if each != "null"), "string")
    if not isinstance(value.get("default", ""), str | dict):
        plain["default"] = json.dumps(value["default"])
    return plain
