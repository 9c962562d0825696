"""Explains why a chat missed the prefix cache, though it nearly matched a recent one.

A prefix cache is useless after the first token that differs. So a prompt that diverges from a
recent one and then repeats much of it wastes work, which its client can often avoid. An ordinary
next turn does not diverge, and a new question on a shared system prompt repeats nothing afterwards.

This runs on the preparation threads, and keeps no text: only tokens and hashes.
"""

import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile, zip_longest

import numpy as np
from numpy.typing import NDArray

from stoker_protocol.completions import CacheMiss
from stoker_protocol.requests import Body, ChatCompletionRequest

MIN_REPEATED_TOKENS = 32
"""A miss that costs fewer tokens than this is not worth explaining."""
_REMEMBERED_CHATS = 32
_NGRAM = 16  # Shorter runs of tokens recur by chance, or as part of the template.
_SKETCH_SIZE = 128
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True, eq=False)
class _Fingerprint:
    """What is remembered of one chat."""

    scope: str
    client: int
    tokens: NDArray[np.int32]
    messages: list[int]
    """The hash of each message."""
    system_count: int
    """How many system messages the chat starts with."""
    tools: list[int]
    settings: dict[str, int]
    """The hashes of the other fields that change the prompt, by name."""
    sketch: frozenset[int]
    """A MinHash sample of the tokens, and the messages' hashes. Similar chats share much of it."""

    def is_extended_by(self, later: "_Fingerprint") -> bool:
        same_start = later.messages[: len(self.messages)] == self.messages
        same_setup = (self.tools, self.settings) == (later.tools, later.settings)
        return same_start and same_setup and self.scope == later.scope


class CacheMissExplainer:
    """Compares each of one model's chats with the recent chats of the same cache scope."""

    def __init__(self) -> None:
        self._recent: list[_Fingerprint] = []
        """The latest turn of each conversation. The newest comes first."""
        self._lock = threading.Lock()

    def explain(
        self, body: Body, template: str | None, tokens: list[int], scope: str, client: object
    ) -> CacheMiss | None:
        """Remember a chat, and return where it diverges from one that it nearly matches."""
        if not isinstance(body, ChatCompletionRequest) or len(tokens) <= MIN_REPEATED_TOKENS:
            return None
        new = _fingerprint(body, template, tokens, scope, hash(client))
        with self._lock:
            recent = [each for each in self._recent if each.scope == scope]
            self._remember(new)
        nearest = max(recent, key=lambda each: len(each.sketch & new.sketch), default=None)
        return _compare(nearest, new) if nearest else None

    def _remember(self, new: _Fingerprint) -> None:
        """Make room at the cost of the client with the most chats, such as a batch job."""
        self._recent = [new, *(each for each in self._recent if not each.is_extended_by(new))]
        if len(self._recent) > _REMEMBERED_CHATS:
            counts = Counter(each.client for each in self._recent)
            self._recent.remove(max(reversed(self._recent), key=lambda each: counts[each.client]))


def _fingerprint(
    body: ChatCompletionRequest, template: str | None, tokens: list[int], scope: str, client: int
) -> _Fingerprint:
    array = np.array(tokens).astype(np.int32)  # An image's placeholders may wrap around.
    messages, tools = ([hash(repr(x)) for x in each] for each in (body.messages, body.tools))
    system = takewhile(lambda each: each.role in ("system", "developer"), body.messages)
    settings = {
        "chat_template": template,
        "chat_template_kwargs": body.chat_template_kwargs,
        "reasoning_effort": body.reasoning_effort,
        "tool_choice": body.tool_choice == "none" and bool(tools),  # This hides the tools.
    }
    hashes = {name: hash(repr(value)) for name, value in settings.items()}
    sample = np.sort(_ngram_hashes(array))[:_SKETCH_SIZE].tolist()
    sketch = frozenset([*sample, *messages])
    return _Fingerprint(scope, client, array, messages, len([*system]), tools, hashes, sketch)


def _compare(old: _Fingerprint, new: _Fingerprint) -> CacheMiss | None:
    shorter = min(len(old.tokens), len(new.tokens))
    matched = int(np.append(old.tokens[:shorter] != new.tokens[:shorter], True).argmax())
    if shorter - matched < MIN_REPEATED_TOKENS:
        return None
    found = np.isin(_ngram_hashes(new.tokens[matched:]), _ngram_hashes(old.tokens[matched:]))
    # A token is repeated if any n-gram that contains it is.
    repeated = int(np.count_nonzero(np.convolve(found, np.ones(_NGRAM))))
    if repeated < MIN_REPEATED_TOKENS or 2 * (matched + repeated) < len(old.tokens):
        return None
    return CacheMiss(_first_change(old, new), matched, repeated)


def _first_change(old: _Fingerprint, new: _Fingerprint) -> str:
    """Name what changed. Tools and settings come before every message but the system prompt."""
    if old.is_extended_by(new):  # The template has rewritten an earlier turn, or the date.
        return "chat_template"
    message = _first_difference(old.messages, new.messages)
    if message is None or message >= max(old.system_count, new.system_count):
        if (tool := _first_difference(old.tools, new.tools)) is not None:
            return f"tools[{tool}]"
        for name, value in new.settings.items():
            if value != old.settings[name]:
                return name
    return f"messages[{message}]"


def _first_difference(old: Sequence[int], new: Sequence[int]) -> int | None:
    return next((at for at, (a, b) in enumerate(zip_longest(old, new)) if a != b), None)


def _ngram_hashes(tokens: NDArray[np.int32]) -> NDArray[np.uint64]:
    """Return a polynomial hash, modulo 2^64, of each run of `_NGRAM` tokens."""
    powers = np.cumprod(np.full(_NGRAM, _HASH_MULTIPLIER))
    return np.asarray(np.convolve(tokens.astype(np.uint64), powers, "valid"), np.uint64)
