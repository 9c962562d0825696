"""One model's images: each is cut into tiles at once, and encoded only when it is needed."""

import hashlib
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from stoker_engine.backend.patches import Patches
from stoker_engine.backend.weights import Weights
from stoker_engine.baton import Baton
from stoker_engine.scheduling import stand_ins
from stoker_protocol.errors import InvalidRequestError, ModelLoadError

if TYPE_CHECKING:
    from stoker_engine.backend.projector import RawTile

_KEPT_TOKENS = 16_384
_KEPT_PICTURES = 64


class Tile:
    def __init__(self, raw: "RawTile", key: bytes) -> None:
        self.raw: RawTile | None = raw
        self.rows: NDArray[np.float32] = np.empty(0, np.float32)
        self.tokens = stand_ins.for_tile(key, len(raw.offsets), raw.positions)
        self.causal, self._offsets = raw.causal, raw.offsets

    def patches(self, start: int, count: int) -> Patches:
        passed = stand_ins.positions(self.tokens[:start])
        offsets = self._offsets[start : start + count] - np.array([passed] * 3 + [0], np.int32)
        return Patches(self.rows[start : start + count], offsets, self.causal)


Picture = list[list[int] | Tile]


class Eyes:
    def __init__(self, path: Path | None, weights: Weights, threads: int) -> None:
        self._projector = None
        self._pictures: dict[bytes, Picture] = {}
        """The least recently used comes first."""
        self._remembering, self._encoding = threading.Lock(), Baton()
        self.fault: str | None = None
        """Why a projector that is there cannot be used. The model still takes text."""
        if path:
            from stoker_engine.backend.projector import Projector

            try:
                self._projector = Projector(path, weights, threads)
            except ModelLoadError as error:
                self.fault = f"The model cannot see, as {error}"

    @property
    def open(self) -> bool:
        return self._projector is not None

    def look_at(self, place: str, url: str, scope: str) -> Picture:
        if self._projector is None:
            message = self.fault or (
                "This model cannot see. Use one that has a projector (mmproj) file, or a catalogue"
                " entry with an `image_to_text_model`."
            )
            raise InvalidRequestError(message, param=place)
        key = hashlib.sha256(f"{scope}\0{url.partition(',')[2]}".encode()).digest()
        if (picture := self._pictures.get(key)) is None:
            from stoker_engine.vision.pixels import read_pixels

            image = read_pixels(url, place)
            pieces = enumerate(self._projector.cut(*image.size, image.tobytes()))
            picture = [p if isinstance(p, list) else Tile(p, key + b"%d" % i) for i, p in pieces]
        return self._remember(key, picture)

    def encode(self, tiles: Iterable[Tile], cores: Baton, check: Callable[[], object]) -> int:
        """Encode those that are not yet, and count them. `check` raises to give up."""

        def pause() -> None:
            check()
            cores.offer()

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
