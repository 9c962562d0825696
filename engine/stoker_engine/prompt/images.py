"""Decodes a prompt's images, splits them into tiles, and computes the tiles' embeddings."""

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

_MAX_CACHED_TOKENS = 16_384
_MAX_CACHED_IMAGES = 64
MAX_PIXELS = 64_000_000
_FORMATS = ["PNG", "JPEG", "WEBP", "GIF"]
_MAX_SIDE = 4096  # No model uses a higher resolution than this.
_MAX_ASPECT_RATIO = 200

Image.MAX_IMAGE_PIXELS = None  # Pillow's own check would come first, with a vaguer message.


class ImageTile:
    """A part of an image that the vision encoder processes in one pass."""

    def __init__(self, raw: "RawTile", key: bytes) -> None:
        self.raw: RawTile | None = raw
        """The preprocessed pixels. None once the tile has been encoded."""
        self.embeddings: NDArray[np.float32] = np.empty(0, np.float32)
        self.tokens = placeholders.image_placeholders(key, len(raw.offsets), raw.positions)
        self.causal, self._offsets = raw.causal, raw.offsets

    def patches(self, start: int, count: int) -> Patches:
        """Return the embeddings and relative positions of `count` tokens from `start`."""
        first_position = placeholders.count_positions(self.tokens[:start])
        origin = np.array([first_position] * 3 + [0], np.int32)
        offsets = self._offsets[start : start + count] - origin
        return Patches(self.embeddings[start : start + count], offsets, self.causal)


ImageChunks = list[list[int] | ImageTile]
"""One image in a prompt: its tiles, and the text tokens that the model puts around them."""


class ImageEncoder:
    """One model's vision encoder (projector), with an LRU cache of recent images."""

    def __init__(self, path: Path | None, weights: Weights, threads: int, max_batch: int) -> None:
        self._projector, self._max_batch = None, max_batch
        self._cache: dict[bytes, ImageChunks] = {}
        """The least recently used image comes first."""
        self._cache_lock, self._encode_lock = threading.Lock(), ComputeLock()
        self.load_error: str | None = None
        """Why the projector file could not be loaded. The model still accepts text."""
        if path:
            from stoker_engine.backend.projector import Projector

            try:
                self._projector = Projector(path, weights, threads)
            except ModelLoadError as error:
                self.load_error = f"The model cannot see, as {error}"

    @property
    def available(self) -> bool:
        return self._projector is not None

    def tokenize(self, param: str, url: str, scope: str) -> ImageChunks:
        """Split an image into tiles and text tokens. `encode` computes the embeddings later."""
        if self._projector is None:
            message = self.load_error or (
                "This model cannot see. Use one that has a projector (mmproj) file, or a catalogue"
                " entry with an `image_to_text_model`."
            )
            raise InvalidRequestError(message, param=param)
        key = hashlib.sha256(f"{scope}\0{url.partition(',')[2]}".encode()).digest()
        if (chunks := self._cache.get(key)) is None:
            image = decode_image(url, param)
            pieces = enumerate(self._projector.split_into_tiles(*image.size, image.tobytes()))
            chunks = [
                p if isinstance(p, list) else ImageTile(p, key + b"%d" % i) for i, p in pieces
            ]
            self._check_fits_batch(chunks, param)
        return self._add_to_cache(key, chunks)

    def _check_fits_batch(self, chunks: ImageChunks, param: str) -> None:
        """A non-causal tile's tokens all attend to each other, so they must share one batch."""
        tiles = (each for each in chunks if isinstance(each, ImageTile) and not each.causal)
        if (count := max((len(tile.tokens) for tile in tiles), default=0)) > self._max_batch:
            raise InvalidRequestError(
                f"The image at `{param}` has {count} tokens that must be read in one batch, which"
                f" holds {self._max_batch}. Send a smaller image, or set `image_max_tokens`.",
                param=param,
                limit=self._max_batch,
            )

    def encode(
        self,
        tiles: Iterable[ImageTile],
        compute_lock: ComputeLock,
        check_cancelled: Callable[[], object],
    ) -> int:
        """Encode the tiles that have no embeddings yet, and return how many there were.

        `check_cancelled` raises an exception to stop the work.
        """

        def pause() -> None:
            check_cancelled()
            compute_lock.yield_if_contended()

        count = 0
        for tile in tiles:
            with self._encode_lock:  # Locked per tile, so that requests can alternate.
                if tile.raw and self._projector:
                    check_cancelled()
                    with compute_lock:
                        tile.embeddings, tile.raw = self._projector.encode(tile.raw, pause), None
                    count += 1
        return count

    def close(self) -> None:
        if self._projector:
            self._projector.close()

    def _add_to_cache(self, key: bytes, chunks: ImageChunks) -> ImageChunks:
        with self._cache_lock:
            cache = self._cache
            cache[key] = chunks = cache.pop(key, chunks)
            while len(cache) > 1 and (
                len(cache) > _MAX_CACHED_IMAGES
                or sum(map(_token_count, cache.values())) > _MAX_CACHED_TOKENS
            ):
                del cache[next(iter(cache))]
            return chunks


def _token_count(chunks: ImageChunks) -> int:
    return sum(len(chunk.tokens) for chunk in chunks if isinstance(chunk, ImageTile))


def decode_image(url: str, param: str) -> Image.Image:
    """Decode a data URL to upright, opaque RGB pixels. `param` names it in an error."""
    try:
        return _to_upright_rgb(_open_data_url(url))
    except UnidentifiedImageError:
        reason = "it is not a PNG, JPEG, WebP or GIF image"
    except Exception as cause:  # Pillow's decoders raise many kinds for a damaged file.
        reason = str(cause)
    raise InvalidRequestError(f"The image at `{param}` cannot be read: {reason}", param=param)


def _open_data_url(url: str) -> Image.Image:
    head, _, body = url.partition(",")
    if not head.endswith(";base64"):
        raise ValueError("its data URL is not base64")
    body = "".join(body.split())
    data = base64.b64decode(body + "=" * (-len(body) % 4), validate=True)
    image = Image.open(io.BytesIO(data), formats=_FORMATS)
    size = f"it is {image.width} by {image.height} pixels"
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{size}, and the limit is {MAX_PIXELS:,} in all")
    if max(image.size) > _MAX_ASPECT_RATIO * min(image.size):
        raise ValueError(f"{size}, and one side may be at most {_MAX_ASPECT_RATIO} times the other")
    return image


def _to_upright_rgb(image: Image.Image) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    # `convert` alone would clip 16-bit values instead of scaling them.
    if image.mode.startswith("I"):
        image = image.point(lambda value: value / 257).convert("L")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("RGB")
    image.thumbnail((_MAX_SIDE, _MAX_SIDE))
    return image
