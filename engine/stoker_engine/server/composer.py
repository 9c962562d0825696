"""Runs a plugin's engine for one request, and is the context through which it calls models."""

import asyncio
import time
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import anyio
import msgspec

from stoker_engine.plugins.registry import as_plugin_error
from stoker_engine.pool.entry import ModelSpec
from stoker_engine.runtime.jobs import ProgressCallback
from stoker_engine.server.call import Relay
from stoker_engine.server.errands import Errands
from stoker_engine.server.session import Session
from stoker_engine.server.stream import Stream
from stoker_protocol.codec import validate
from stoker_protocol.completions import ChatCompletion
from stoker_protocol.embeddings import CreateEmbeddingResponse, EmbeddingRequest
from stoker_protocol.errors import AbortedError
from stoker_protocol.messages import Resume
from stoker_protocol.plugins import Engine
from stoker_protocol.requests import ChatCompletionRequest, without_ignored_fields
from stoker_protocol.results import Progress


class Composer:
    def __init__(
        self,
        generate: Callable[..., Stream],
        errands: Errands,
        session: Session,
        spec: ModelSpec,
        crashes: int,
        report: ProgressCallback,
    ) -> None:
        assert spec.engine_spec
        self._generate, self._errands, self._session = generate, errands, session
        self._engine_spec, self._crashes, self._report = spec.engine_spec, crashes, report
        self.settings: Mapping[str, Any] = spec.engine_spec.settings
        self.state = session.engine_states.setdefault(spec.engine_spec.engine, {})

    async def rewrite(self, engine: Engine, body: ChatCompletionRequest) -> ChatCompletionRequest:
        with as_plugin_error(f"The engine {self._engine_spec.engine}"):
            written = await engine(msgspec.to_builtins(body), self)
            rewritten = validate(without_ignored_fields(dict(written)), ChatCompletionRequest)
            if (rewritten.n, rewritten.model) != (body.n, body.model):
                raise ValueError("an engine cannot change `n` or `model`")
        return rewritten

    async def chat(self, *, model: str, **request: Any) -> ChatCompletion:
        body = validate(without_ignored_fields(request), ChatCompletionRequest)
        answer: asyncio.Future[ChatCompletion] = asyncio.get_running_loop().create_future()
        head = (uuid.uuid4().hex, 0, time.monotonic())
        relay = Relay(*head, answer.set_result, answer.set_exception, self._pass_on)
        resume = Resume(crashes=self._crashes)
        stream = self._generate(
            self._session,
            relay,
            body,
            self._errands.catalogue.for_engine(self._session, self._engine_spec, model),
            resume,
        )
        try:
            whole = await asyncio.shield(answer)
        finally:
            answer.add_done_callback(asyncio.Future.exception)
            stream.on_error(AbortedError("The request that wanted this has ended"))
        if any(choice.finish_reason == "abort" for choice in whole.choices):
            # If the outer request was interrupted too, it ends here.
            await anyio.lowlevel.checkpoint()
            raise AbortedError(f"The call to {model} was interrupted")
        return whole

    async def embed(self, *, model: str, **request: Any) -> CreateEmbeddingResponse:
        body = validate(without_ignored_fields(request), EmbeddingRequest)
        spec = self._errands.catalogue.for_engine(self._session, self._engine_spec, model)
        return await self._errands.embed(self._session, spec, body, self._crashes, self._report)

    def _pass_on(self, progress: Progress) -> None:
        counted = (progress.completed or 0, progress.total) if progress.total else None
        self._report(progress.stage, *counted or (round(100 * progress.progress), 100))
