"""Turns a family's syntax into regular expressions that both Python and llguidance read.

Text stands for itself, except that a space is a little optional whitespace, `(a;b)` is either,
`$id` is an id that the model makes up, and the caller gives `$name` and `$key`.
"""

import re

_MEANINGS = {" ": r"[ \t\r\n]{0,8}", "(": "(?:", ";": "|", ")": ")", "$id": "[A-Za-z0-9_]{1,32}"}
_SYMBOL = re.compile(r"\$(?:id|name|key)|.", re.DOTALL)
_ESCAPES = {"\n": r"\n", "\r": r"\r"} | {each: "\\" + each for each in r"\.+*?()|[]{}^$/"}


def pattern(notation: str, **given: str) -> str:
    meanings = _MEANINGS | {f"${name}": value for name, value in given.items()}
    return "".join(meanings.get(each) or literal(each) for each in _SYMBOL.findall(notation))


def literal(text: str) -> str:
    return "".join(_ESCAPES.get(each, each) for each in text)


def any_of(texts: list[str]) -> str:
    return f"(?:{'|'.join(map(literal, texts))})"
