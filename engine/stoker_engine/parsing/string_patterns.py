"""A string's schema as regular expressions, for where the string is not written as JSON."""

import re

from stoker_engine.parsing.syntax import any_of
from stoker_protocol.formats import Schema

_DATE = (
    "[0-9]{4}-(?:(?:0[13578]|1[02])-(?:0[1-9]|[12][0-9]|3[01])"
    "|(?:0[469]|11)-(?:0[1-9]|[12][0-9]|30)|02-(?:0[1-9]|[12][0-9]))"
)
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:[Zz]|[+-]{_CLOCK})"
_HOURS = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_DAYS = "(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(?:\.{_LABEL})*"
_ATOM = r"[A-Za-z0-9!#$%&'*+\/=?^_`{|}~-]+"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HEX = "[0-9A-Fa-f]"
_URI_TEXT = rf"(?:[A-Za-z0-9._~!$&'()*+,;=:@\/?-]|%{_HEX}{{2}})*"


def _groups(most: int) -> str:
    """Up to this many groups of an IPv6 address."""
    return f"(?:{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{0,{most - 1}}})?" if most else ""


_IPV6 = "|".join(
    [
        f"{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{7}}",
        *(f"{_groups(n)}::{_groups(7 - n)}" for n in range(8)),
    ]
)
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": rf"{_ATOM}(?:\.{_ATOM})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "ipv6": _IPV6,
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_URI_TEXT}(?:#{_URI_TEXT})?",
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}
_PATTERN_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]?|.", re.DOTALL)


def string_patterns(schema: Schema) -> list[str] | None:
    """Expressions that the whole string must each match, or None if a rule has none."""
    least, most = schema.get("minLength", 0), schema.get("maxLength")
    if not all(type(each) is int and each >= 0 for each in (least, most or 0)):
        return None
    patterns: list[str | None] = [f"(?s:.{{{least},{'' if most is None else most}}})"]
    if "enum" in schema:
        patterns.append(any_of(schema["enum"]))
    if "format" in schema:
        patterns.append(_FORMATS.get(str(schema["format"])))
    if "pattern" in schema:
        patterns.append(_as_whole_match(schema["pattern"]))
    return None if None in patterns else [*filter(None, patterns)]


def _as_whole_match(pattern: object) -> str | None:
    """A schema's pattern may match anywhere, unless it is anchored."""
    from llguidance import regex_to_lark

    if not isinstance(pattern, str):
        return None
    branches: list[list[str]] = [[]]
    depth = 0
    for token in _PATTERN_TOKEN.findall(pattern):
        depth += (token == "(") - (token == ")")
        if depth < 0:
            return None
        if token == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(token)
    # llguidance takes an anchor for no more than the end of the expression that it is in.
    whole = "|".join(
        f"{'' if '^' in each else '(?s:.*)'}{''.join(each)}{'' if '$' in each else '(?s:.*)'}"
        for each in branches
    )
    return regex_to_lark(whole, "dw")
