"""Requests that need a model and end in one reply: loads, embeddings and tokens."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

import anyio

from stoker_engine.models.embedding import EmbeddingModel
from stoker_engine.models.model import GenerativeModel, LoadedModel
from stoker_engine.pool.entry import ModelSpec
from stoker_engine.pool.pool import ModelPool
from stoker_engine.runtime.compute_lock import ComputeLock
from stoker_engine.runtime.jobs import ProgressCallback, run_cancellable
from stoker_engine.server.catalogue import Catalogue
from stoker_engine.server.quarantine import Quarantine
from stoker_engine.server.session import Session
from stoker_engine.store.files import ModelFiles
from stoker_protocol.codec import Encoding
from stoker_protocol.embeddings import CreateEmbeddingResponse, EmbeddingRequest
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.model_names import RepoName
from stoker_protocol.requests import Body, CompletionRequest
from stoker_protocol.results import ModelInfo

_LONGEST_TO_COUNT = 2**22


class Errands:
    def __init__(
        self, pool: ModelPool, catalogue: Catalogue, quarantine: Quarantine, cores: ComputeLock
    ) -> None:
        self.pool, self.catalogue, self.quarantine = pool, catalogue, quarantine
        self._cores = cores

    async def load(
        self,
        session: Session,
        spec: ModelSpec,
        crashes: int,
        report: ProgressCallback,
        on_found: Callable[[frozenset[str]], object],
    ) -> ModelInfo:
        """`on_found` is told the model's aliases, before the load that may take long."""
        files = await self.pool.fetch(spec, report, refresh=True)
        on_found(files.aliases)
        async with self._holding(session, spec, crashes, report, reloaded=files) as model:
            if bias := spec.options.logit_bias:
                check = partial(model.vocabulary.check_ids, bias, "logit_bias")
                await anyio.to_thread.run_sync(check, limiter=session.preparing)
            info = model.describe(spec.name, spec.options)
        info.stored_id = None if spec.remote else files.id
        info.aliases = sorted(n for n in files.aliases if not spec.remote or RepoName.parse(n))
        return info

    async def embed(
        self,
        session: Session,
        spec: ModelSpec,
        request: EmbeddingRequest,
        crashes: int,
        report: ProgressCallback,
        encoding: Encoding | None = None,
    ) -> CreateEmbeddingResponse:
        async with self._holding(session, spec, crashes, report) as model:
            if not isinstance(model, EmbeddingModel):
                raise InvalidRequestError(
                    f"{spec.name} is not an embedding model. To use it as one all the same, give"
                    " it a catalogue entry whose `model_type` is `embedding`.",
                    param="model",
                )
            size = model.context_size_for(spec.options)
            async with session.embedding:
                work = partial(model.embed, request, spec.name, size, self._cores, encoding)
                return await run_cancellable(work, report)

    async def tokenize(
        self,
        session: Session,
        spec: ModelSpec,
        body: Body,
        crashes: int,
        report: ProgressCallback,
    ) -> list[int]:
        """What the model would be given. An image's own tokens are -1."""

        def work(model: LoadedModel) -> list[int]:
            if isinstance(model, GenerativeModel):
                if isinstance(body, CompletionRequest) and not body.prompt:
                    return []
                now, scope = int(time.time()), session.cache_scope
                [prompt] = model.prompt_builder.build(body, now, _LONGEST_TO_COUNT, scope)
                return [max(token, -1) for token in prompt.tokens]
            if isinstance(model, EmbeddingModel) and isinstance(body, CompletionRequest):
                return model.tokenize(str(body.prompt))
            raise InvalidRequestError(f"{spec.name} is an embedding model, and takes no chat")

        async with self._holding(session, spec, crashes, report) as model:
            return await anyio.to_thread.run_sync(work, model, limiter=session.preparing)

    async def detokenize(
        self,
        session: Session,
        spec: ModelSpec,
        tokens: list[int],
        crashes: int,
        report: ProgressCallback,
    ) -> str:
        def work(model: LoadedModel) -> str:
            model.vocabulary.check_ids(tokens, "tokens")
            return model.vocabulary.decode(tokens)

        async with self._holding(session, spec, crashes, report) as model:
            return await anyio.to_thread.run_sync(work, model, limiter=session.preparing)

    @asynccontextmanager
    async def _holding(
        self,
        session: Session,
        spec: ModelSpec,
        crashes: int,
        report: ProgressCallback,
        *,
        reloaded: ModelFiles | None = None,
    ) -> AsyncIterator[LoadedModel]:
        files = reloaded or await self.pool.fetch(spec, report, refresh=False)
        async with (
            self.quarantine.admit(object(), crashes, report) as (_, watched, under_way),
            self.pool.use(spec, files, session, watched, reloading=bool(reloaded)) as model,
        ):
            under_way()
            yield model
