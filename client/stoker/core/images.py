"""Turns the paths, bytes and PIL images in an app's messages into data URLs."""

import base64
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stoker_protocol.errors import InvalidRequestError

_SIGNATURES = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"RIFF": "webp", b"GIF8": "gif"}


def with_data_urls(message: Any) -> Any:
    """A copy, if anything had to change. Whatever is malformed is left for validation to name."""
    if not isinstance(message, Mapping) or not isinstance(message.get("content"), list | tuple):
        return message
    return {**message, "content": [*map(_part, message["content"])]}


def _part(part: Any) -> Any:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, Mapping):
        part = {"type": "image_url", "image_url": part} if _is_image(part) else part
    if not isinstance(part, Mapping) or part.get("type") != "image_url":
        return part
    given = part.get("image_url")
    fields = given if isinstance(given, Mapping) else {"url": given}
    return {**part, "image_url": {**fields, "url": _url(fields.get("url"))}}


def _is_image(value: object) -> bool:
    return isinstance(value, os.PathLike | bytes | bytearray) or hasattr(value, "getexif")


def _url(image: Any) -> Any:
    is_path = isinstance(image, str) and not image.startswith("data:") and "://" not in image
    if is_path or isinstance(image, os.PathLike):
        try:
            image = Path(image).expanduser().read_bytes()
        except (OSError, ValueError) as cause:
            reason = getattr(cause, "strerror", cause)
            message = f"Cannot read the image {os.fspath(image):.200}: {reason}"
            raise InvalidRequestError(message, param="messages") from None
    elif hasattr(image, "getexif"):
        image = _as_png(image)
    if not isinstance(image, bytes | bytearray):
        return image
    # Checking here keeps any other file on this machine out of the request.
    kind = next((name for start, name in _SIGNATURES.items() if image.startswith(start)), None)
    if kind is None:
        raise InvalidRequestError("An image is not PNG, JPEG, WebP or GIF", param="messages")
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"


def _as_png(image: Any) -> bytes:
    exif, data = image.getexif(), io.BytesIO()
    if image.mode not in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16"):
        image = image.convert("RGBA")
    image.save(data, "PNG", exif=exif, compress_level=1)
    return data.getvalue()
