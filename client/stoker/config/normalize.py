"""Converts what users type or save to one canonical form, and suggests fixes for misspelt names.

It covers choices from a fixed list, host names, web origins and the bytes of text files.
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
from stoker_protocol.options import OPTION_SYNONYMS

T = TypeVar("T")

_SYNONYMS = {"warning": "warn"}


def match_choice(given: str, choices: Iterable[T]) -> T | None:
    """Return the choice that matches, ignoring case, or None."""
    name = given.strip().lower()
    names = (name, _SYNONYMS.get(name))
    return next((each for each in choices if str(each).lower() in names), None)


def normalize_choices(document: object, kind: type[msgspec.Struct]) -> Any:
    """Copy plain data, replacing each `Literal` field's value with its declared spelling."""
    return _normalize_value(document, msgspec.inspect.type_info(kind))


def _normalize_value(value: object, kind: Any) -> Any:
    for member in getattr(kind, "types", ()):
        value = _normalize_value(value, member)
    if isinstance(value, str):
        return match_choice(value, getattr(kind, "values", ())) or value
    if isinstance(value, list):
        return [_normalize_value(each, getattr(kind, "item_type", None)) for each in value]
    if isinstance(value, dict):
        fields = {each.name: each.type for each in getattr(kind, "fields", ())}
        return {name: _normalize_value(each, fields.get(name)) for name, each in value.items()}
    return value


def suggest_name(given: str, known: Iterable[str]) -> str | None:
    import difflib

    names = sorted(known)
    close = [name for name in names if name == OPTION_SYNONYMS.get(given)]
    close += difflib.get_close_matches(given, names, n=1, cutoff=0.7)
    close += [name for name in names if given in name.split("_") or name.startswith(given)]
    return f"Did you mean `{close[0]}`?" if close else None


def suggest_config_key(key: str, table: str, document: type[msgspec.Struct]) -> str | None:
    """Suggest the right table or spelling for an unknown key. `table` is a dotted TOML name."""
    tables = dict(_tables(msgspec.inspect.type_info(document), ""))
    for name, keys in tables.items():
        if key in keys:
            return f"It belongs in [{name}]." if name else "It belongs above every table."
    if (option := OPTION_SYNONYMS.get(key)) and option not in tables.get(table, ()):
        return f"Did you mean `{option}`? {suggest_config_key(option, table, document)}"
    return suggest_name(key, tables.get(table, ()))


def _tables(kind: Any, name: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the dotted name and the keys of each table in a msgspec type."""
    if fields := getattr(kind, "fields", ()):
        yield name, [each.name for each in fields]
    for each in fields:
        yield from _tables(each.type, f"{name}.{each.name}".lstrip("."))
    for inner in filter(None, [getattr(kind, "item_type", None), *getattr(kind, "types", ())]):
        yield from _tables(inner, name)


_DEFAULT_PORTS = {"http": 80, "https": 443}


def canonical_host(given: str) -> str:
    """Return the host in a name, HOST:PORT or URL. Raise ValueError if there is none."""
    if (text := given.strip()) == "*":
        return text
    try:
        with suppress(ValueError):  # Without brackets, a URL parser cannot read an IPv6 address.
            return str(ipaddress.ip_address(text))
        return _ascii_host(urlsplit(text if "://" in text else f"//{text}").hostname).rstrip(".")
    except ValueError as cause:
        raise ValueError(f"The allowed host {given!r} cannot be used: {cause}") from None


def canonical_origin(given: str) -> str:
    """Return the `Origin` header that this site's pages send, or raise ValueError."""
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
    # `utf-8-sig` alone would reject UTF-16, which Windows PowerShell writes by default.
    return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")


def parse_file(path: Path, language: str, loads: Callable[[str], T]) -> T:
    """Read and parse a text file. Any failure raises a `ConfigError` that names the file."""
    try:
        return loads(decode_text(path.read_bytes()))
    except OSError as cause:
        raise ConfigError(f"Cannot read {path}: {cause.strerror}") from None
    except UnicodeDecodeError as cause:
        raise ConfigError(f"{path} is not UTF-8 text: see byte {cause.start}") from None
    except (ValueError, RecursionError) as cause:
        raise ConfigError(f"{path} is not valid {language}: {cause}") from None
