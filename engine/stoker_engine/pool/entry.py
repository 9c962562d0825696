"""A model as it is asked for, and as the pool holds it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from stoker_engine.models.model import LoadedModel
from stoker_engine.runtime.jobs import ThreadQuota
from stoker_engine.store.files import ModelFiles
from stoker_protocol.model_names import canonical_name
from stoker_protocol.options import ChatOptions, ModelType
from stoker_protocol.results import ModelInfo

_MOST_SOURCES = 256


@dataclass(frozen=True)
class EngineSpec:
    """The engine that rewrites a request before its model answers."""

    engine: str
    settings: dict[str, Any]
    by_operator: bool


@dataclass(frozen=True)
class ModelSpec:
    """A model as a client asked for it, with any catalogue entry applied."""

    name: str
    source: str
    options: ChatOptions
    load_options: ChatOptions
    """For a remote client these are the operator's: it must not cause a second, larger copy."""
    type: ModelType | None = None
    integrity: str | None = None
    engine_spec: EngineSpec | None = None
    aliases: tuple[str, ...] = ()
    """The catalogue ids that led from `name` to `source`."""
    remote: bool = False
    """A remote client is not told where a model's files are."""
    threads: ThreadQuota | None = None
    """Its client's, for finding and fetching the files."""

    @property
    def embeds(self) -> bool:
        return self.type == "embedding"


@dataclass(eq=False)
class PoolEntry:
    model: LoadedModel
    spec: ModelSpec
    """The request that it is listed under."""
    files: ModelFiles
    """The model's files as they were last looked up, with their present names and times."""
    load_seconds: float
    sources: set[str] = field(default_factory=set)
    """The names that it has been asked for by, which need no lookup while it is loaded."""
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
    def name(self) -> str:
        return self.spec.name

    def describe(self) -> ModelInfo:
        info = self.model.describe(self.name)
        info.stored_id = None if self.spec.remote else self.files.id
        return info

    def is_called(self, source: str) -> bool:
        return source in self.sources or canonical_name(source) in self.files.aliases

    def note_source(self, source: str, files: ModelFiles) -> None:
        if len(self.sources) < _MOST_SOURCES:
            self.sources.add(source)
        self.files = replace(files, aliases=files.aliases | self.files.aliases)

    @property
    def pinned(self) -> bool:
        return any(options.pinned for options in self.owners.values())

    def time_to_live(self, usual: float) -> float:
        asked = [options.ttl_seconds for options in self.owners.values()]
        return max((usual if each is None else each for each in asked), default=usual)
