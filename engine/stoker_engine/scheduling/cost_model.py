"""Sizes steps from their measured times, so that a step is short on any device."""

_SMALLEST = 8
_TILE = 64  # On a CPU, flash attention is much slower on fewer tokens than this.
_DEEPER = 1.7  # What doubling a token's depth is taken to cost, until that has been measured.
_FEWEST_SEATS, _SECONDS_FOR_SEATS = 16, 0.06


class StepCostModel:
    def __init__(self, seconds_per_token: float) -> None:
        self._rates = {(0, False): seconds_per_token}
        """Seconds a token, by its band of depth and whether its step filled a tile."""

    def record(self, tokens: int, depth: int, seconds: float) -> None:
        # Small batches are bound by memory bandwidth, and say little about large ones.
        if tokens >= _SMALLEST:
            key, measured = (_band(depth), tokens >= _TILE), seconds / tokens
            self._rates[key] = min((self._rates.get(key, measured) + measured) / 2, 1.25 * measured)

    def expected_seconds(self, tokens: int, depth: int) -> float:
        return tokens * self._rate(depth, tiled=tokens >= _TILE)

    def tokens_in(self, seconds: float, depth: int, *, stretch: float = 1) -> int:
        """How many tokens fit. To fill one tile, a step may take `stretch` times as long."""
        tiles = seconds / self.expected_seconds(_TILE, depth)
        if tiles * stretch >= 1:
            return max(int(tiles), 1) * _TILE
        return min(max(int(seconds / self._rate(depth, tiled=False)), _SMALLEST), _TILE - 1)

    @property
    def seats(self) -> int:
        """How many streams a step holds before one client's must take turns."""
        return max(int(_SECONDS_FOR_SEATS / self._rate(0, tiled=False)), _FEWEST_SEATS)

    def _rate(self, depth: int, *, tiled: bool) -> float:
        band = _band(depth)
        for known in range(band, -1, -1):
            if rate := self._rates.get((known, tiled)) or self._rates.get((known, False)):
                return rate * _DEEPER ** (band - known)
        return 1e-9


def round_down_to_tiles(tokens: int) -> int:
    return tokens // _TILE * _TILE


def _band(depth: int) -> int:
    return (depth // 256).bit_length()
