"""A model as it is asked for, and as the pool holds it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from stoker_engine.model import Loaded
from stoker_protocol.options import ChatOptions, ModelType


@dataclass(frozen=True)
class Composition:
    """The engine that rewrites a request before its model answers."""

    engine: str
    settings: dict[str, Any]
    by_operator: bool


@dataclass(frozen=True)
class Wanted:
    """A model as a client asked for it, with any catalogue entry applied."""

    name: str
    source: str
    options: ChatOptions
    load_options: ChatOptions
    """For a remote client these are the operator's: it must not cause a second, larger copy."""
    type: ModelType | None = None
    integrity: str | None = None
    composition: Composition | None = None
    aliases: tuple[str, ...] = ()
    """The catalogue ids that led from `name` to `source`."""

    @property
    def embeds(self) -> bool:
        return self.type == "embedding"


@dataclass(eq=False)
class Entry:
    model: Loaded
    name: str
    sources: set[str]
    load_seconds: float
    users: int = 0
    """Requests that are using it now."""
    owners: dict[object, ChatOptions] = field(default_factory=dict)
    """Clients that have used it and not unloaded it, with what each last asked for."""
    unwanted: bool = False
    dismissed: bool = False
    """The worker's owner wants it gone, whoever holds it."""
    loaded_at: float = field(default_factory=time.monotonic)
    used_at: float = field(default_factory=time.monotonic)
    last_user: object = None
    closed_by: set[object] = field(default_factory=set)
    """Loads that wait for its memory, and meanwhile keep new requests off it."""
    yielders: set[Callable[[], object]] = field(default_factory=set)
    """Each asks one of its users to let go, if that can be replayed and no one is reading it."""

    @property
    def pinned(self) -> bool:
        return any(options.pinned for options in self.owners.values())

    def time_to_live(self, usual: float) -> float:
        asked = [options.ttl_seconds for options in self.owners.values()]
        return max((usual if each is None else each for each in asked), default=usual)
