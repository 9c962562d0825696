"""What is behind the gateway: the interface that its routes use.

`worker_upstream.py` implements it for a single worker, and `stoker.cluster.ingress` for a cluster.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any

from stoker.core.call import Call, OnProgress
from stoker.core.call_factory import CallFactory
from stoker.core.connection import Connection
from stoker.gateway.adapter import StokerRequest
from stoker_protocol.errors import (
    AccessDeniedError,
    ModelNotFoundError,
    StokerError,
    WorkerUnavailableError,
)
from stoker_protocol.messages import (
    GetStatus,
)
from stoker_protocol.model_names import RepoName
from stoker_protocol.options import CatalogueEntry, ChatOptions
from stoker_protocol.results import Capability, ModelInfo, Status, StoredModel

DEFAULT_TAG = ":latest"
"""Ollama's clients add this to a model's name, also when they use OpenAI's routes."""

_STATUS_TIMEOUT = 1.0

Attempt = Callable[[Connection], Awaitable[None]]
"""Runs a request on this connection, and resumes from where any earlier attempt stopped."""


class Upstream(ABC):
    """The worker or workers that run the gateway's requests."""

    is_single_worker = False
    restarts = 0
    _infos: Mapping[str, ModelInfo] = {}
    """What each served model's latest load reported, by the model's id."""

    @abstractmethod
    async def run(self, body: StokerRequest, attempt: Attempt) -> None:
        """Choose a connection for the request, and call `attempt` with it."""

    @abstractmethod
    async def models(self) -> list[CatalogueEntry]:
        """Return the models that HTTP callers may use."""

    @abstractmethod
    async def why_not_ready(self) -> str | None:
        """Return None if requests can be served now, and otherwise the reason."""

    @property
    def suspended(self) -> bool:
        """Whether there is a single worker, and its latest heartbeat said that it is suspended."""
        return False

    @property
    def journal_connection(self) -> Connection | None:
        """The connection to the worker whose journal has the durable answers, if there is one."""
        return None

    async def status(self) -> Status | None:
        """Return the worker's status, if there is a single worker and it answers."""
        return None

    async def maintain(self) -> None:  # noqa: B027
        """Do any background work, for as long as the gateway runs."""

    async def model_info(self, entry: CatalogueEntry) -> ModelInfo | None:
        """Return a served model's context size and capabilities, or None until it has loaded.

        This loads nothing, and also knows a model that has since been evicted.
        """
        return self._infos.get(entry.model_id)

    async def find_model(
        self, name: str | None, *, needs: Capability = "completion"
    ) -> CatalogueEntry:
        """With no name, prefer the first model that can do what the request needs."""

        def is_unfit(entry: CatalogueEntry) -> bool:
            info = self._infos.get(entry.model_id)
            return needs not in (info.capabilities if info else ["completion"])

        models = sorted(await self.models(), key=is_unfit)
        for wanted in (name, name and name.removesuffix(DEFAULT_TAG)):
            if found := next((each for each in models if wanted in (None, each.model_id)), None):
                return found
        if name and (repo := RepoName.parse(name.removesuffix(DEFAULT_TAG))):
            for model_id, stored in (await self.downloads()).items():
                if _is_named(stored, repo):
                    return CatalogueEntry(model_id, model_id)
        served = ", ".join(each.model_id for each in models) or "none"
        message = f"The model {name!r} is not served here. The models are: {served}"
        raise ModelNotFoundError(message, param="model")

    async def downloads(self) -> dict[str, StoredModel]:
        """Return, by id, the stored models that callers may use besides those of `models`."""
        return {}

    async def describe_download(self, model_id: str) -> StoredModel | None:
        """Return the capabilities and the load plan of one of `downloads`, without loading it."""
        return None

    async def pull(self, name: str, on_progress: OnProgress) -> None:
        """Download a model for callers to use. A model that is already served needs nothing."""
        if not any(name in (m.model_id, m.model_id + DEFAULT_TAG) for m in await self.models()):
            await self._download(name.removesuffix(DEFAULT_TAG), on_progress)

    async def load(self, entry: CatalogueEntry, options: ChatOptions | None = None) -> ModelInfo:
        """Load a model now. The default is for workers that keep all their models loaded."""
        if info := await self.model_info(entry):
            return info
        raise WorkerUnavailableError(f"No worker has loaded {entry.model_id} yet")

    def unload(self, entry: CatalogueEntry) -> Call[Any] | None:
        """Start to free a model once it is idle, if workers allow that. A request reloads it."""
        return None

    async def _download(self, name: str, on_progress: OnProgress) -> None:
        raise AccessDeniedError(
            f"The model {name!r} is not served here, and this gateway downloads none. The operator"
            " can serve it, or on a single worker set `http.allow_downloads`."
        )


def _is_named(model: StoredModel, wanted: RepoName) -> bool:
    """A name without a quantisation means whichever one is stored."""
    stored = RepoName.parse(model.id)
    names = (stored, replace(stored, quant=None)) if stored else ()
    return any(each.canonical == wanted.canonical for each in names)


def ids_only(models: list[CatalogueEntry]) -> list[CatalogueEntry]:
    """Drop the sources and options, for a worker whose own catalogue already has these models."""
    return [CatalogueEntry(each.model_id, each.model_id) for each in models]


async def fetch_status(connection: Connection) -> Status | None:
    """Return the worker's status, or None if it does not answer within a second."""
    try:
        return await CallFactory(connection).ask(GetStatus, Status, _STATUS_TIMEOUT).wait_async()
    except StokerError:
        return None
