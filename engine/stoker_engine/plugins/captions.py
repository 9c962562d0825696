"""The `caption` engine: it replaces each image with a caption, for a model without vision.

It uses only the public plugin interface.
"""

import hashlib
from typing import Any

from stoker_protocol.plugins import EngineContext, Registry

_PROMPT = "Describe this image, with any text in it."
_CACHE_SIZE = 256


def register(plugins: Registry) -> None:
    plugins.add_engine("caption", caption_images)


async def caption_images(request: dict[str, Any], context: EngineContext) -> dict[str, Any]:
    for message in request["messages"]:
        parts = message["content"] if isinstance(message.get("content"), list) else []
        for index, part in enumerate(parts):
            if part["type"] == "image_url":
                caption = await _caption(part, context)
                parts[index] = {"type": "text", "text": f"User uploaded image: {caption}"}
    return request


async def _caption(image: dict[str, Any], context: EngineContext) -> str:
    """Caption an image, through a least-recently-used cache in the plugin's state."""
    settings, captions = context.settings, context.state
    key = hashlib.sha256(repr((image, settings)).encode()).digest()
    if key not in captions:
        question = [image, {"type": "text", "text": settings.get("prompt", _PROMPT)}]
        # Sampling is greedy, so that a restarted worker writes the same caption.
        answer = await context.chat(
            model=settings["image_to_text_model"],
            messages=[{"role": "user", "content": question}],
            temperature=0,
            max_tokens=settings.get("max_tokens", 128),
        )
        captions[key] = (answer.choices[0].message.content or "").strip()
    caption: str = captions.pop(key)
    captions[key] = caption
    if len(captions) > _CACHE_SIZE:
        del captions[next(iter(captions))]
    return caption
