"""Predicts how long a step takes from earlier steps, so that steps stay short on any device.

A token's depth is the number of tokens before it, which it attends to.
"""

_MIN_TOKENS = 8
_TILE = 64  # On a CPU, flash attention is much slower on fewer tokens than this.
_COST_OF_DOUBLE_DEPTH = 1.7  # This factor is assumed until that depth has been measured.
_MIN_STREAMS, _SECONDS_FOR_STREAMS = 16, 0.06
_MAX_FIXED_SHARE = 0.9
_MIN_OFFLOADED_BATCH = 32  # llama.cpp computes smaller batches where the weights are.
_MEASURING_SIZES = (_TILE, 256, 1024)


class StepCostModel:
    """Moving averages of a step's fixed time, and of the time for each token by depth and size.

    A step has a large fixed cost when part of the model is in host memory: for any batch of more
    than a few tokens, llama.cpp copies those weights to the GPU and computes them there.
    """

    def __init__(self, seconds_per_token: float, *, expect_fixed_cost: bool = False) -> None:
        self._rates = {(0, False): seconds_per_token}
        """Seconds for each token, by depth bucket and by whether the step filled a tile."""
        self._expects_fixed_cost = expect_fixed_cost
        self._fixed_seconds: float | None = None
        """What a step of at least a tile costs whatever its size, once that has been measured."""
        self._last_tiled: tuple[int, float] | None = None
        self._largest_step = 0

    def record(self, tokens: int, depth: int, seconds: float) -> None:
        # Small batches are bound by memory bandwidth, and say little about large ones.
        if tokens < _MIN_TOKENS:
            return
        if tokens >= _TILE and self._expects_fixed_cost:
            self._update_fixed_cost(tokens, seconds)
            seconds -= self._fixed_seconds or 0.0
        key, measured = (_depth_bucket(depth), tokens >= _TILE), seconds / tokens
        self._rates[key] = min((self._rates.get(key, measured) + measured) / 2, 1.25 * measured)

    def _update_fixed_cost(self, tokens: int, seconds: float) -> None:
        """Two steps of very different sizes give a line, whose intercept is the fixed cost."""
        (few, short), (many, long) = sorted([self._last_tiled or (tokens, 0.0), (tokens, seconds)])
        self._last_tiled, self._largest_step = (tokens, seconds), max(self._largest_step, tokens)
        if many >= 2 * few:
            measured = max(short - few * (long - short) / (many - few), 0.0)
            previous = measured if self._fixed_seconds is None else self._fixed_seconds
            self._fixed_seconds = (previous + measured) / 2
        if self._fixed_seconds:
            self._fixed_seconds = min(self._fixed_seconds, _MAX_FIXED_SHARE * seconds)

    def expected_seconds(self, tokens: int, depth: int) -> float:
        fixed = (self._fixed_seconds or 0.0) if tokens >= _TILE else 0.0
        return fixed + tokens * self._rate(depth, tiled=tokens >= _TILE)

    def tokens_in(self, seconds: float, depth: int, *, overrun: float = 1) -> int:
        """How many tokens fit. To fill one tile, a step may take `overrun` times as long."""
        if self.expected_seconds(_TILE, depth) <= seconds * overrun:
            tokens = (seconds - (self._fixed_seconds or 0.0)) / self._rate(depth, tiled=True)
            return max(round_down_to_tiles(int(tokens)), _TILE)
        limit = _MIN_OFFLOADED_BATCH if self._expects_fixed_cost else _TILE
        return min(max(int(seconds / self._rate(depth, tiled=False)), _MIN_TOKENS), limit - 1)

    def tokens_to_amortize(self, depth: int, factor: float) -> int:
        """How many tokens take `factor` times as long as the fixed cost, or 0 if there is none.

        Until a fixed cost has been seen, this returns the sizes that would show it.
        """
        if not self._expects_fixed_cost:
            return 0
        if not self._fixed_seconds:
            return next((size for size in _MEASURING_SIZES if size >= 2 * self._largest_step), 0)
        tokens = factor * self._fixed_seconds / self._rate(depth, tiled=True)
        return max(round_down_to_tiles(int(tokens)), _TILE)

    @property
    def max_streams(self) -> int:
        """How many streams a step holds before each client's streams must take turns."""
        return max(int(_SECONDS_FOR_STREAMS / self._rate(0, tiled=False)), _MIN_STREAMS)

    def _rate(self, depth: int, *, tiled: bool) -> float:
        bucket = _depth_bucket(depth)
        # With a fixed cost, small steps run on the CPU and say nothing about large ones.
        substitute = tiled and bool(self._fixed_seconds)
        for known in range(bucket, -1, -1):
            if rate := self._rates.get((known, tiled)) or self._rates.get((known, substitute)):
                return rate * _COST_OF_DOUBLE_DEPTH ** (bucket - known)
        return 1e-9


def round_down_to_tiles(tokens: int) -> int:
    return tokens // _TILE * _TILE


def _depth_bucket(depth: int) -> int:
    return (depth // 256).bit_length()
