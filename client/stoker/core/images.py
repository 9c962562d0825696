"""Turns the paths, bytes and PIL images in an app's messages into data URLs."""

import base64
import io
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from stoker_protocol.errors import InvalidRequestError

_SIGNATURES = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"RIFF": "webp", b"GIF8": "gif"}


def with_data_urls(message: Any) -> Any:
    """Return a message with its images as data URLs. Malformed parts are left for validation."""
    return _map_message(message, _to_data_url)


def encode_images(request: Any) -> Any:
    """Apply `with_data_urls` to a list of messages, or to those in a request's keywords."""
    return _map_request(request, _to_data_url)


def find_images(request: Any) -> tuple[Any, bool]:
    """Return a copy of a request, and whether it has images to encode. No image is read."""
    found = []

    def record(image: Any) -> Any:
        found.append(_is_image(image) or _is_path(image))
        return image

    return _map_request(request, record), any(found)


def is_sequence(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | bytearray | Mapping)


def _map_request(request: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(request, Mapping):
        keys = request.keys() & {"messages", "extra_body"}
        return {**request, **{key: _map_request(request[key], convert) for key in keys}}
    return [_map_message(each, convert) for each in request] if is_sequence(request) else request


def _map_message(message: Any, convert: Callable[[Any], Any]) -> Any:
    if not isinstance(message, Mapping) or not is_sequence(message.get("content")):
        return message
    return {**message, "content": [_map_part(each, convert) for each in message["content"]]}


def _map_part(part: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, Mapping):
        part = {"type": "image_url", "image_url": part} if _is_image(part) else part
    if not isinstance(part, Mapping) or part.get("type") != "image_url":
        return part
    given = part.get("image_url")
    fields = given if isinstance(given, Mapping) else {"url": given}
    return {**part, "image_url": {**fields, "url": convert(fields.get("url"))}}


def _is_path(value: object) -> bool:
    if isinstance(value, str):
        return not value.startswith("data:") and "://" not in value
    return isinstance(value, os.PathLike)


def _is_image(value: object) -> bool:
    return isinstance(value, os.PathLike | bytes | bytearray) or hasattr(value, "getexif")


def _to_data_url(image: Any) -> Any:
    if _is_path(image):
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
    # Check the signature in the client, so that a file that is not an image is never sent.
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
