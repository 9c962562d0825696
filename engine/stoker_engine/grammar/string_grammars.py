"""Translates the grammar of a string argument to a regular expression, for the schema's `pattern`.

How a string is quoted and escaped depends on the model's call syntax. llguidance can apply JSON's
escapes to a regular expression but not to a grammar, and every syntax can enforce a `pattern`.

A rule that calls itself first or last becomes a repetition. Any other recursion is unrolled as deep
as the limits allow, so the pattern never allows a text that the grammar does not.
"""

import json
import re
from functools import lru_cache
from itertools import accumulate

from stoker_engine.grammar.compiler import compiles
from stoker_engine.grammar.sources import MAX_BYTES, MAX_RULES, without_anchors
from stoker_engine.parsing.syntax import literal
from stoker_protocol.codec import validate
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.formats import GRAMMAR_KEYWORD, Schema, StringGrammar

_MAX_PATTERN_LENGTH = MAX_BYTES // 4
_MIN_DEPTH, _MAX_DEPTH = 2, 16
_NOTHING = r"[^\s\S]"

_NAME = r"[A-Za-z_][\w-]*"
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_TOKEN = re.compile(
    rf"""^[ \t]*[?!]?(?P<head>{_NAME})(?:\.-?\d+)?[ \t]*:
    | ^[ \t]*%import[ \t]+common\b(?P<imports>[^\n/#]*)
    | ^[ \t]*(?P<ignore>%ignore)
    | (?P<skipped>[ \t]++|\s|(?://|\#)[^\n]*|->[ \t]*{_NAME})
    | (?P<range>(?P<first>{_STRING})[ \t]*\.\.[ \t]*(?P<last>{_STRING}))
    | (?P<string>(?P<text>{_STRING})(?P<any_case>i\b)?)
    | (?P<regex>/(?P<expression>(?:[^/\\\n]|\\.)++)/(?P<flags>[imsux]*))
    | (?P<count>~[ \t]*\d+(?:[ \t]*\.\.[ \t]*\d+)?|\{{[\d, ]+\}})
    | (?P<name>{_NAME})
    | (?P<operator>[][()|?*+])
    | (?P<unknown>.)""",
    re.MULTILINE | re.VERBOSE | re.ASCII,
)
_BRACKETS = {"(": "(?:", "[": "(?:", "]": ")?"}
# In a translated rule, NUL characters enclose the name of another rule.
_REFERENCE = re.compile("\0([^\0]+)\0")
_IGNORE = "%ignore"

_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_EXPONENT = "[eE][+-]?[0-9]+"
_FLOAT = f"{_DECIMAL}(?:{_EXPONENT})?|[0-9]+{_EXPONENT}"
# The terminals that `%import common` offers.
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9A-Fa-f]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?(?:{_FLOAT})",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"\/\/[^\n]*",
    "SQL_COMMENT": r"--[^\n]*",
}


def with_grammar_as_pattern(schema: object, param: str, *, strict: bool) -> object:
    """Replace the grammar in an argument's schema, if it has one.

    A grammar that is too large for a pattern is not enforced, or with `strict` is refused.
    """
    if not isinstance(schema, dict) or GRAMMAR_KEYWORD not in schema:
        return schema
    try:
        grammar = validate(schema[GRAMMAR_KEYWORD], StringGrammar)
        if len(grammar.definition) > MAX_BYTES:
            raise ValueError(f"it is longer than the limit of {MAX_BYTES} characters")
        found = _string_schema(grammar.syntax, grammar.definition)
        if strict and "pattern" not in found:
            raise ValueError(f"its rules expand to over {_MAX_PATTERN_LENGTH} characters")
    except ValueError as cause:
        message = f"The grammar of `{param}` cannot be enforced: {cause}"
        raise InvalidRequestError(message, param=param) from None
    return {key: value for key, value in schema.items() if key != GRAMMAR_KEYWORD} | found


@lru_cache(64)
def _string_schema(syntax: str, definition: str) -> Schema:
    """Return the schema with the most deeply unrolled pattern that compiles."""
    if syntax == "regex":
        patterns = [without_anchors(definition)]
    else:
        patterns = _unroll(_read_lark(definition))
    for pattern in reversed(patterns):
        if compiles(schema := {"type": "string", "pattern": f"^(?:{pattern})$"}):
            return schema
    if patterns:
        raise ValueError(
            "it allows no text, or has a regular expression that is malformed or has a look-around"
        )
    return {"type": "string"}


def _unroll(rules: dict[str, str]) -> list[str]:
    """Return the patterns of `start` that fit, each with one more level of recursion.

    Return none if even shallow nesting does not fit, as the model could then not write usual texts.
    """
    patterns: list[str] = []
    expanded: dict[str, str] = {}
    order = _dependency_order(rules)
    for depth in range(_MAX_DEPTH + 1):
        previous = dict(expanded)
        for name in order:
            pieces = _REFERENCE.split(rules[name])
            pieces[1::2] = [expanded.get(each, _NOTHING) for each in pieces[1::2]]
            if sum(map(len, pieces)) > _MAX_PATTERN_LENGTH:
                return patterns if depth > _MIN_DEPTH else []
            expanded[name] = f"(?:{''.join(pieces)})"
        if expanded == previous:
            break
        patterns.append(expanded["start"])
    return patterns


def _dependency_order(rules: dict[str, str]) -> list[str]:
    """Return the rules that `start` uses. Except in a cycle, each follows those that it uses."""
    order, seen = [], set()

    def visit(name: str) -> None:
        if name not in rules:
            raise ValueError(f"`{name:.80}` is not defined")
        seen.add(name)
        for used in _REFERENCE.findall(rules[name]):
            if used not in seen:
                visit(used)
        order.append(name)

    visit("start")
    return order


def _read_lark(text: str) -> dict[str, str]:
    """Return each rule and terminal as a regular expression with references to the others."""
    bodies: dict[str, list[re.Match[str]]] = {}
    imported: dict[str, str] = {}
    body = None
    for token in _TOKEN.finditer(text.removeprefix("\ufeff").replace("\0", r"\x00")):
        match token.lastgroup:
            case "head" if token["head"] in bodies:
                raise ValueError(f"`{token['head']:.80}` is defined twice")
            case "head":
                body = bodies[token["head"]] = []
            case "ignore":
                body = bodies.setdefault(_IGNORE, [])
                body += _TOKEN.finditer("|" if body else "")
            case "imports":
                imported |= _imported_terminals(token["imports"])
            case "skipped":
                pass
            case kind if kind == "unknown" or body is None:
                line = text.count("\n", 0, token.start()) + 1
                raise ValueError(f"line {line} has an unexpected or unsupported {token[0]!r:.80}")
            case _ if body is not None:
                body.append(token)
    if len(bodies) > MAX_RULES:
        raise ValueError(f"it has more than the limit of {MAX_RULES} rules")
    gap = f"\0{_IGNORE}\0*" if _IGNORE in bodies else ""
    return imported | {
        name: _translate_rule(name, body, "" if _is_terminal(name) else gap)
        for name, body in bodies.items()
    }


def _imported_terminals(text: str) -> dict[str, str]:
    """Read what follows `%import common`: `.A`, `.A -> B` or `(A, B)`."""
    terminals = {}
    for name, alias in re.findall(r"(\w+)(?:\s*->\s*(\w+))?", text):
        if name not in _COMMON:
            raise ValueError(f"`common.{name:.80}` cannot be imported")
        terminals[alias or name] = _COMMON[name]
    return terminals


def _is_terminal(name: str) -> bool:
    return name.isupper() or name == _IGNORE


def _translate_rule(name: str, body: list[re.Match[str]], gap: str) -> str:
    """Translate `a: a X | Y a | Z` to `Y* Z X*`. `gap` is the text to allow after a terminal."""
    depths = [*accumulate((each[0] in "([") - (each[0] in ")]") for each in body)]
    if depths and (depths[-1] or min(depths) < 0):
        raise ValueError(f"the brackets of `{name:.80}` do not match")
    alternatives: list[list[str]] = [[]]
    for token, depth in zip(body, depths, strict=True):
        if token[0] == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(_translate_token(token, gap))
    itself, before, middle, after = f"\0{name}\0", [], [], []
    for items in alternatives:
        if items[:1] == [itself] and not "".join(items[1:2]).startswith(tuple("?*+{")):
            after.append("".join(items[1:]))
        elif items[-1:] == [itself]:
            before.append("".join(items[:-1]))
        else:
            middle.append("".join(items))
    core = "|".join(middle) if middle else _NOTHING
    if not (before or after):
        return core
    first, last = (f"(?:{'|'.join(each)})*" if each else "" for each in (before, after))
    return f"{first}(?:{core}){last}"


def _translate_token(token: re.Match[str], gap: str) -> str:
    match token.lastgroup:
        case "operator":
            return _BRACKETS.get(token[0], token[0])
        case "count":
            bounds = re.sub(r"[~{}\s]", "", token[0]).replace("..", ",")
            return f"{{{'0' * bounds.startswith(',')}{bounds}}}"
        case "name":
            reference = f"\0{token[0]}\0"
            return f"(?:{reference}{gap})" if gap and _is_terminal(token[0]) else reference
        case "range":
            first, last = (_unquote(token[end]) for end in ("first", "last"))
            if len(first) != 1 or len(last) != 1:
                raise ValueError(f"each end of the range {token[0]:.80} must be one character")
            flags, expression = "", rf"[\U{ord(first):08x}-\U{ord(last):08x}]"
        case "string":
            flags = token["any_case"] or ""
            expression = literal(_unquote(token["text"])).replace("\0", r"\x00")
        case _:
            flags, expression = token["flags"], without_anchors(token["expression"])
    terminal = f"(?{flags}:{expression})"
    return f"(?:{terminal}{gap})" if gap else terminal


def _unquote(string: str) -> str:
    """Read one of Lark's strings, which has JSON's escapes and two of Python's."""
    as_json = {r"\x": r"\u00", r"\'": "'"}
    try:
        text: str = json.loads(
            re.sub(r"\\.", lambda m: as_json.get(m[0], m[0]), string), strict=False
        )
        text.encode()
    except ValueError:
        raise ValueError(f"the string {string:.80} has an invalid escape") from None
    return text
