"""Sizes prefill slices from measured step times, so a step is short on any device."""

_BESIDE_OTHERS = 0.12  # Seconds that a step may take while streams wait for their next token.
_ALONE = 0.25  # Seconds otherwise. An interrupt or a newcomer waits this long.
_SMALLEST = 8
_EFFICIENT = 64  # On a CPU, flash attention is much slower on fewer tokens than this.


class Pace:
    def __init__(self, seconds_per_token: float) -> None:
        self._per_token = seconds_per_token

    def record(self, tokens: int, seconds: float) -> None:
        # Small batches are bound by memory bandwidth, and say little about large ones.
        if tokens >= _SMALLEST:
            measured = seconds / tokens
            self._per_token = min((self._per_token + measured) / 2, 2 * measured)

    def expected_seconds(self, tokens: int) -> float:
        return tokens * self._per_token

    def budget(self, decoding: int) -> int:
        """How many prompt tokens to put in a step beside `decoding` streams."""
        tokens = int((_BESIDE_OTHERS if decoding else _ALONE) / max(self._per_token, 1e-9))
        if not decoding and 4 * tokens >= _EFFICIENT:
            tokens = max(tokens, _EFFICIENT)
        return max(tokens, _SMALLEST)
