"""The lifecycle that every request goes through: admit, resolve the model, run, reply."""

import inspect
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskGroup

from stoker_engine.server.context import REPLY_LATER, RequestContext, ServerState
from stoker_engine.server.handlers import HANDLERS, Handler
from stoker_engine.server.request import PendingRequest, as_stoker_error
from stoker_engine.server.session import Session
from stoker_protocol import messages as m
from stoker_protocol.client_state import kind_needed_by
from stoker_protocol.errors import AccessDeniedError, WorkerUnavailableError

SHUTTING_DOWN = WorkerUnavailableError("The worker is shutting down")
_OPERATORS_ONLY = (
    "A remote client may not see or stop other clients' work, unless its key is an operator's"
    " (--operator)"
)

_RunsModel = m.GenerationParams | m.WorkParams


class Dispatcher:
    """Runs the handler of each request, in the order in which its client sent them."""

    def __init__(self, server: ServerState, tasks: TaskGroup, on_done: Callable[[], None]) -> None:
        """`on_done` is called whenever a request's work has finished."""
        self._server, self._tasks, self._on_done = server, tasks, on_done

    def dispatch(self, session: Session, request: PendingRequest) -> None:
        handler = HANDLERS[type(request.message)]
        context: RequestContext[Any] = RequestContext(self._server, session, request)
        try:
            if self._answer_repeat(handler, context):
                return
            release = self._admit(handler, context)
        except Exception as cause:
            return request.fail(as_stoker_error(cause))
        if isinstance(context.params, _RunsModel) and not _named_model(context.params):
            context.default_model = session.reloads.model(kind_needed_by(context.params))
        if context.awaits_reload:
            context.deferred_start = partial(self._run, handler, context, release)
        else:
            self._run(handler, context, release)

    def _answer_repeat(self, handler: Handler, context: RequestContext[Any]) -> bool:
        session, request = context.session, context.request
        if not (handler.queued or handler.has_effects):
            return False
        # A resumed Init differs from the original, so a generation is recognised by uuid alone.
        opens_stream = isinstance(context.params, m.GenerationParams | m.AttachParams)
        if opens_stream and request.uuid in session.streams:
            self._server.admission.check_unanswered(len(session.unanswered))
            (stream := session.streams[request.uuid]).attach(request)
            if stream.streamed:
                session.latest_stream = request.uuid
            return True
        if session.deduplicator.answer_repeat(request):
            return True
        session.deduplicator.track(request, store_reply=handler.has_effects)
        return False

    def _admit(self, handler: Handler, context: RequestContext[Any]) -> Callable[[], None]:
        """Refuse the request, or count it against the limits and return what releases them."""
        server, session = self._server, context.session
        if handler.admin_only and server.remote and session.key[0] not in server.operator_keys:
            raise AccessDeniedError(_OPERATORS_ONLY)
        if not handler.queued:
            return self._on_done
        server.admission.check_unanswered(len(session.unanswered))
        if server.draining:
            raise SHUTTING_DOWN
        held = ExitStack()
        held.callback(self._on_done)
        held.callback(server.admission.reserve_bytes(session, context.request.size))
        session.queued[context] = None
        held.callback(session.queued.pop, context)
        return held.close

    def _run(
        self, handler: Handler, context: RequestContext[Any], release: Callable[[], None]
    ) -> None:
        try:
            self._resolve_model(context)
            result = handler.run(context)
            if inspect.iscoroutine(result):
                context.cancel_scope = scope = anyio.CancelScope()
                self._tasks.start_soon(_await_result, result, context, scope, release)
                return
            if result is not REPLY_LATER:
                context.request.reply(result)
        except Exception as cause:
            context.request.fail(as_stoker_error(cause))
        release()

    def _resolve_model(self, context: RequestContext[Any]) -> None:
        """Fix which model is meant now, so that the client's later messages cannot change it."""
        resolve, params = self._server.catalogue.resolve, context.params
        if isinstance(params, _RunsModel):
            name = _named_model(params) or self._default_name(context)
            context.model = resolve(context.session, name, params.chat_opts)
            counted = params.resume if isinstance(params, m.GenerationParams) else params
            context.crashes = counted.crashes if counted else 0
        elif isinstance(params, m.StoreParams):
            context.model = resolve(context.session, params.model_id, None)
        else:
            return
        context.report = context.request.progress_callback(context.model.name)

    def _default_name(self, context: RequestContext[Any]) -> str:
        assert context.default_model
        return self._server.catalogue.default_name(context.session, context.default_model)


async def _await_result(
    work: Coroutine[Any, Any, object],
    context: RequestContext[Any],
    scope: anyio.CancelScope,
    release: Callable[[], None],
) -> None:
    try:
        with closing(work), scope:
            await anyio.lowlevel.checkpoint_if_cancelled()
            context.request.reply(await work)
    except Exception as cause:
        context.request.fail(as_stoker_error(cause))
    release()


def _named_model(params: _RunsModel) -> str | None:
    """`modelId` wins over the `model` field of an OpenAI request body."""
    if isinstance(params, m.ChatParams | m.CompletionParams | m.EmbeddingParams):
        return params.model_id or params.request.model
    return params.model_id
