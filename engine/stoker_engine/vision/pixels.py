"""From a data URL to upright, opaque RGB pixels."""

import base64
import io

from PIL import Image, ImageOps, UnidentifiedImageError

from stoker_protocol.errors import InvalidRequestError

MAX_PIXELS = 64_000_000
_FORMATS = ["PNG", "JPEG", "WEBP", "GIF"]
_LONGEST_SIDE = 4096  # No model looks closer than this.
_MOST_ELONGATED = 200

Image.MAX_IMAGE_PIXELS = None  # Pillow's own check would come first, with a vaguer message.


def read_pixels(url: str, place: str) -> Image.Image:
    try:
        return _flattened(_opened(url))
    except UnidentifiedImageError:
        reason = "it is not a PNG, JPEG, WebP or GIF image"
    except Exception as cause:  # Pillow's decoders raise many kinds for a damaged file.
        reason = str(cause)
    raise InvalidRequestError(f"The image at `{place}` cannot be read: {reason}", param=place)


def _opened(url: str) -> Image.Image:
    head, _, body = url.partition(",")
    if not head.endswith(";base64"):
        raise ValueError("its data URL is not base64")
    body = "".join(body.split())
    data = base64.b64decode(body + "=" * (-len(body) % 4), validate=True)
    image = Image.open(io.BytesIO(data), formats=_FORMATS)
    size = f"it is {image.width} by {image.height} pixels"
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{size}, and the limit is {MAX_PIXELS:,} in all")
    if max(image.size) > _MOST_ELONGATED * min(image.size):
        raise ValueError(f"{size}, and one side may be at most {_MOST_ELONGATED} times the other")
    return image


def _flattened(image: Image.Image) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # Converting 16 bits to 8 would clip, and not scale.
        image = image.point(lambda value: value / 257).convert("L")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("RGB")
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return image
