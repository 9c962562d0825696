"""Writes the grammar of a turn's tool calls, from the first one's opening to the end."""

import json
import re

from stoker_engine.dialect.families import Tags
from stoker_engine.dialect.notation import any_of, literal, pattern
from stoker_engine.dialect.toolbox import BareString, Toolbox, constraints
from stoker_engine.grammar.schemas import enforceable, standing_alone
from stoker_engine.grammar.sources import Source, json_grammar
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.formats import Function, Schema

_LISTING = {"type", "properties", "required"}
_MOST_ARGUMENTS = 64  # llguidance's parameters have this many bits.


def arguments_schema(function: Function, place: str) -> Schema:
    schema: Schema = {"type": "object"}
    schema |= enforceable(function.parameters or {"properties": {}})
    properties, required = schema.get("properties", {}), schema.get("required", [])
    well_formed = isinstance(properties, dict) and isinstance(required, list)
    if schema["type"] != "object" or not well_formed:
        message = f"`{place}` must be an object's schema, with `properties` and a `required` list"
        raise InvalidRequestError(message, param=place)
    # Such a schema allows any further key, which its function would not.
    closes = "properties" in schema and constraints(schema).keys() <= _LISTING
    return schema | {"additionalProperties": False} if closes and not _entangled(schema) else schema


def calls_source(toolbox: Toolbox, places: dict[str, str]) -> Source:
    """`places` says where each function's schema is in the request."""
    syntax, writer = toolbox.syntax, _Writer(toolbox)
    firsts, laters = [], []
    for at, (name, schema) in enumerate(toolbox.schemas.items()):
        arguments = writer.arguments(name, schema, places[name])
        writer.rules.append(f"rest{at}: {arguments} {_lexeme(toolbox.tail)}")
        firsts.append(f"{_lexeme(f' {syntax.opening} {toolbox.head}', name=name)} rest{at}")
        laters.append(f"{_lexeme(f' {syntax.between} {toolbox.head}', name=name)} rest{at}")
    start = f"({' | '.join(firsts)})"
    start += f" ({' | '.join(laters)})*" if toolbox.several else ""
    if syntax.closing:
        start += _lexeme(f" {syntax.closing}")
    elif toolbox.several:  # Or a newline before the end would have to become another call.
        start += r" /[ \t\r\n]{1,8}/?"
    lark = {"lark_grammar": "\n".join([f"start: {start}", *writer.rules])}
    schemas = {places[name]: schema for name, schema in toolbox.schemas.items()}
    return Source.of([lark, *writer.schemas.values()], "tools", schemas)


class _Writer:
    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self.rules: list[str] = []
        self.schemas: dict[str, Schema] = {}

    def arguments(self, name: str, schema: Schema, place: str) -> str:
        tags, fault = self._toolbox.syntax.tags, _entangled(schema)
        properties = {k: v for k, v in schema.get("properties", {}).items() if v is not False}
        if not tags and (fault or schema.get("additionalProperties") is not False):
            return self._json(schema, schema)
        if fault:
            message = f"`{place}` cannot be enforced: this model's call syntax cannot hold {fault}"
            raise InvalidRequestError(message, param=place)
        written = {}
        for key, each in properties.items():
            if tags:
                value = self._tagged(self._toolbox.bare.get((name, key)), each, schema, tags)
                written[key] = f"{_lexeme(f' {tags.key}', key=key)} {value}"
            else:
                quoted = literal(json.dumps(key, ensure_ascii=False))
                written[key] = f"/{quoted}: ?/ {self._json(each, schema)}"
        listed = self._in_any_order(written, schema.get("required", []), "" if tags else "/, ?/")
        return listed if tags else f'"{{" {listed} "}}"'

    def _in_any_order(self, written: dict[str, str], required: list[str], comma: str) -> str:
        """Held to the schema's order, a model that skips ahead could never give what it skipped.

        A rule's parameter has a bit for each argument that has been given.
        """
        if not written:
            return ""
        rule, keys = f"given{len(self.rules)}", sorted(written, key=lambda key: key not in required)
        ways = (
            f"{written[k]} {rule}_more::set_bit({i}) %if bit_clear({i})" for i, k in enumerate(keys)
        )
        goes_on = f"{comma} {rule}::_ %if not(is_ones([0:{len(keys)}]))"
        ends = f'"" %if is_ones([0:{len(set(required))}])' if required else '""'
        self.rules += [f"{rule}::_ : {' | '.join(ways)}", f"{rule}_more::_ : {goes_on} | {ends}"]
        self.rules.append(f"{rule}_all: {rule}::0x0")
        return f"{rule}_all" if required else f"{rule}_all?"

    def _json(self, schema: Schema | bool, root: Schema) -> str:
        alone = standing_alone(schema, root) if isinstance(schema, dict) else {}
        alone = {key: value for key, value in alone.items() if key not in ("description", "title")}
        named = {"name": f"json{len(self.schemas)}"} | json_grammar(alone, space=" ?")
        return f"@{self.schemas.setdefault(repr(alone), named)['name']}"

    def _tagged(self, bare: BareString | None, schema: Schema, root: Schema, tags: Tags) -> str:
        pad, end = literal(tags.pad), literal(tags.end)
        if bare is None:
            return f"{self._json(schema, root)} /(?:{pad})?{end}/"
        text = f"/(?s:.{{{bare.min_length},{'' if bare.max_length is None else bare.max_length}}})/"
        text = f"/{any_of(bare.choices)}/" if bare.choices else text
        text = f"({text}{' | /null/' * ('null' in bare.others)}) & ~/(?s:.*){end}(?s:.*)/"
        # The pad may be left out, unless the value's own last character would be taken for it.
        padded = f"({text}) /{pad}/ | ({text} & ~/(?s:.*){pad}/)" if pad else text
        name = f"BARE{len(self.rules)}"
        self.rules.append(f"{name}: ({padded}) /{end}/")
        return name


def _entangled(schema: Schema) -> str | None:
    """What keeps each argument from having a grammar of its own."""
    properties = schema.get("properties", {})
    faults = [
        *(f"`{key}`" for key in constraints(schema).keys() - _LISTING - {"additionalProperties"}),
        *(
            f"the unlisted {k!r}"
            for k in schema.get("required", ())
            if properties.get(str(k), False) is False
        ),
        *(f"the key {key!r}" for key in properties if not re.fullmatch(r'[^<>"\n]+', key)),
        *(f"{key!r}" for key, each in properties.items() if not isinstance(each, dict | bool)),
        *(["keys of any name"] if schema.get("additionalProperties") and not properties else []),
        *([f"over {_MOST_ARGUMENTS} arguments"] if len(properties) > _MOST_ARGUMENTS else []),
    ]
    return faults[0] if faults else None


def _lexeme(notation: str, **given: str) -> str:
    written = pattern(re.sub(" +", " ", notation), **{k: literal(v) for k, v in given.items()})
    return f" /{written}/" if written else ""
