"""A history as a versioned JSON file."""

import json
from typing import Any

import msgspec

from stoker.config.paths import StrPath, absolute
from stoker.conversation.history import History, checked
from stoker_protocol.errors import ConfigError
from stoker_protocol.files import write_private

VERSION = 1


class _Versioned(msgspec.Struct):
    version: int


class _Saved(_Versioned):
    messages: list[Any]
    window_start: int = 0


def write(history: History, path: StrPath) -> None:
    """Whatever stops this, the file is either the old one or the new one."""
    saved = _Saved(VERSION, list(history.messages), history.window_start)
    document = {"version": VERSION, **history.own_keys, **msgspec.structs.asdict(saved)}
    text = json.dumps(document, ensure_ascii=False, indent=2) + "\n"
    target = absolute(path).resolve()  # A link stays a link.
    target.parent.mkdir(parents=True, exist_ok=True)
    data = text.encode(errors="backslashreplace")  # This gives JSON's escape for a surrogate.
    write_private(target, [data], user_data=True)


def read(path: StrPath) -> History:
    source = absolute(path)
    try:
        return _decode(source.read_bytes())
    except (ValueError, RecursionError, msgspec.ValidationError) as cause:
        message = f"{source} cannot be loaded as a conversation: {cause}"
        raise ConfigError(message, path=str(source)) from None


def _decode(data: bytes) -> History:
    document = json.loads(data)
    version = msgspec.convert(document, _Versioned, strict=False).version
    if version != VERSION:
        advice = ". Upgrade Stoker" if version > VERSION else ""
        raise ValueError(f"Its version is {version}, and this Stoker reads {VERSION}{advice}")
    saved = msgspec.convert(document, _Saved, strict=False)
    own_keys = {key: each for key, each in document.items() if key not in _Saved.__struct_fields__}
    history = History(checked(saved.messages), saved.window_start, own_keys)
    if saved.window_start not in (0, *history.turn_starts):
        raise ValueError(f"`window_start` is {saved.window_start}, where no user message is")
    return history
