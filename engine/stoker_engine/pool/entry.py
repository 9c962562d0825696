"""The pool's records: a model as a client requests it, and as the pool holds it."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from stoker_engine.models.loading import ModelLoader
from stoker_engine.models.model import LoadedModel
from stoker_engine.runtime.jobs import ProgressCallback, ThreadQuota
from stoker_engine.store.files import ModelFiles, open_gguf
from stoker_engine.store.store import Store
from stoker_protocol.errors import ModelLoadError
from stoker_protocol.model_names import canonical_name
from stoker_protocol.options import ChatOptions, LoraAdapter, ModelType
from stoker_protocol.results import ModelInfo

_MAX_SOURCES = 256
_SECONDS_BEFORE_RETRY = 300


@dataclass(frozen=True)
class EngineSpec:
    """Names the plugin engine that rewrites a request before the model answers it."""

    engine: str
    settings: dict[str, Any]
    by_operator: bool


@dataclass(frozen=True)
class ModelSpec:
    """A model as a client requested it, with any catalogue entry applied."""

    name: str
    source: str
    options: ChatOptions
    load_options: ChatOptions
    """A remote client gets the operator's options, so that it cannot load a second, larger copy."""
    type: ModelType | None = None
    integrity: str | None = None
    engine_spec: EngineSpec | None = None
    aliases: tuple[str, ...] = ()
    """The catalogue ids that led from `name` to `source`."""
    remote: bool = False
    """A remote client is not told where a model's files are."""
    threads: ThreadQuota | None = None
    """The client's thread quota, which limits its lookups and downloads."""

    @property
    def embeds(self) -> bool:
        return self.type == "embedding"

    @property
    def adapters(self) -> tuple[LoraAdapter, ...]:
        return self.load_options.adapters

    @property
    def draft_model(self) -> str | None:
        return self.load_options.draft_model

    def stored_files(self, store: Store, path: Path, projector: Path | None = None) -> ModelFiles:
        """The model at this path, with those of its other files that need no download."""
        adapters, draft = store.stored_adapters(self.adapters), store.stored_draft(self.draft_model)
        return replace(open_gguf(path, projector), adapters=adapters, draft=draft)

    def check_type(self, found: ModelType) -> None:
        if self.type not in (None, found) and (self.type, found) != ("LLM", "VLM"):
            raise ModelLoadError(f"{self.name} has the `model_type` {found}, not {self.type}")

    def fetch(self, store: Store, report: ProgressCallback) -> ModelFiles:
        return store.fetch(self.source, report, self.integrity, self.adapters, self.draft_model)

    def loader(self, files: ModelFiles) -> ModelLoader:
        return ModelLoader(files, self.load_options, embeds=self.embeds)


@dataclass(frozen=True)
class FailedReplacement:
    """A load with a larger context, which failed after the smaller copy was evicted for it."""

    context_size: int
    message: str
    failed_at: float = field(default_factory=time.monotonic)

    def rules_out(self, spec: ModelSpec) -> bool:
        """Whether to refuse this load, so that a client's retries do not each evict the copy."""
        is_recent = time.monotonic() - self.failed_at < _SECONDS_BEFORE_RETRY
        return is_recent and (spec.load_options.context_window_size or 0) >= self.context_size


@dataclass(eq=False)
class PoolEntry:
    """A loaded model, with the clients and requests that hold it."""

    model: LoadedModel
    spec: ModelSpec
    """The spec whose name the model is listed under."""
    files: ModelFiles
    """The model's files as they were last looked up, with their current names and times."""
    load_seconds: float
    sources: set[str] = field(default_factory=set)
    """The names by which the model was requested. They need no lookup while it is loaded."""
    users: int = 0
    """The number of requests that are using the model now."""
    owners: dict[object, ChatOptions] = field(default_factory=dict)
    """The clients that have used the model and not unloaded it, with their latest options."""
    unload_requested: bool = False
    """A client unloaded the model, so it is evicted once it has no owners and no users."""
    unload_forced: bool = False
    """The operator unloaded the model, so it is evicted once idle, even if it has owners."""
    loaded_at: float = field(default_factory=time.monotonic)
    used_at: float = field(default_factory=time.monotonic)
    last_user: object = None
    """The client whose request most recently began to use the model."""
    drained_by: set[object] = field(default_factory=set)
    """The pending evictions that keep new requests off the model."""
    admission: asyncio.Event = field(default_factory=asyncio.Event)
    """New requests wait for this event while the model is being drained."""
    preempt_callbacks: set[Callable[[], object]] = field(default_factory=set)
    """Each asks a request to release the model. Only an unread stream that can be replayed does."""
    failed_replacement: FailedReplacement | None = None

    @property
    def name(self) -> str:
        return self.spec.name

    def admit_waiting(self) -> None:
        """Wake the requests that are waiting now. Later ones wait for the next call."""
        self.admission.set()
        self.admission = asyncio.Event()

    def describe(self) -> ModelInfo:
        info = self.model.describe(self.name)
        info.stored_id = None if self.spec.remote else self.files.id
        info.lora_adapters = [] if self.spec.remote else [*self.files.requested_adapters]
        info.draft_model = None if self.spec.remote else self.model.options.draft_model
        return info

    def has_name(self, source: str) -> bool:
        return source in self.sources or canonical_name(source) in self.files.aliases

    def has_adapters(self, adapters: tuple[LoraAdapter, ...] | None) -> bool:
        """Whether the model was requested with these adapters. None matches any."""
        return adapters in (None, self.files.requested_adapters, self.spec.adapters)

    def add_source(self, source: str, files: ModelFiles) -> None:
        if len(self.sources) < _MAX_SOURCES:
            self.sources.add(source)
        draft = files.draft or self.files.draft  # A client that names none shares the loaded one.
        self.files = replace(files, aliases=files.aliases | self.files.aliases, draft=draft)

    @property
    def pinned(self) -> bool:
        return any(options.pinned for options in self.owners.values())

    def time_to_live(self, default: float) -> float:
        """The longest idle time that any owner asked for, in seconds."""
        requested = [options.ttl_seconds for options in self.owners.values()]
        return max((default if each is None else each for each in requested), default=default)
