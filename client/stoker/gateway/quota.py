"""Shares one of the gateway's limits among its API keys."""

from collections import Counter
from collections.abc import Sized
from typing import Self

from stoker_protocol.errors import OverloadedError


class Quota:
    """Half of a limit is reserved for the keys in equal parts, and any key may use the rest."""

    def __init__(self, limit: int, unit: str, setting: str, keys: Sized) -> None:
        self._limit, self._unit, self._setting, self._keys = limit, unit, setting, keys
        self._used: Counter[str] = Counter()

    def check(self, caller: str, amount: int) -> None:
        keys = max(len(self._keys), 1)
        reserved = max(self._limit // (2 * keys), 1)
        if (beyond := self._used[caller] + amount - reserved) <= 0:
            return
        others = (used - reserved for name, used in self._used.items() if name != caller)
        if beyond + sum(each for each in others if each > 0) > self._limit - keys * reserved:
            whose = "this API key's share of " if keys > 1 else ""
            message = f"The request would exceed {whose}the limit of {self._limit} {self._unit}"
            raise OverloadedError(f"{message} ({self._setting})", limit=self._limit)

    def add(self, caller: str, amount: int) -> None:
        self._used[caller] += amount
        if not self._used[caller]:
            del self._used[caller]


class Allocation:
    """What one request holds of a quota, until its `with` block ends."""

    def __init__(self, quota: Quota, caller: str) -> None:
        self._quota, self._caller, self._amount = quota, caller, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.add(-self._amount)

    def take(self, amount: int) -> None:
        """Raises OverloadedError if the caller's share has no room for this much more."""
        self._quota.check(self._caller, amount)
        self.add(amount)

    def add(self, amount: int) -> None:
        """Count what is too late to refuse, so that it holds back the caller's next requests."""
        self._amount += amount
        self._quota.add(self._caller, amount)
