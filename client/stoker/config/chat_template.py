"""Reads a `chat_template` option that names a file. The worker is only ever sent the text."""

import json
from collections.abc import Iterable
from pathlib import Path

from stoker.config.normalize import parse_file
from stoker.config.paths import StrPath, absolute
from stoker_protocol.errors import ConfigError
from stoker_protocol.options import MAX_TEMPLATE_LENGTH, ChatOptions

_MAX_FILE_BYTES = 2**24  # This rules out a model's file, but not a large tokenizer_config.json.


def read_chat_templates(all_options: Iterable[ChatOptions | None], base: StrPath = ".") -> None:
    """Replace each `chat_template` that has no Jinja tag with the text of the file it names."""
    for options in all_options:
        if options and options.chat_template and not _has_jinja_tag(options.chat_template):
            options.chat_template = _read_template(absolute(options.chat_template, base))


def _has_jinja_tag(text: str) -> bool:
    return "{{" in text or "{%" in text


def _read_template(path: Path) -> str:
    try:
        size = path.stat().st_size
    except (OSError, ValueError):
        message = f"`chat_template` is neither Jinja text nor the name of a file: {path!s:.300}"
        raise ConfigError(message) from None
    if size > _MAX_FILE_BYTES:
        raise ConfigError(f"{path} is too large to be a chat template")
    if path.suffix.lower() == ".json":
        document = parse_file(path, "JSON", json.loads)
        text = document.get("chat_template") if isinstance(document, dict) else None
        if not isinstance(text, str):
            raise ConfigError(f"{path} has no `chat_template` key whose value is one template")
    else:
        text = parse_file(path, "Jinja", str)
        # An editor's blank lines after the last statement would end up in every prompt.
        if text.rstrip().endswith(("%}", "#}")):
            text = text.rstrip()
    if not _has_jinja_tag(text):
        raise ConfigError(f"{path} is not a chat template: it has no Jinja tag")
    if len(text) > MAX_TEMPLATE_LENGTH:
        raise ConfigError(f"The template in {path} is over {MAX_TEMPLATE_LENGTH} characters long")
    return text
