"""Writes the grammar of a turn's tool calls, from the first one's opening to the end."""

import re

import msgspec

from stoker_engine.dialect.families import Tags
from stoker_engine.dialect.notation import any_of, literal, pattern
from stoker_engine.dialect.toolbox import NOTES, BareString, Toolbox
from stoker_engine.grammar.sources import Source, json_grammar, standing_alone
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.formats import Function, Schema

_LISTING = NOTES | {"$defs", "definitions", "type", "properties", "required"}


def arguments_schema(function: Function, place: str) -> Schema:
    schema: Schema = {"type": "object"}
    schema |= function.parameters or {"properties": {}}
    properties, required = schema.get("properties", {}), schema.get("required", [])
    well_formed = isinstance(properties, dict) and isinstance(required, list)
    if schema["type"] != "object" or not well_formed:
        message = f"`{place}` must be an object's schema, with `properties` and a `required` list"
        raise InvalidRequestError(message, param=place)
    lists_all = "properties" in schema and all(str(key) in properties for key in required)
    # Such a schema allows any further key, which its function would not.
    closes = lists_all and schema.keys() <= _LISTING
    return schema | {"additionalProperties": False} if closes else schema


def calls_source(toolbox: Toolbox, places: dict[str, str]) -> Source:
    """`places` says where each function's schema is in the request."""
    syntax, writer = toolbox.syntax, _Writer(toolbox)
    firsts, laters = [], []
    for at, (name, schema) in enumerate(toolbox.schemas.items()):
        writer.rules.append(f"rest{at}: {writer.arguments(name, schema, places[name])}")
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
    return Source.of([lark, *writer.schemas], "tools", schemas)


class _Writer:
    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self.rules: list[str] = []
        self.schemas: list[Schema] = []

    def arguments(self, name: str, schema: Schema, place: str) -> str:
        tags = self._toolbox.syntax.tags
        written = self._tagged(name, schema, place, tags) if tags else self._json(schema)
        return f"{written} {_lexeme(self._toolbox.tail)}"

    def _json(self, schema: Schema) -> str:
        name = f"json{len(self.schemas)}"
        self.schemas.append({"name": name} | json_grammar(schema, space=" ?"))
        return f"@{name}"

    def _tagged(self, name: str, schema: Schema, place: str, tags: Tags) -> str:
        _check_taggable(schema, place)
        written = []
        for key, each in schema.get("properties", {}).items():
            if each is False:
                continue
            if bare := self._toolbox.bare.get((name, key)):
                value = self._bare(bare, tags)
            else:
                alone = standing_alone({} if each is True else each, schema)
                value = f"{self._json(alone)} /(?:{literal(tags.pad)})?{literal(tags.end)}/"
            optional = "" if key in schema.get("required", ()) else "?"
            written.append(f"({_lexeme(f' {tags.key}', key=key)} {value}){optional}")
        return " ".join(written)

    def _bare(self, bare: BareString, tags: Tags) -> str:
        pad, end = literal(tags.pad), literal(tags.end)
        text = f"/(?s:.{{{bare.min_length},{'' if bare.max_length is None else bare.max_length}}})/"
        text = f"/{any_of(bare.choices)}/" if bare.choices else text
        text = f"({text}{' | /null/' * bare.nullable}) & ~/(?s:.*){end}(?s:.*)/"
        # The pad may be left out, unless the value's own last character would be taken for it.
        padded = f"({text}) /{pad}/ | ({text} & ~/(?s:.*){pad}/)" if pad else text
        name = f"BARE{len(self.rules)}"
        self.rules.append(f"{name}: ({padded}) /{end}/")
        return name


def _check_taggable(schema: Schema, place: str) -> None:
    """Each argument gets a grammar of its own, and those cannot see each other."""
    properties = schema.get("properties", {})
    references = re.findall(
        rb'"\$ref":"(?!#/(?:\$defs|definitions)/)([^"]*)', msgspec.json.encode(schema)
    )
    faults = [
        *(f"`{key}`" for key in schema.keys() - _LISTING - {"additionalProperties"}),
        *(f"the reference {each.decode()}" for each in references),
        *(
            f"the unlisted {key!r}"
            for key in schema.get("required", ())
            if str(key) not in properties
        ),
        *(f"the key {key!r}" for key in properties if not re.fullmatch(r'[^<>"\n]+', key)),
        *(f"{key!r}" for key, each in properties.items() if not isinstance(each, dict | bool)),
    ]
    if faults:
        message = f"`{place}` cannot be enforced: this model's call syntax cannot hold {faults[0]}"
        raise InvalidRequestError(message, param=place)


def _lexeme(notation: str, **given: str) -> str:
    written = pattern(re.sub(" +", " ", notation), **{k: literal(v) for k, v in given.items()})
    return f" /{written}/" if written else ""
