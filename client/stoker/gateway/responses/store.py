"""Keeps finished responses in memory, so that their owners can read and continue them."""

import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

MAX_BYTES = 256 * 2**20
MAX_SECONDS = 30 * 86_400
_OVERHEAD_BYTES = 1024  # Counted for each response, so that the number of them is bounded too.


@dataclass(eq=False, slots=True)
class StoredResponse:
    """One turn of a chat, as JSON. It links to the turn before it instead of copying that."""

    id: str
    owner: str
    body: bytes
    input_items: bytes
    output_items: list[bytes]
    previous: "StoredResponse | None"
    expires_at: float = 0.0
    references: int = 0
    """One while it can be retrieved, and one for each kept response that continues it."""

    @property
    def size(self) -> int:
        parts = (self.body, self.input_items, *self.output_items)
        return _OVERHEAD_BYTES + sum(map(len, parts))

    def chain(self) -> Iterator["StoredResponse"]:
        """Yield this response and all that it continues, newest first."""
        response: StoredResponse | None = self
        while response:
            yield response
            response = response.previous


class ResponseStore:
    """Each API key's responses. Any thread may call `find`, and only the event loop the rest."""

    def __init__(self, max_bytes: int = MAX_BYTES, max_seconds: float = MAX_SECONDS) -> None:
        self._max_bytes, self._max_seconds = max_bytes, max_seconds
        self._by_owner: dict[str, OrderedDict[str, StoredResponse]] = defaultdict(OrderedDict)
        self._used: Counter[str] = Counter()

    def find(self, owner: str, response_id: str) -> StoredResponse | None:
        responses = self._by_owner.get(owner)
        found = responses.get(response_id) if responses else None
        return found if found and time.time() < found.expires_at else None

    def add(self, response: StoredResponse) -> None:
        """Make room at the cost of the key that holds the most, so that none can evict another."""
        now = time.time()
        for responses in self._by_owner.values():
            while responses and (oldest := _first(responses)).expires_at <= now:
                self.delete(oldest)
        response.expires_at = now + self._max_seconds
        self._by_owner[response.owner][response.id] = response
        for each in response.chain():
            each.references += 1
            if each.references > 1:
                break
            self._used[each.owner] += each.size
        while self._used.total() > self._max_bytes:
            [(largest, _)] = self._used.most_common(1)
            self.delete(_first(self._by_owner[largest]))

    def delete(self, response: StoredResponse) -> None:
        """Its items stay in the history of the responses that continue it, until those go too."""
        del self._by_owner[response.owner][response.id]
        for each in response.chain():
            each.references -= 1
            if each.references:
                break
            self._used[each.owner] -= each.size


def _first(responses: OrderedDict[str, StoredResponse]) -> StoredResponse:
    return next(iter(responses.values()))
