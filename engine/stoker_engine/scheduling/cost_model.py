"""Predicts how long a step takes from earlier steps, so that steps stay short on any device.

A token's depth is the number of tokens before it, which it attends to.
"""

_MIN_TOKENS = 8
_TILE = 64  # On a CPU, flash attention is much slower on fewer tokens than this.
_COST_OF_DOUBLE_DEPTH = 1.7  # This factor is assumed until that depth has been measured.
_MIN_STREAMS, _SECONDS_FOR_STREAMS = 16, 0.06


class StepCostModel:
    """A moving average of the time for each token, by depth and batch size."""

    def __init__(self, seconds_per_token: float) -> None:
        self._rates = {(0, False): seconds_per_token}
        """Seconds for each token, by depth bucket and by whether the step filled a tile."""

    def record(self, tokens: int, depth: int, seconds: float) -> None:
        # Small batches are bound by memory bandwidth, and say little about large ones.
        if tokens >= _MIN_TOKENS:
            key, measured = (_depth_bucket(depth), tokens >= _TILE), seconds / tokens
            self._rates[key] = min((self._rates.get(key, measured) + measured) / 2, 1.25 * measured)

    def expected_seconds(self, tokens: int, depth: int) -> float:
        return tokens * self._rate(depth, tiled=tokens >= _TILE)

    def tokens_in(self, seconds: float, depth: int, *, overrun: float = 1) -> int:
        """How many tokens fit. To fill one tile, a step may take `overrun` times as long."""
        tiles = seconds / self.expected_seconds(_TILE, depth)
        if tiles * overrun >= 1:
            return max(int(tiles), 1) * _TILE
        return min(max(int(seconds / self._rate(depth, tiled=False)), _MIN_TOKENS), _TILE - 1)

    @property
    def max_streams(self) -> int:
        """How many streams a step holds before each client's streams must take turns."""
        return max(int(_SECONDS_FOR_STREAMS / self._rate(0, tiled=False)), _MIN_STREAMS)

    def _rate(self, depth: int, *, tiled: bool) -> float:
        bucket = _depth_bucket(depth)
        for known in range(bucket, -1, -1):
            if rate := self._rates.get((known, tiled)) or self._rates.get((known, False)):
                return rate * _COST_OF_DOUBLE_DEPTH ** (bucket - known)
        return 1e-9


def round_down_to_tiles(tokens: int) -> int:
    return tokens // _TILE * _TILE


def _depth_bucket(depth: int) -> int:
    return (depth // 256).bit_length()
