"""One model's images: each is cut into tiles at once, and encoded only when it is needed.

From a data URL to upright, opaque RGB pixels.
"""

import base64
import hashlib
import io
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from stoker_engine.backend.context import Patches
from stoker_engine.backend.weights import Weights
from stoker_engine.runtime.compute_lock import ComputeLock
from stoker_engine.scheduling import placeholders
from stoker_protocol.errors import InvalidRequestError, ModelLoadError

if TYPE_CHECKING:
    from stoker_engine.backend.projector import RawTile

_KEPT_TOKENS = 16_384
_KEPT_PICTURES = 64


class Tile:
    def __init__(self, raw: "RawTile", key: bytes) -> None:
        self.raw: RawTile | None = raw
        self.rows: NDArray[np.float32] = np.empty(0, np.float32)
        self.tokens = placeholders.image_placeholders(key, len(raw.offsets), raw.positions)
        self.causal, self._offsets = raw.causal, raw.offsets

    def patches(self, start: int, count: int) -> Patches:
        passed = placeholders.count_positions(self.tokens[:start])
        offsets = self._offsets[start : start + count] - np.array([passed] * 3 + [0], np.int32)
        return Patches(self.rows[start : start + count], offsets, self.causal)


Picture = list[list[int] | Tile]


class ImageEncoder:
    def __init__(self, path: Path | None, weights: Weights, threads: int) -> None:
        self._projector = None
        self._pictures: dict[bytes, Picture] = {}
        """The least recently used comes first."""
        self._remembering, self._encoding = threading.Lock(), ComputeLock()
        self.load_error: str | None = None
        """Why a projector that is there cannot be used. The model still takes text."""
        if path:
            from stoker_engine.backend.projector import Projector

            try:
                self._projector = Projector(path, weights, threads)
            except ModelLoadError as error:
                self.load_error = f"The model cannot see, as {error}"

    @property
    def available(self) -> bool:
        return self._projector is not None

    def look_at(self, place: str, url: str, scope: str) -> Picture:
        if self._projector is None:
            message = self.load_error or (
                "This model cannot see. Use one that has a projector (mmproj) file, or a catalogue"
                " entry with an `image_to_text_model`."
            )
            raise InvalidRequestError(message, param=place)
        key = hashlib.sha256(f"{scope}\0{url.partition(',')[2]}".encode()).digest()
        if (picture := self._pictures.get(key)) is None:
            image = read_pixels(url, place)
            pieces = enumerate(self._projector.split_into_tiles(*image.size, image.tobytes()))
            picture = [p if isinstance(p, list) else Tile(p, key + b"%d" % i) for i, p in pieces]
        return self._remember(key, picture)

    def encode(self, tiles: Iterable[Tile], cores: ComputeLock, check: Callable[[], object]) -> int:
        """Encode those that are not yet, and count them. `check` raises to give up."""

        def pause() -> None:
            check()
            cores.yield_if_contended()

        count = 0
        for tile in tiles:
            with self._encoding:  # Requests take turns by the tile.
                if tile.raw and self._projector:
                    check()
                    with cores:
                        tile.rows, tile.raw = self._projector.encode(tile.raw, pause), None
                    count += 1
        return count

    def close(self) -> None:
        if self._projector:
            self._projector.close()

    def _remember(self, key: bytes, picture: Picture) -> Picture:
        with self._remembering:
            pictures = self._pictures
            pictures[key] = picture = pictures.pop(key, picture)
            while len(pictures) > 1 and (
                len(pictures) > _KEPT_PICTURES or sum(map(_size, pictures.values())) > _KEPT_TOKENS
            ):
                del pictures[next(iter(pictures))]
            return picture


def _size(picture: Picture) -> int:
    return sum(len(piece.tokens) for piece in picture if isinstance(piece, Tile))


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
