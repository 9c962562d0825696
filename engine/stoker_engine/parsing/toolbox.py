"""The functions that one request may call, in its model's syntax."""

from stoker_engine.parsing.families import CallSyntax
from stoker_engine.parsing.notation import any_of, literal, pattern
from stoker_engine.parsing.scanner import Cues, compile_cues
from stoker_engine.parsing.values import TaggedValue
from stoker_protocol.formats import Schema

KEY = r'[^<>"\n]{1,256}'
"""What can name an argument that stands between tags."""


class Toolbox:
    def __init__(
        self,
        syntax: CallSyntax,
        schemas: dict[str, Schema],
        *,
        several: bool,
        python_types: frozenset[str] = frozenset(),
    ) -> None:
        self.syntax, self.schemas, self.python_types = syntax, schemas, python_types
        self.several = several and syntax.between is not None
        self.head, self.tail = syntax.call.split("$arguments")
        # A call has begun at the first byte of its arguments. Until then it could be any text.
        head = pattern(self.head, name=f"(?P<name>{any_of(list(schemas))})")
        head += pattern(" ") + "(?P<again><)" if syntax.tags else r"(?P<again>\{)"
        self.first_call = pattern(f" {syntax.opening} " if syntax.opening else " ") + head
        self.next_call = compile_cues(call=head)
        self._values: dict[tuple[str, str | None], TaggedValue] = {}
        if tags := syntax.tags:
            key = pattern(tags.key, key='(?P<name>[^<>"\\n]{1,1024})')  # It counts bytes.
            self.next_key = compile_cues(key=key, tail=pattern(self.tail.strip()))
            self.value_end = compile_cues(end=f"(?:{literal(tags.pad)})?{literal(tags.end)}")

    def value(self, name: str, key: str | None) -> TaggedValue:
        """How an argument stands between tags. None is any that the schema does not list."""
        schema = self.schemas[name]
        listed = schema.get("properties", {})
        key = key if key in listed else None
        if (name, key) not in self._values:
            given = schema.get("additionalProperties", True) if key is None else listed[key]
            self._values[name, key] = TaggedValue.of(given, schema, self.python_types)
        return self._values[name, key]

    def after_arguments(self) -> tuple[Cues, Cues]:
        """What follows the arguments of the last call, and what follows those of any call."""
        syntax, tail = self.syntax, "" if self.syntax.tags else self.tail
        end = pattern(f"{tail} {syntax.closing}".rstrip() + " ")
        further = pattern(f"{tail} {syntax.between or ''} {self.head} ", name=r"[\w.-]{1,128}")
        return compile_cues(end=end), compile_cues(end=end, further=further)
