"""Accepts other spellings of a choice, and suggests what a misspelt name was meant to be.

Converts host names and web origins, as people type them, to the form that clients send.

Reads text as any editor or shell saves it: UTF-8 or UTF-16, with a BOM or not, and CRLF.
"""

import ipaddress
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec

from stoker_protocol.errors import ConfigError

T = TypeVar("T")

_SYNONYMS = {"warning": "warn"}


def match_choice(given: str, choices: Iterable[T]) -> T | None:
    """The choice that was meant, whatever its case."""
    name = given.strip().lower()
    names = (name, _SYNONYMS.get(name))
    return next((each for each in choices if str(each).lower() in names), None)


def with_choices_respelled(document: object, kind: type[msgspec.Struct]) -> Any:
    """Copy plain data, with each value of a `Literal` field spelled as its type spells it."""
    return _respelled(document, msgspec.inspect.type_info(kind))


def _respelled(value: object, kind: Any) -> Any:
    for member in getattr(kind, "types", ()):
        value = _respelled(value, member)
    if isinstance(value, str):
        return match_choice(value, getattr(kind, "values", ())) or value
    if isinstance(value, list):
        return [_respelled(each, getattr(kind, "item_type", None)) for each in value]
    if isinstance(value, dict):
        fields = {each.name: each.type for each in getattr(kind, "fields", ())}
        return {name: _respelled(each, fields.get(name)) for name, each in value.items()}
    return value


def suggest_name(given: str, known: Iterable[str]) -> str | None:
    import difflib

    names = sorted(known)
    close = difflib.get_close_matches(given, names, n=1, cutoff=0.7)
    close += [name for name in names if given in name.split("_") or name.startswith(given)]
    return f"Did you mean `{close[0]}`?" if close else None


def advice_on_key(key: str, table: str, document: type[msgspec.Struct]) -> str | None:
    """For a key that this TOML table, given by its dotted name, does not have."""
    tables = dict(_tables(msgspec.inspect.type_info(document), ""))
    for name, keys in tables.items():
        if key in keys:
            return f"It belongs in [{name}]." if name else "It belongs above every table."
    return suggest_name(key, tables.get(table, ()))


def _tables(kind: Any, name: str) -> Iterator[tuple[str, list[str]]]:
    if fields := getattr(kind, "fields", ()):
        yield name, [each.name for each in fields]
    for each in fields:
        yield from _tables(each.type, f"{name}.{each.name}".lstrip("."))
    for inner in filter(None, [getattr(kind, "item_type", None), *getattr(kind, "types", ())]):
        yield from _tables(inner, name)


_DEFAULT_PORTS = {"http": 80, "https": 443}


def canonical_host(given: str) -> str:
    """Take the host from a name, HOST:PORT or a URL. Raises ValueError if there is none."""
    if (text := given.strip()) == "*":
        return text
    try:
        with suppress(ValueError):  # Without brackets, a URL parser cannot read an IPv6 address.
            return str(ipaddress.ip_address(text))
        return _ascii_host(urlsplit(text if "://" in text else f"//{text}").hostname).rstrip(".")
    except ValueError as cause:
        raise ValueError(f"The allowed host {given!r} cannot be used: {cause}") from None


def canonical_origin(given: str) -> str:
    """Return the `Origin` header that this site's pages send. Raises ValueError if none would."""
    try:
        return _origin(given.strip())
    except ValueError as cause:
        raise ValueError(f"The CORS origin {given!r} cannot be used: {cause}") from None


def _origin(text: str) -> str:
    if text in ("*", "null", "file://"):
        return text
    if "://" not in text:
        raise ValueError(f"it needs a scheme, as in https://{text} or http://{text}")
    url = urlsplit(text)
    host = _ascii_host(url.hostname)
    if url.scheme in _DEFAULT_PORTS:
        port = "" if url.port in (None, _DEFAULT_PORTS[url.scheme]) else f":{url.port}"
        origin = f"{url.scheme}://[{host}]{port}" if ":" in host else f"{url.scheme}://{host}{port}"
    else:  # Browsers keep the case of an app's or an extension's own origin.
        origin = f"{url.scheme}://{url.netloc}"
    if url.path.strip("/") or url.query or url.fragment:
        raise ValueError(f"an origin has no path. To allow the whole site, give {origin}")
    return origin


def _ascii_host(host: str | None) -> str:
    if host and ":" in host:
        return str(ipaddress.ip_address(host))
    if host and "*" in host:
        raise ValueError("`*` is supported only alone, so list each name")
    name = (host or "").encode("idna").decode()
    if not re.fullmatch(r"[\w.-]+", name):
        raise ValueError("it must hold exactly one host name, such as app.example.com")
    return name


def decode_text(data: bytes) -> str:
    return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")


def parse_file(path: Path, language: str, loads: Callable[[str], T]) -> T:
    """Whatever is wrong with the file becomes a `ConfigError` that names it."""
    try:
        return loads(decode_text(path.read_bytes()))
    except OSError as cause:
        raise ConfigError(f"Cannot read {path}: {cause.strerror}") from None
    except UnicodeDecodeError as cause:
        raise ConfigError(f"{path} is not UTF-8 text: see byte {cause.start}") from None
    except (ValueError, RecursionError) as cause:
        raise ConfigError(f"{path} is not valid {language}: {cause}") from None
