"""Requests that need a model and end in one reply: loads, embeddings and tokens."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import anyio

from stoker_engine.baton import Baton
from stoker_engine.embedder import Embedder
from stoker_engine.jobs import attended
from stoker_engine.model import Loaded, Model
from stoker_engine.pool.entry import Wanted
from stoker_engine.pool.pool import ModelPool
from stoker_engine.server.catalogue import Catalogue
from stoker_engine.server.quarantine import Quarantine
from stoker_engine.server.session import Session
from stoker_engine.store.report import Report
from stoker_protocol.embeddings import CreateEmbeddingResponse, EmbeddingRequest
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.requests import Body, CompletionRequest
from stoker_protocol.results import ModelInfo

_LONGEST_TO_COUNT = 2**22


class Errands:
    def __init__(
        self, pool: ModelPool, catalogue: Catalogue, quarantine: Quarantine, cores: Baton
    ) -> None:
        self.pool, self.catalogue, self.quarantine = pool, catalogue, quarantine
        self._cores = cores

    async def load(
        self, session: Session, wanted: Wanted, crashes: int, report: Report
    ) -> ModelInfo:
        async with self._holding(session, wanted, crashes, report, reloading=True) as model:
            model.vocabulary.check(wanted.options.logit_bias or (), "logit_bias")
            return model.describe(wanted.name, wanted.options)

    async def embed(
        self,
        session: Session,
        wanted: Wanted,
        request: EmbeddingRequest,
        crashes: int,
        report: Report,
    ) -> CreateEmbeddingResponse:
        async with self._holding(session, wanted, crashes, report) as model:
            if not isinstance(model, Embedder):
                raise InvalidRequestError(
                    f"{wanted.name} is not an embedding model. To use it as one all the same, give"
                    " it a catalogue entry whose `model_type` is `embedding`.",
                    param="model",
                )
            size = model.size_for(wanted.options)
            async with session.embedding:
                work = partial(model.embed, request, wanted.name, size, self._cores)
                return await attended(work, report)

    async def tokenize(
        self, session: Session, wanted: Wanted, body: Body, crashes: int, report: Report
    ) -> list[int]:
        """What the model would be given. An image's own tokens are -1."""

        def work(model: Loaded) -> list[int]:
            if isinstance(model, Model):
                if isinstance(body, CompletionRequest) and not body.prompt:
                    return []
                now, scope = int(time.time()), session.cache_scope
                [prompt] = model.prompter.build(body, now, _LONGEST_TO_COUNT, scope)
                return [max(token, -1) for token in prompt.tokens]
            if isinstance(model, Embedder) and isinstance(body, CompletionRequest):
                return model.tokenize(str(body.prompt))
            raise InvalidRequestError(f"{wanted.name} is an embedding model, and takes no chat")

        async with self._holding(session, wanted, crashes, report) as model:
            return await anyio.to_thread.run_sync(work, model, limiter=session.preparing)

    async def detokenize(
        self, session: Session, wanted: Wanted, tokens: list[int], crashes: int, report: Report
    ) -> str:
        def work(model: Loaded) -> str:
            model.vocabulary.check(tokens, "tokens")
            return model.vocabulary.decode(tokens)

        async with self._holding(session, wanted, crashes, report) as model:
            return await anyio.to_thread.run_sync(work, model, limiter=session.preparing)

    @asynccontextmanager
    async def _holding(
        self,
        session: Session,
        wanted: Wanted,
        crashes: int,
        report: Report,
        *,
        reloading: bool = False,
    ) -> AsyncIterator[Loaded]:
        files = await self.pool.fetch(wanted, report, look_again=reloading)
        async with (
            self.quarantine.admit(object(), crashes, report) as (_, watched, under_way),
            self.pool.use(wanted, files, session, watched, reloading=reloading) as model,
        ):
            under_way()
            yield model
