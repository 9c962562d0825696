"""Converts a request's tools to a form that the template accepts and renders in full."""

import json
from collections.abc import Iterator
from typing import Any

from stoker_engine.parsing.json_schema import (
    DEFINITIONS,
    check_json,
    constraints,
    normalise_schema,
    resolve_schema,
)
from stoker_engine.prompt.capabilities import TemplateCapabilities
from stoker_engine.prompt.template import TemplateTool
from stoker_protocol.formats import Schema, Tool

_MAX_INLINED_CHARS = 16_384
"""The limit on `$ref` targets that are copied into one tool's parameters."""


def template_tools(tools: list[Tool]) -> list[TemplateTool]:
    """Convert tools to dicts, with every key that templates assume to be present."""
    functions = [tool.function for tool in tools]
    schemas = {f"tools[{at}].function.parameters": f.parameters for at, f in enumerate(functions)}
    check_json(schemas, "tools")
    return [
        _tool(each.name, each.description or "", normalise_schema(each.parameters or {}))
        for each in functions
    ]


def tool_variants(
    tools: list[TemplateTool], capabilities: TemplateCapabilities
) -> Iterator[list[TemplateTool]]:
    """Yield the tools in progressively simpler forms, to try until the template accepts one."""
    functions = [tool["function"] for tool in tools]
    complete = [
        # Some templates render nothing for a schema that lists no properties.
        tool
        if f["parameters"]["properties"] and capabilities.renders_full_schemas
        else _with_schema_in_descriptions(f, capabilities)
        for tool, f in zip(tools, functions, strict=True)
    ]
    yield complete
    yield _simplify(complete)
    yield [
        _tool(f["name"], _append_schema(f["description"], f["parameters"]), {}) for f in functions
    ]


def _tool(name: str, description: str, parameters: Schema) -> TemplateTool:
    parameters = {"type": "object", "properties": {}} | parameters
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _with_schema_in_descriptions(
    function: TemplateTool, capabilities: TemplateCapabilities
) -> TemplateTool:
    """Copy into the descriptions the parts of a schema that the template would drop."""
    root = function["parameters"]
    top_level = resolve_schema(
        {k: v for k, v in root.items() if (k, v) != ("properties", {})}, root
    )
    declared, budget = top_level.get("properties", {}), _MAX_INLINED_CHARS
    if not isinstance(declared, dict):  # Compiling the grammar reports this malformed schema.
        return _tool(function["name"], function["description"], root)
    properties = {}
    for key, schema in declared.items():
        if budget > 0 and (target := resolve_schema(schema, root)) is not schema:
            schema, budget = target, budget - len(json.dumps(target))
        if not _template_can_render(keywords := constraints(schema), capabilities):
            description = _append_schema(schema.get("description", ""), keywords)
            schema = schema | {"description": description}
        properties[key] = schema
    rendered_keys = {"type", "properties", "required"}
    rest = {
        k: v for k, v in constraints(top_level).items() if k not in rendered_keys and v is not False
    }
    if '"$ref"' in json.dumps([properties, rest]):
        rest |= {key: root[key] for key in DEFINITIONS if key in root}
    description = _append_schema(function["description"], rest) if rest else function["description"]
    return _tool(function["name"], description, top_level | {"properties": properties})


def _template_can_render(keywords: Schema, capabilities: TemplateCapabilities) -> bool:
    if keywords.get("type") == "string" and capabilities.renders_enums:
        return keywords.keys() <= {"type", "enum"}
    return keywords.keys() <= {"type"}


def _append_schema(description: object, schema: Schema) -> str:
    return f"{description} JSON schema: {json.dumps(schema, ensure_ascii=False)}".lstrip()


def _simplify(value: Any) -> Any:
    """Rewrite lists of types and non-string defaults, which some templates fail on."""
    if isinstance(value, list):
        return [*map(_simplify, value)]
    if not isinstance(value, dict):
        return value
    simplified = {key: _simplify(each) for key, each in value.items()}
    if isinstance(types := value.get("type"), list):
        simplified["type"] = next((each for each in types if each != "null"), "string")
    if not isinstance(value.get("default", ""), str | dict):
        simplified["default"] = json.dumps(value["default"])
    return simplified
