"""Reads text as any editor or shell saves it: UTF-8 or UTF-16, with a BOM or not, and CRLF."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from stoker_protocol.errors import ConfigError

T = TypeVar("T")


def decode(data: bytes) -> str:
    return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")


def parse(path: Path, language: str, loads: Callable[[str], T]) -> T:
    """Whatever is wrong with the file becomes a `ConfigError` that names it."""
    try:
        return loads(decode(path.read_bytes()))
    except OSError as cause:
        raise ConfigError(f"Cannot read {path}: {cause.strerror}") from None
    except UnicodeDecodeError as cause:
        raise ConfigError(f"{path} is not UTF-8 text: see byte {cause.start}") from None
    except (ValueError, RecursionError) as cause:
        raise ConfigError(f"{path} is not valid {language}: {cause}") from None
