"""`client.models` and `client.aio.models`: the worker's store."""

from stoker.api.async_support import bridged
from stoker.api.keywords import ModelName
from stoker.core.call import OnProgress
from stoker.core.call_factory import CallFactory
from stoker.core.cancellation import raise_if_cancelled
from stoker_protocol.results import StoredModel


class Models:
    def __init__(self, desk: CallFactory) -> None:
        self._desk = desk

    def retrieve(self, model: ModelName, *, timeout: float | None = None) -> StoredModel:
        """A model's size, whether it is stored and whether it fits. No weights are fetched."""
        return self._desk.describe_model(model, timeout).wait()

    def pull(
        self,
        model: ModelName,
        *,
        on_progress: OnProgress | None = None,
        timeout: float | None = None,
    ) -> StoredModel:
        """Store a model without loading it. `interrupt_generate` stops it, and it resumes later."""
        return self._desk.pull_model(model, on_progress, timeout).wait()

    def delete(self, model: ModelName, *, timeout: float | None = None) -> None:
        raise_if_cancelled()  # It changes the client before it asks the worker.
        self._desk.delete_model(model, timeout).wait()

    def list(self, *, timeout: float | None = None) -> list[StoredModel]:
        return self._desk.list_models(timeout).wait()


class AsyncModels:
    def __init__(self, desk: CallFactory) -> None:
        self._desk = desk

    async def retrieve(self, model: ModelName, *, timeout: float | None = None) -> StoredModel:
        return await self._desk.describe_model(model, timeout).wait_async()

    async def pull(
        self,
        model: ModelName,
        *,
        on_progress: OnProgress | None = None,
        timeout: float | None = None,
    ) -> StoredModel:
        return await self._desk.pull_model(model, bridged(on_progress), timeout).wait_async()

    async def delete(self, model: ModelName, *, timeout: float | None = None) -> None:
        await self._desk.delete_model(model, timeout).wait_async()

    async def list(self, *, timeout: float | None = None) -> list[StoredModel]:
        return await self._desk.list_models(timeout).wait_async()
